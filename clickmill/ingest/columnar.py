"""Binary files as batches of Arrow columns: Parquet, Arrow, and TorchRec's NumPy files."""

import math
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from clickmill import storage
from clickmill.core.errors import UserError
from clickmill.core.schema import CRITEO
from clickmill.ingest.discovery import MULTI_HOT, members
from clickmill.ingest.unpacking import explain_damage

PIECE_ROWS = 2**16
#: A multi-hot row is many times as large as any other.
_MOST_IDS_AT_ONCE = 2**21
_STREAM_START, _STREAM_END = b"\xff" * 4, b"\xff" * 4 + b"\0" * 4


@dataclass(frozen=True)
class Columnar:
    """An open Parquet or Arrow file."""

    names: list[str]
    #: Takes the names to read. Gives each batch with the share of the file read by then.
    batches: Callable[[Sequence[str]], Iterator[tuple[pa.RecordBatch, float]]]


@dataclass(frozen=True)
class Arrays:
    """The open NumPy files of one day."""

    #: The slots of each column of a multi-hot file; else empty.
    lists: dict[str, int]
    labelled: bool
    #: Each with the share of the rows read by its end.
    batches: Iterator[tuple[pa.RecordBatch, float]]


def kind_of(head: bytes) -> str | None:
    if head.startswith(b"PAR1\x15"):
        return "Parquet"
    return "Arrow" if head.startswith((b"ARROW1\0", _STREAM_START)) else None


@contextmanager
def open_columnar(kind: str, stream: IO[bytes], path: str, name: str) -> Iterator[Columnar]:
    """Packed content is first copied to a file, because both formats seek."""
    with ExitStack() as stack:
        if not stream.seekable():
            with storage.explain_full_disk(tempfile.gettempdir()):
                copy = stack.enter_context(tempfile.NamedTemporaryFile(prefix="clickmill-"))
                shutil.copyfileobj(stream, copy)
                copy.flush()
            path = copy.name
        file = stack.enter_context(pa.OSFile(path))
        with explain_damage(name, kind, pa.ArrowException):
            names, read = (_parquet if kind == "Parquet" else _arrow)(file)

        def batches(wanted: Sequence[str]) -> Iterator[tuple[pa.RecordBatch, float]]:
            with explain_damage(name, kind, pa.ArrowException):
                yield from read(wanted)

        yield Columnar(names, batches)


@contextmanager
def open_arrays(path: str) -> Iterator[Arrays]:
    with ExitStack() as stack:
        ids_file, dense_file, labels_file = (
            stack.enter_context(open(each, "rb")) for each in members(path)
        )
        dense = _matrix(dense_file.name, dense_file, len(CRITEO.dense), "f")
        labels = _matrix(labels_file.name, labels_file, 1, "iuf")
        if path.endswith(MULTI_HOT):
            with explain_damage(path, "NumPy", ValueError, KeyError):
                archive = stack.enter_context(zipfile.ZipFile(ids_file))
                inner = [archive.open(f"{n}.npy") for n in range(len(CRITEO.sparse))]
            ids = [_matrix(path, stack.enter_context(file), None, "iu") for file in inner]
            lists = {name: each.width for name, each in zip(CRITEO.sparse, ids, strict=True)}
        else:
            ids, lists = [_matrix(path, ids_file, len(CRITEO.sparse), "iu")], {}
        for other in (dense, *ids):
            if other.rows != labels.rows:
                raise UserError(
                    f"{other.name} has {other.rows:,} rows and {labels.name} has "
                    f"{labels.rows:,}. Give the files of one conversion."
                )
        # The converter gives Kaggle's unlabelled rows the label -1.
        filler = np.array(-1).astype(labels.dtype).tobytes()
        labelled = not labels_file.peek(len(filler)).startswith(filler)
        yield Arrays(lists, labelled, _batches(labels, dense, ids, bool(lists)))


