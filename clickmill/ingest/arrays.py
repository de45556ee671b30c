"""Reading the NumPy files of TorchRec's converters, a stretch of rows at a time."""

import math
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import IO

import numpy as np
import pyarrow as pa

from clickmill.core.errors import UserError
from clickmill.core.schema import CRITEO
from clickmill.ingest import columnar
from clickmill.ingest.discovery import MULTI_HOT, members

#: A multi-hot row is many times as large as any other.
_MOST_IDS_AT_ONCE = 2**21


@dataclass(frozen=True)
class _Matrix:
    name: str
    file: IO[bytes]
    dtype: np.dtype
    rows: int
    width: int

    def read(self, rows: int) -> np.ndarray:
        with _explained(self.name):
            content = self.file.read(rows * self.width * self.dtype.itemsize)
            values = np.frombuffer(content, self.dtype).reshape(rows, self.width)
        return values.astype(self.dtype.newbyteorder("="), copy=False)


@dataclass(frozen=True)
class Arrays:
    #: The slots of each column of a multi-hot file; else empty.
    lists: dict[str, int]
    labelled: bool
    #: Each with the share of the rows read by its end.
    batches: Iterator[tuple[pa.RecordBatch, float]]


@contextmanager
def open_arrays(path: str) -> Iterator[Arrays]:
    with ExitStack() as stack:
        ids_file, dense_file, labels_file = (
            stack.enter_context(open(each, "rb")) for each in members(path)
        )
        dense = _matrix(dense_file.name, dense_file, len(CRITEO.dense), "f")
        labels = _matrix(labels_file.name, labels_file, 1, "iuf")
        if path.endswith(MULTI_HOT):
            with _explained(path):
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


def _batches(
    labels: _Matrix, dense: _Matrix, ids: Sequence[_Matrix], multi_hot: bool
) -> Iterator[tuple[pa.RecordBatch, float]]:
    step = min(columnar.PIECE_ROWS, max(_MOST_IDS_AT_ONCE // sum(each.width for each in ids), 1))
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


def _matrix(name: str, file: IO[bytes], width: int | None, kinds: str) -> _Matrix:
    """Only the header is interpreted, so a file never gets to unpickle anything."""
    with _explained(name):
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


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(
            f"{name} is a cut-off or damaged NumPy file ({str(error)[:80]}). Copy it again."
        ) from None
