"""A schema's other columns travel beside their rows, and the schema itself through JSON."""

import json

import numpy as np
import pyarrow as pa
import pytest

from clickmill import storage
from clickmill.data.shards.blocks import Shards, to_rows, write_shard
from clickmill.data.shards.row_sets import RowSet, Selection
from clickmill.data.shards.sampler import Sampler
from clickmill.formats.manifests import PreprocessManifest, Shard, to_record
from clickmill.schema.columns import CRITEO, Column, Role, Schema
from clickmill.schema.rows import Rows
from clickmill.schema.rules import RowRule
from clickmill.storage.store import Manifests
from tests.pipeline import each_batch

EXTRAS = {"when": Role.TIME, "weight": Role.WEIGHT, "user": Role.GROUP, "tab": Role.SEGMENT}
SCHEMA = Schema.of(
    "y", ["n"], ["user"], [("tags", 2)], extras=[Column(*each) for each in EXTRAS.items()]
)
STORED = {column.name: column.stored for column in SCHEMA.extras}
ROWS = 11_000


def values_of(n):
    """Each extra as a function of the row's number, and where it is null."""
    return {
        "when": (1_900_000_000_000_000_000 + n, n % 7 == 0),
        "weight": ((n / 8).astype(np.float32), n % 5 == 0),
        "user": ((2**32 - 1 - n % 97).astype(np.uint32), n % 3 == 0),
        "tab": (n % 4, n > 6000),
    }


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    """Two thirds of the rows of two shards, chosen by hash. The dense feature numbers them."""
    folder, entries = tmp_path_factory.mktemp("extras"), []
    for start, stop in ((0, 9000), (9000, ROWS)):
        n = np.arange(start, stop)
        columns = {
            "y": (n % 2).astype(np.int8),
            "n": n.astype(np.float32),
            "tags": [[each] for each in n],
            **{name: pa.array(values, mask=null) for name, (values, null) in values_of(n).items()},
        }
        stored = {column.stored: columns[column.name] for column in SCHEMA.columns}
        write_shard(str(folder / f"{start}.arrow"), pa.record_batch(stored))
        entries.append(Shard(f"{start}.arrow", len(n), "log", start))
    manifest = to_record(PreprocessManifest(SCHEMA, ROWS, ROWS // 2, 0, [], entries))
    storage.write_json(str(folder / "manifest.json"), {"format_version": 1, **manifest})
    shards = Shards.of(Manifests({"preprocess": str(folder)}))
    selection = Selection(RowRule({"log": [[0, ROWS]]}, (0.0, 0.67)))
    counts = [selection.mask(shards, block).sum() for block in range(len(shards))]
    return RowSet(shards, selection, np.array(counts))


def numbers_in(parts):
    """The sorted numbers of the rows, each of which must have its own extras."""
    rows = Rows.concatenate([*parts])
    n = rows.dense[:, 0].astype(np.int64)
    assert rows.extras.keys() == {*STORED.values()}
    for name, (values, null) in values_of(n).items():
        missing = np.float32(np.nan) if name == "weight" else np.int64(-1)
        expected = np.where(null, missing, values)
        np.testing.assert_array_equal(rows.extras[STORED[name]], expected, strict=True)
    np.testing.assert_array_equal(
        rows.ids, np.c_[rows.extras[STORED["user"]], n, np.full(len(n), -1)]
    )
    return sorted(n)


def selected(rows):
    return [*np.flatnonzero(rows.selection.rule.contains("log", np.arange(ROWS)))]


def test_blocks_have_their_extras(rows):
    blocks = [rows.shards.read(n)[cut] for n in range(4) for cut in (slice(13), slice(13, None))]
    parts = (to_rows(block, rows.shards.schema, np.arange(len(block))[::-1]) for block in blocks)
    assert numbers_in(parts) == [*range(ROWS)]


def test_batches_have_their_extras(rows):
    assert numbers_in(rows.batches(999)) == selected(rows)
    later = numbers_in(rows.without(RowRule({"log": [[0, 5000]]})).batches(999))
    assert later == [n for n in selected(rows) if n >= 5000]


@pytest.mark.parametrize("ranks", [1, 3])
def test_shuffled_rows_have_their_extras(rows, ranks):
    sampler = Sampler(rows, 250, seed=0, window_rows=100)
    rounds = (sampler.rounds(0, sampler.steps_per_epoch, rank, ranks) for rank in range(ranks))
    batches = [batch for own in rounds for batch in each_batch(own)]
    assert numbers_in(batch.rows[: batch.real] for batch in batches) == selected(rows)


@pytest.mark.parametrize(
    "schema", [SCHEMA, CRITEO, Schema.of("label", CRITEO.dense, CRITEO.sparse, id_rule="fnv1a-63")]
)
def test_a_schema_survives_json(schema):
    assert Schema.from_json(json.loads(json.dumps(schema.to_json()))) == schema
