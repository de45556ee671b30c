"""Reading TorchRec's NumPy files as Arrow record batches."""

import math
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import IO

import numpy as np
import pyarrow as pa

from clickmill.core.errors import UserError
from clickmill.data.files.listing import MULTI_HOT, members
from clickmill.data.files.unpacking import explain_damage
from clickmill.data.readers import columnar
from clickmill.data.readers.columnar import Batches
from clickmill.schema.columns import CRITEO

#: Limits a batch of NumPy rows by its ids, because multi-hot rows are far larger than others.
_MAX_IDS_PER_BATCH = 2**21


@dataclass(frozen=True)
class Arrays:
    """One day's open NumPy files, as TorchRec's converters write them."""

    #: The slots of each column of a multi-hot file. Empty for other files.
    lists: dict[str, int]
    labelled: bool
    batches: Batches


@contextmanager
def open_arrays(path: str) -> Iterator[Arrays]:
    """Open one day's ids, dense values and labels, and check that their shapes agree."""
    with ExitStack() as stack:
        files = [stack.enter_context(open(each, "rb")) for each in members(path)]
        ids_file, dense_file, labels_file = files
        dense = _open_matrix(dense_file.name, dense_file, len(CRITEO.dense), "f")
        labels = _open_matrix(labels_file.name, labels_file, 1, "iuf")
        if path.endswith(MULTI_HOT):
            with explain_damage(path, "NumPy", ValueError, KeyError):
                archive = stack.enter_context(zipfile.ZipFile(ids_file))
                inner = [archive.open(f"{n}.npy") for n in range(len(CRITEO.sparse))]
            ids = [_open_matrix(path, stack.enter_context(file), None, "iu") for file in inner]
            lists = {name: each.width for name, each in zip(CRITEO.sparse, ids, strict=True)}
        else:
            ids, lists = [_open_matrix(path, ids_file, len(CRITEO.sparse), "iu")], {}
        for other in (dense, *ids):
            if other.rows != labels.rows:
                rows = f"{other.name} has {other.rows:,} rows and {labels.name} has {labels.rows:,}"
                raise UserError(f"{rows}. Give the files of one conversion.")
        # The converter gives Kaggle's unlabelled rows the label -1.
        filler = np.array(-1).astype(labels.dtype).tobytes()
        labelled = not labels_file.peek(len(filler)).startswith(filler)
        yield Arrays(lists, labelled, _array_batches(labels, dense, ids))


@dataclass(frozen=True)
class _Matrix:
    """A ``.npy`` array that is read a few rows at a time."""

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


def _open_matrix(name: str, file: IO[bytes], width: int | None, kinds: str) -> _Matrix:
    """Read and check a ``.npy`` header. Nothing in the file is ever unpickled."""
    with explain_damage(name, "NumPy", ValueError, KeyError):
        is_v1 = np.lib.format.read_magic(file) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if is_v1 else np.lib.format.read_array_header_2_0
        shape, fortran_order, dtype = read(file)
    found = math.prod(shape[1:])
    if len(shape) not in (1, 2) or dtype.kind not in kinds or found != (width or max(found, 1)):
        wanted = "floats" if kinds == "f" else "whole numbers"
        raise UserError(
            f"{name} holds {dtype} of shape {shape}, where TorchRec's converters write "
            f"{width or 'some'} {wanted} to a row. Check the file's name."
        )
    if fortran_order and min(shape[0], found) > 1:
        raise UserError(f"{name} is in Fortran order. Save it after np.ascontiguousarray.")
    return _Matrix(name, file, dtype, shape[0], found)


def _array_batches(labels: _Matrix, dense: _Matrix, ids: Sequence[_Matrix]) -> Batches:
    step = min(columnar.PIECE_ROWS, max(_MAX_IDS_PER_BATCH // sum(each.width for each in ids), 1))
    for start in range(0, labels.rows, step):
        rows = min(step, labels.rows - start)
        clicks = labels.read(rows)[:, 0]
        columns = [pa.array(clicks, mask=clicks == -1), *dense.read(rows).T]
        if len(ids) == 1:
            columns += [*ids[0].read(rows).T]
        else:  # Multi-hot files have a matrix for each column.
            to_lists = pa.FixedSizeListArray.from_arrays
            columns += [to_lists(each.read(rows).ravel(), each.width) for each in ids]
        yield pa.record_batch(columns, names=CRITEO.names), (start + rows) / labels.rows
