"""Writes a scores file, as CSV or Parquet."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from clickmill import storage
from clickmill.core import urls
from clickmill.core.errors import UserError
from clickmill.data.readers.rejects import csv_lines, inert

#: Takes the rows' ids, and their probabilities as ``[labels, rows]``.
Write = Callable[[pa.Array, np.ndarray], None]
_PARQUET = (".parquet", ".pq")
_OTHER_FORMATS = (".gz", ".bz2", ".xz", ".zst", ".zip", ".json", ".jsonl", ".arrow", ".xlsx")
_GROUP_ROWS = 2**20


@contextmanager
def score_file(out: str, id_column: str | None, names: list[str]) -> Iterator[Write]:
    """Yield the writer of a scores file, which is atomic. ``names`` are the probability columns."""
    writer = _parquet if out.lower().endswith(_PARQUET) else _csv
    with storage.create(out) as sink, writer(sink, id_column, names) as write:
        yield write


def copy_scores(part: str, id_column: str | None, write: Write) -> None:
    """Append the rows of a Parquet file that ``score_file`` wrote."""
    with storage.local_copy(part) as path, pyarrow.parquet.ParquetFile(path) as file:
        for batch in file.iter_batches():
            ids, *scores = batch.columns if id_column else [pa.nulls(len(batch)), *batch.columns]
            write(ids, np.stack(scores))


def check_target(out: str, inputs: Sequence[str]) -> None:
    """Refuse an ``--out`` of another format, or one that would overwrite an input."""
    if out.lower().endswith(_OTHER_FORMATS):
        raise UserError(f"--out {out}: scores are CSV or Parquet. End it in .csv or .parquet.")
    local = [file for file in inputs if not urls.is_remote(file)]
    is_input = os.path.isfile(out) and any(os.path.samefile(out, file) for file in local)
    if out in inputs or is_input or (os.path.exists(out) and not os.path.isfile(out)):
        raise UserError(f"--out {out} is an input or not a regular file. Name a new file.")


@contextmanager
def _csv(sink: BinaryIO, id_column: str | None, names: list[str]) -> Iterator[Write]:
    def write(ids: pa.Array, probabilities: np.ndarray) -> None:
        table = pa.table([*probabilities], names)
        if id_column:
            safe = [text and inert(text) for text in ids.to_pylist()]
            table = table.add_column(0, id_column, pa.array(safe, pa.string()))
        pyarrow.csv.write_csv(table, sink, pyarrow.csv.WriteOptions(include_header=False))

    header = [csv_lines([[name]])[:-1] for name in (id_column, *names) if name]
    sink.write(b",".join(re.sub(rb'^"(probability\w*)"$', rb"\1", name) for name in header) + b"\n")
    yield write


@contextmanager
def _parquet(sink: BinaryIO, id_column: str | None, names: list[str]) -> Iterator[Write]:
    id_field = [(id_column, pa.string())] if id_column else []
    schema = pa.schema([*id_field, *((name, pa.float32()) for name in names)])
    waiting: list[pa.RecordBatch] = []

    def flush() -> None:
        writer.write_table(pa.Table.from_batches(waiting, schema), 2 * _GROUP_ROWS)
        waiting.clear()

    def write(ids: pa.Array, probabilities: np.ndarray) -> None:
        columns = [ids.cast(pa.string())] if id_column else []
        waiting.append(pa.record_batch([*columns, *probabilities], schema=schema))
        if sum(map(len, waiting)) >= _GROUP_ROWS:
            flush()

    with pyarrow.parquet.ParquetWriter(sink, schema, use_dictionary=False) as writer:
        yield write
        if waiting:
            flush()
