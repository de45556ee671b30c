"""Copying chosen rows from Arrow's columns to chosen rows of a matrix, in one pass."""

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import pyarrow as pa

from clickmill.core.intrinsics import item_at, prefetch


def gather(
    columns: Sequence[pa.Array], picks: np.ndarray, into: np.ndarray, targets: np.ndarray
) -> None:
    """``into[targets, i] = columns[i][picks]``, with NaN or -1 for null.

    A negative target skips its row. The columns must be valid, as the kernel reads by address.
    """
    if not columns or not len(picks):
        return
    kind = columns[0].type
    if not all(kind.equals(column.type) for column in columns):
        kind = pa.from_numpy_dtype(into.dtype)
        columns = [column.cast(kind) for column in columns]
    places: list[int] = []
    for column in columns:
        valid, values = column.buffers()
        places += values.address, valid.address if column.null_count else 0, column.offset
    missing = into.dtype.type(np.nan if into.dtype.kind == "f" else -1)
    like, length = kind.to_pandas_dtype()(0), min(map(len, columns))
    _gather(np.array(places).reshape(-1, 3), length, like, picks, into, targets, missing)


@numba.njit(nogil=True, cache=True)
def _gather(
    places: np.ndarray,
    length: int,
    like: Any,
    picks: np.ndarray,
    into: np.ndarray,
    targets: np.ndarray,
    missing: Any,
) -> None:
    for number in range(len(picks)):
        if targets[number] < 0:
            continue
        if not 0 <= picks[number] < length or targets[number] >= len(into):
            raise IndexError("a row lies outside the columns or the matrix")
        # Shuffled targets each miss the cache, so fetch them a few rows ahead.
        ahead = targets[min(number + 8, len(picks) - 1)]
        coming = np.int64(into.ctypes.data) + ahead * into.strides[0]
        for offset in range(0, into.itemsize * len(places) + 64, 64):
            prefetch(coming + offset)
        row = into[targets[number]]
        for column in range(len(places)):
            at, bitmap = picks[number] + places[column, 2], places[column, 1]
            bits = item_at(bitmap, at >> 3, np.uint8(0)) if bitmap else np.uint8(255)
            value = item_at(places[column, 0], at, like)
            row[column] = value if bits >> (at & 7) & 1 else missing
