"""Numba kernels for the tables' lookup and update on a CPU, which run without the GIL.

They prefetch rows, read and write bf16 directly, and sum each row's gradients in a hash table,
which is several times faster than sorting them.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numba
import numpy as np
import torch
from torch import Tensor

from clickmill.core.intrinsics import add_scaled, copy_rounded, prefetch
from clickmill.modeling.training.local.local_model import Gradients, LocalTables

#: The prefetch distance, in rows.
_PREFETCH = 12
#: An update is split into this many calls, for the threads to share.
_CALLS = 6
_compiled = numba.njit(
    nogil=True, cache=True, fastmath={"reassoc", "contract"}, error_model="numpy"
)


class Kernels:
    """Looks up and updates ``LocalTables``. The width of their ``sums`` selects the optimizer."""

    def __init__(self, tables: LocalTables, epsilon: float) -> None:
        self._weights, self._sums = tables.weights.numpy(), tables.sums.numpy()
        self._slots = tables.slot_tables.numpy(), tables.slot_bags.numpy()
        self._shape = int(tables.slot_bags[-1]) + 1, tables.dim
        #: A tuple whose length, a compile-time constant, is the SIMD width in values.
        self._lanes = (0,) * math.gcd(tables.dim, 16)
        self._sizes, self._constants = np.diff(tables.starts), (epsilon, tables.divisor)
        # The costliest tables come first, so that no thread is left alone with one at the end.
        order = np.lexsort((self._sizes, np.bincount(self._slots[0])))[::-1].copy()
        self._groups = np.array_split(order, min(_CALLS, len(order)))

    def look_up(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        """Each bag's sum of embeddings, as ``LocalTables.look_up`` gives it."""
        sums = torch.empty(len(rows), *self._shape, dtype=dtype)
        _look_up(self._weights, self._lanes, self._slots[1], _array(rows), _array(sums))
        return sums

    def updates(self, parts: Sequence[Gradients], lr: float) -> list[Callable[[], None]]:
        """Build the tables' update as calls that share no table, and so can run concurrently."""
        rows = tuple(_array(part.rows) for part in parts)
        gradients = tuple(_array(part.embeddings) for part in parts)
        settings = np.array([lr, *self._constants], np.float32)
        rest = (self._sizes, self._lanes, *self._slots, rows, gradients, settings)
        return [partial(_update, self._weights, self._sums, group, *rest) for group in self._groups]


def _array(tensor: Tensor) -> np.ndarray:
    """View a tensor as a NumPy array. NumPy has no bf16, so that is viewed as uint16."""
    tensor = tensor.contiguous()
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


