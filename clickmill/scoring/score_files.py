"""The file of scores, as CSV or Parquet. It appears whole or not at all."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from clickmill import storage
from clickmill.data import urls
from clickmill.data.rejects import csv_lines, inert
from clickmill.errors import UserError

#: Takes the rows' ids and their probabilities.
Write = Callable[[pa.Array, np.ndarray], None]
_PARQUET = (".parquet", ".pq")
_OTHER_FORMATS = (".gz", ".bz2", ".xz", ".zst", ".zip", ".json", ".jsonl", ".arrow", ".xlsx")
_GROUP_ROWS = 2**20


def check_target(out: str, inputs: Sequence[str]) -> None:
    if out.lower().endswith(_OTHER_FORMATS):
        raise UserError(f"--out {out}: scores are CSV or Parquet. End it in .csv or .parquet.")
    local = [file for file in inputs if not urls.is_remote(file)]
    if out in inputs or (
        os.path.exists(out)
        and (not os.path.isfile(out) or any(os.path.samefile(out, file) for file in local))
    ):
        raise UserError(f"--out {out} is an input or not a regular file. Name a new file.")


@contextmanager
def score_file(out: str, id_column: str | None) -> Iterator[Write]:
    writer = _parquet if out.lower().endswith(_PARQUET) else _csv
    with storage.create(out) as sink, writer(sink, id_column) as write:
        yield write


@contextmanager
def _csv(sink: BinaryIO, id_column: str | None) -> Iterator[Write]:
    def write(ids: pa.Array, probabilities: np.ndarray) -> None:
        table = pa.table({"probability": probabilities})
        if id_column:
            safe = [text and inert(text) for text in ids.to_pylist()]
            table = table.add_column(0, id_column, pa.array(safe, pa.string()))
        pyarrow.csv.write_csv(table, sink, pyarrow.csv.WriteOptions(include_header=False))

    sink.write((csv_lines([[id_column]])[:-1] + b"," if id_column else b"") + b"probability\n")
    yield write


@contextmanager
def _parquet(sink: BinaryIO, id_column: str | None) -> Iterator[Write]:
    id_field = [(id_column, pa.string())] if id_column else []
    schema = pa.schema([*id_field, ("probability", pa.float32())])
    waiting: list[pa.RecordBatch] = []

    def flush() -> None:
        writer.write_table(pa.Table.from_batches(waiting, schema), 2 * _GROUP_ROWS)
        waiting.clear()

    def write(ids: pa.Array, probabilities: np.ndarray) -> None:
        columns = [ids.cast(pa.string())] if id_column else []
        waiting.append(pa.record_batch([*columns, probabilities], schema=schema))
        if sum(map(len, waiting)) >= _GROUP_ROWS:
            flush()

    with pyarrow.parquet.ParquetWriter(sink, schema, use_dictionary=False) as writer:
        yield write
        if waiting:
            flush()