def _parquet(file: pa.NativeFile) -> tuple[list[str], Callable]:
    # Reading ahead would hold on to every row group.
    parquet = pyarrow.parquet.ParquetFile(
        file, pre_buffer=False, buffer_size=2**18, page_checksum_verification=True
    )

    def read(wanted: Sequence[str]) -> Iterator[tuple[pa.RecordBatch, float]]:
        done = 0
        for batch in parquet.iter_batches(PIECE_ROWS, columns=[*wanted]):
            done += batch.num_rows
            yield batch, done / parquet.metadata.num_rows

    return parquet.schema_arrow.names, read


def _arrow(file: pa.NativeFile) -> tuple[list[str], Callable]:
    if file.read_at(4, 0) == _STREAM_START:
        # A stream that is cut between two batches would otherwise look whole.
        if file.size() < 8 or file.read_at(8, file.size() - 8) != _STREAM_END:
            raise pa.ArrowInvalid("it has no end mark")
        file.seek(0)
        reader = pa.ipc.open_stream(file)
        found = ((batch, file.tell() / file.size()) for batch in reader)
    else:
        reader = pa.ipc.open_file(file)
        count = reader.num_record_batches
        found = ((reader.get_batch(index), (index + 1) / count) for index in range(count))

    def read(wanted: Sequence[str]) -> Iterator[tuple[pa.RecordBatch, float]]:
        held: list[pa.RecordBatch] = []
        rows = 0
        for batch, share in found:
            batch.validate(full=True)
            for start in range(0, batch.num_rows, PIECE_ROWS):
                held.append(batch.select([*wanted]).slice(start, PIECE_ROWS))
                if (rows := rows + held[-1].num_rows) >= PIECE_ROWS:
                    yield pa.concat_batches(held), share
                    held, rows = [], 0
        if held:
            yield pa.concat_batches(held), 1.0

    return reader.schema.names, read


@dataclass(frozen=True)
class _Matrix:
    name: str
    file: IO[bytes]
    dtype: np.dtype
    rows: int
    width: int

    def read(self, rows: int) -> np.ndarray:
        with explain_damage(self.name, "NumPy", ValueError):
            content = self.file.read(rows * self.width * self.dtype.itemsize)
            values = np.frombuffer(content, self.dtype).reshape(rows, self.width)
        return values.astype(self.dtype.newbyteorder("="), copy=False)


def _matrix(name: str, file: IO[bytes], width: int | None, kinds: str) -> _Matrix:
    """Only the header is interpreted, so a file never gets to unpickle anything."""
    with explain_damage(name, "NumPy", ValueError, KeyError):
        first = np.lib.format.read_magic(file) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
        shape, by_columns, dtype = read(file)
    found = math.prod(shape[1:])
    if len(shape) not in (1, 2) or dtype.kind not in kinds or found != (width or max(found, 1)):
        wanted = "floats" if kinds == "f" else "whole numbers"
        raise UserError(
            f"{name} holds {dtype} of shape {shape}, where TorchRec's converters write "
            f"{width or 'some'} {wanted} to a row. Check the file's name."
        )
    if by_columns and min(shape[0], found) > 1:
        raise UserError(f"{name} is stored by columns. Save it after np.ascontiguousarray.")
    return _Matrix(name, file, dtype, shape[0], found)


def _batches(
    labels: _Matrix, dense: _Matrix, ids: Sequence[_Matrix], multi_hot: bool
) -> Iterator[tuple[pa.RecordBatch, float]]:
    step = min(PIECE_ROWS, max(_MOST_IDS_AT_ONCE // sum(each.width for each in ids), 1))
    for start in range(0, labels.rows, step):
        rows = min(step, labels.rows - start)
        clicks = labels.read(rows)[:, 0]
        columns = [pa.array(clicks, mask=clicks == -1), *dense.read(rows).T]
        if multi_hot:
            columns += [
                pa.FixedSizeListArray.from_arrays(each.read(rows).ravel(), each.width)
                for each in ids
            ]
        else:
            columns += [*ids[0].read(rows).T]
        yield pa.record_batch(columns, names=CRITEO.names), (start + rows) / labels.rows