@_compiled
def _look_up(
    weights: np.ndarray,
    lanes: tuple[int, ...],
    slot_bags: np.ndarray,
    rows: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Write each bag's sum of embeddings into ``sums``."""
    dim, slots, flat = weights.shape[1], len(slot_bags), rows.reshape(-1)
    if flat.size and flat.max() >= len(weights):
        raise IndexError("an embedding index lies outside the tables")
    totals = np.empty(sums.shape[1] * dim, np.float32)
    for example in range(len(rows)):
        totals[:] = 0
        for slot in range(slots):
            lookup = example * slots + slot
            _prefetch_values(weights, flat[min(lookup + 3 * _PREFETCH, len(flat) - 1)] * dim, dim)
            row, start = flat[lookup], slot_bags[slot] * dim
            for i in range(0, dim if row >= 0 else 0, len(lanes)):
                add_scaled(totals, start + i, weights, row * dim + i, 1, lanes)
        for i in range(0, len(totals), len(lanes)):
            copy_rounded(sums, example * len(totals) + i, totals, i, lanes)


@_compiled
def _update(
    weights: np.ndarray,
    sums: np.ndarray,
    tables: np.ndarray,
    sizes: np.ndarray,
    lanes: tuple[int, ...],
    slot_tables: np.ndarray,
    slot_bags: np.ndarray,
    rows: tuple[np.ndarray, ...],
    gradients: tuple[np.ndarray, ...],
    settings: np.ndarray,
) -> None:
    """Sum the gradients of each distinct row of ``tables``, and apply the optimizer."""
    dim, width = weights.shape[1], gradients[0].shape[1] * weights.shape[1]
    for table in tables:
        slots = np.flatnonzero(slot_tables == table)
        starts = slot_bags[slots] * dim
        distinct, places = _distinct(_filled_rows(rows, slots), sizes[table])
        totals, lookup = np.zeros((len(distinct), dim), np.float32), 0
        for part in range(len(rows)):
            read, gradient = rows[part], gradients[part]
            for example in range(len(read)):
                _prefetch_values(gradient, (example + _PREFETCH) * width + starts[0], dim)
                for slot in range(len(slots)):
                    if read[example, slots[slot]] >= 0:
                        to, at = places[lookup] * dim, example * width + starts[slot]
                        for i in range(0, dim, len(lanes)):
                            add_scaled(totals, to + i, gradient, at + i, 1, lanes)
                        lookup += 1
        _step(weights, sums, distinct, totals, lanes, settings)


@_compiled
def _step(
    weights: np.ndarray,
    sums: np.ndarray,
    rows: np.ndarray,
    gradients: np.ndarray,
    lanes: tuple[int, ...],
    settings: np.ndarray,
) -> None:
    """Apply SGD, row-wise Adagrad or Adagrad to distinct rows, given each row's gradient."""
    lr, epsilon, divisor = settings
    dim, state_width = weights.shape[1], sums.shape[1]
    for place in range(len(rows)):
        row, upcoming, step = rows[place], rows[min(place + _PREFETCH, len(rows) - 1)], lr
        _prefetch_values(weights, upcoming * dim, dim)
        _prefetch_values(sums, upcoming * state_width, state_width)
        if state_width == 1:
            squares = np.float32(0)
            for i in range(dim):
                squares += gradients[place, i] * gradients[place, i]
            sums[row, 0] += squares / divisor
            step /= np.sqrt(sums[row, 0]) + epsilon
        elif state_width:
            for i in range(dim):
                sums[row, i] += gradients[place, i] * gradients[place, i]
                gradients[place, i] /= np.sqrt(sums[row, i]) + epsilon
        for i in range(0, dim, len(lanes)):
            add_scaled(weights, row * dim + i, gradients, place * dim + i, -step, lanes)


@_compiled
def _filled_rows(rows: tuple[np.ndarray, ...], slots: np.ndarray) -> np.ndarray:
    """The rows that these slots read, example by example, skipping empty slots."""
    examples = 0
    for read in rows:
        examples += len(read)
    found, count = np.empty(examples * len(slots), np.int64), 0
    for read in rows:
        for example in range(len(read)):
            for slot in slots:
                found[count] = read[example, slot]
                count += found[count] >= 0
    return found[:count]


@_compiled
def _distinct(lookups: np.ndarray, table_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows, and each lookup's index among them, found with a hash table."""
    bits = 1
    while 1 << bits < 8 * min(len(lookups), table_rows):
        bits += 1
    slots = np.full(1 << bits, -1, np.int32)
    rows, places, count = np.empty(len(lookups) + 1, np.int64), np.empty(len(lookups), np.uint32), 0
    for lookup, row in enumerate(lookups):
        slot = np.uint64(row) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(64 - bits)
        # An empty slot holds -1, and so reads the last item: a sentinel that saves a branch.
        rows[-1] = rows[count] = row
        while rows[slots[slot]] != row:
            slot = (slot + np.uint64(1)) & np.uint64(len(slots) - 1)
        new = slots[slot] < 0
        slots[slot] = places[lookup] = count if new else slots[slot]
        count += new
    return rows[:count], places


@numba.njit(inline="always")
def _prefetch_values(values: np.ndarray, start: int, count: int) -> None:
    """Prefetch ``count`` values from a flat index. An address outside the array does no harm."""
    for byte in range(start * values.itemsize, (start + count) * values.itemsize, 64):
        prefetch(np.int64(values.ctypes.data) + byte)
