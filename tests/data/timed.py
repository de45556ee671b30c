"""Generated logs with event times, and their rows as the stages see them."""

from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from clickmill.data.shards.row_sets import RowSet
from clickmill.data.shards.splits import SPLITS
from clickmill.schema.rows import Rows
from clickmill.storage.store import Manifests

ZONE = "Asia/Shanghai"
HOUR, DAY = 3_600_000, 86_400_000
#: The start of 1 February 2030 in that zone, in milliseconds.
START = int(datetime(2030, 2, 1, tzinfo=ZoneInfo(ZONE)).timestamp()) * 1000
COLUMNS = (
    *("data.label=click", 'data.numbers=["n"]', 'data.categories=["item"]'),
    *("data.time=at", f"data.timezone={ZONE}", 'checks.ignore_columns=["n"]'),
)


def timed_rows(days=6, per_day=1500, seed=0):
    """In time order. The feature n numbers the rows, and many share their time with another."""
    random, count = np.random.default_rng(seed), days * per_day
    seconds = np.arange(count) // per_day * 86_400 + random.integers(0, 8640, count) * 10
    item = random.integers(0, 20, count)
    click = random.random(count) < 0.1 + 0.02 * item
    columns = {"at": START + np.sort(seconds) * 1000, "item": item, "click": click.astype(np.int8)}
    return pa.table({"n": np.arange(count), **columns})


def write(folder, **files):
    """Add or replace files of these names."""
    folder.mkdir(exist_ok=True)
    for name, table in files.items():
        pq.write_table(table, folder / f"{name}.parquet")
    return folder


def shuffled(table):
    return table.take(np.random.default_rng(1).permutation(len(table)))


def numbers_of(rows):
    if not rows.rows:
        return []
    return sorted(Rows.concatenate([*rows.batches(4096)]).dense[:, 0].astype(int).tolist())


def splits_of(outputs):
    """The numbers of each split's rows."""
    return [numbers_of(RowSet.of(Manifests.of(outputs), split)) for split in SPLITS]
