"""Counting the ids of one array. Ids are skewed, so most never have to be sorted."""

import numba
import numpy as np

_SLOT_BITS = 16
_DIGIT_BITS = 11
_SPREAD = np.uint64(0x9E3779B97F4A7C15)


@numba.njit(nogil=True, cache=True)
def tally(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct ids in rising order, and their counts. No id may be negative."""
    ids, counts = _sorted(*_bunched(ids))
    distinct, totals = np.empty(len(ids), np.int64), np.zeros(len(ids), np.int64)
    last = -1
    for index in range(len(ids)):
        last += index == 0 or ids[index] != ids[index - 1]
        distinct[last] = ids[index]
        totals[last] += counts[index]
    return distinct[: last + 1], totals[: last + 1]


@numba.njit(nogil=True, cache=True)
def _bunched(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each id counts up in a slot until another one takes it, so an id may come back twice."""
    held, times = np.zeros(2**_SLOT_BITS, ids.dtype), np.zeros(2**_SLOT_BITS, np.uint32)
    out, counts = np.empty(len(ids) + 1, ids.dtype), np.empty(len(ids) + 1, np.uint32)
    end = np.uint64(0)
    for each in ids:
        slot = np.uint64(each) * _SPREAD >> np.uint64(64 - _SLOT_BITS)
        other, count = held[slot], times[slot]
        out[end], counts[end] = other, count  # Written always, because a branch would cost more.
        end += np.uint64((other != each) & (count > 0))
        held[slot], times[slot] = each, count * (other == each) + 1
    for index in range(len(held)):
        out[end], counts[end] = held[index], times[index]
        end += np.uint64(times[index] > 0)
    return out[:end], counts[:end]


@numba.njit(nogil=True, cache=True)
def _sorted(ids: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A radix sort, which takes the counts along."""
    next_ids, next_counts, mask = np.empty_like(ids), np.empty_like(counts), 2**_DIGIT_BITS - 1
    for shift in range(0, 8 * ids.itemsize, _DIGIT_BITS):
        places = np.zeros(mask + 2, np.int64)
        for each in ids:
            places[(each >> shift & mask) + 1] += 1
        for digit in range(mask):
            places[digit + 1] += places[digit]
        for index in range(len(ids)):
            digit = ids[index] >> shift & mask
            next_ids[places[digit]], next_counts[places[digit]] = ids[index], counts[index]
            places[digit] += 1
        ids, next_ids, counts, next_counts = next_ids, ids, next_counts, counts
    return ids, counts
