"""The tables' optimizers on a CPU, as one kernel that runs without the GIL.

It adds up each row's gradients in a hash table, which is several times quicker than sorting them.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numba
import numpy as np

from clickmill.core.intrinsics import prefetch
from clickmill.training.local.model import Gradients
from clickmill.training.local.tables import LocalTables

#: Memory is asked for this many rows before they are needed.
_AHEAD = 12
_compiled = numba.njit(
    nogil=True, cache=True, fastmath={"reassoc", "contract"}, error_model="numpy"
)


class CpuUpdate:
    """SGD, Adagrad or row-wise Adagrad, according to the number of sums that a row has."""

    def __init__(self, tables: LocalTables, epsilon: float, threads: int) -> None:
        self._held, self._epsilon = (tables.weights.numpy(), tables.sums.numpy()), epsilon
        self._slots = tables.slot_tables.numpy(), tables.slot_features.numpy()
        self._width = () if tables.dim % 4 else (0,) * (tables.dim // 4)
        self._sizes = np.diff(tables.starts)
        # Each table goes to the thread with the fewest lookups so far, the costliest first.
        lookups, loads = np.bincount(self._slots[0]), np.zeros(threads)
        owners = np.empty(len(lookups), int)
        for table in np.lexsort((self._sizes, lookups))[::-1]:
            owners[table] = loads.argmin()
            loads[owners[table]] += lookups[table]
        self._shares = [np.flatnonzero(owners == thread) for thread in range(threads)]

    def calls(self, parts: Sequence[Gradients], lr: float) -> list[Callable[[], None]]:
        """The update from a batch's parts, as a call for each thread. They share no table."""
        rows = tuple(part.rows.contiguous().numpy() for part in parts)
        gradients = tuple(part.embeddings.contiguous().numpy() for part in parts)
        layout = (self._sizes, self._width, *self._slots)
        step = (rows, gradients, lr, self._epsilon)
        return [partial(_update, *self._held, share, *layout, *step) for share in self._shares]


@_compiled
def _update(
    weights: np.ndarray,
    sums: np.ndarray,
    tables: np.ndarray,
    sizes: np.ndarray,
    width: tuple[int, ...],
    slot_tables: np.ndarray,
    slot_features: np.ndarray,
    rows: tuple[np.ndarray, ...],
    gradients: tuple[np.ndarray, ...],
    lr: float,
    epsilon: float,
) -> None:
    """``width`` has an item for every four columns, or none. Its length is compiled in."""
    dim = 4 * len(width) if len(width) else weights.shape[1]
    rate, damping = np.float32(lr), np.float32(epsilon)
    for table in tables:
        slots = np.flatnonzero(slot_tables == table)
        distinct, places = _distinct(_filled(rows, slots), sizes[table])
        totals, lookup = np.zeros((len(distinct), dim), np.float32), 0
        for part in range(len(rows)):
            read, gradient = rows[part], gradients[part]
            for example in range(len(read)):
                _fetch(gradient[min(example + _AHEAD, len(read) - 1), slot_features[slots[0]]], dim)
                for slot in slots:
                    if read[example, slot] >= 0:
                        total, own = totals[places[lookup]], gradient[example, slot_features[slot]]
                        for i in range(dim):
                            total[i] += own[i]
                        lookup += 1
        for place, row in enumerate(distinct):
            coming = distinct[min(place + _AHEAD, len(distinct) - 1)]
            _fetch(weights[coming], dim)
            _fetch(sums[coming], sums.shape[1])
            total, weight, state = totals[place], weights[row], sums[row]
            if len(state) > 1:
                for i in range(dim):
                    state[i] += total[i] * total[i]
                    weight[i] -= rate * total[i] / (np.sqrt(state[i]) + damping)
                continue
            step = rate
            if len(state):
                squares = np.float32(0)
                for i in range(dim):
                    squares += total[i] * total[i]
                state[0] += squares / np.float32(dim)
                step /= np.sqrt(state[0]) + damping
            for i in range(dim):
                weight[i] -= step * total[i]


@_compiled
def _filled(rows: tuple[np.ndarray, ...], slots: np.ndarray) -> np.ndarray:
    """The rows in these slots, example by example, without the empty ones."""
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
    """The distinct rows, and each lookup's place among them."""
    bits = 1
    while 1 << bits < 8 * min(len(lookups), table_rows):
        bits += 1
    slots = np.full(1 << bits, -1, np.int32)
    rows, places, count = np.empty(len(lookups) + 1, np.int64), np.empty(len(lookups), np.uint32), 0
    for lookup, row in enumerate(lookups):
        slot = np.uint64(row) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(64 - bits)
        # An empty slot's -1 reads the last item. Whether a row is new then takes no branch.
        rows[-1] = rows[count] = row
        while rows[slots[slot]] != row:
            slot = (slot + np.uint64(1)) & np.uint64(len(slots) - 1)
        new = slots[slot] < 0
        slots[slot] = places[lookup] = count if new else slots[slot]
        count += new
    return rows[:count], places


@numba.njit(inline="always")
def _fetch(values: np.ndarray, count: int) -> None:
    for byte in range(0, 4 * count, 64):
        prefetch(values.ctypes.data + np.uint64(byte))
