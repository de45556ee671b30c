"""Copying chosen rows from Arrow's columns to chosen rows of a matrix, in one pass."""

from functools import cache
from typing import Any

import numba
import numpy as np
import pyarrow as pa

from clickmill.core.intrinsics import item_at, prefetch


def gather(
    batch: pa.RecordBatch,
    names: tuple[str, ...],
    picks: np.ndarray,
    into: np.ndarray,
    targets: np.ndarray,
) -> None:
    """``into[targets, i] = batch[names[i]][picks]``, with NaN or -1 for null.

    A negative target skips its row. The kernel reads from the start of each buffer, so the batch
    must be valid, and no slice of another.
    """
    if not names or not len(picks):
        return
    batch = batch.select(names)
    kind = batch.field(0).type
    if not batch.schema.equals(_of_one_type(names, kind)):
        kind = pa.from_numpy_dtype(into.dtype)
        batch = batch.cast(_of_one_type(names, kind))
    # Each column's bitmap and values in one call. Asking each column holds the GIL for far longer.
    buffers = batch.to_struct_array().buffers()[1:]
    places = np.array([buffer.address if buffer else 0 for buffer in buffers]).reshape(-1, 2)
    missing = into.dtype.type(np.nan if into.dtype.kind == "f" else -1)
    _gather(places, len(batch), kind.to_pandas_dtype()(0), picks, into, targets, missing)


@cache
def _of_one_type(names: tuple[str, ...], kind: pa.DataType) -> pa.Schema:
    return pa.schema([(name, kind) for name in names])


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
        row, at = into[targets[number]], picks[number]
        for column in range(len(places)):
            bitmap = places[column, 0]
            bits = item_at(bitmap, at >> 3, np.uint8(0)) if bitmap else np.uint8(255)
            value = item_at(places[column, 1], at, like)
            row[column] = value if bits >> (at & 7) & 1 else missing
