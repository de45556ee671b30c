"""Building the vocabulary's hash table.

An id lies in one of two slots, ``offset + id % modulus`` for either of its column's two pairs
(cuckoo hashing), so a lookup is a fixed number of tensor operations in any runtime.
"""

import math
from collections.abc import Sequence

import numba
import numpy as np

_SLOTS_PER_ID = 1.1  # in each half; two choices stop working when half of all slots are full
_MOST_MOVES = 2000


def build_lookup(vocabularies: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    """Give the ids of each column the rows 1, 2, … Row 0 marks an empty slot, and unseen ids."""
    moduli, keys, rows = zip(*map(_build_column, vocabularies), strict=True)
    sizes = np.array(moduli, np.int64)
    return {
        "moduli": sizes,
        "offsets": np.cumsum(sizes).reshape(sizes.shape) - sizes,
        "slot_ids": np.concatenate(keys),
        "slot_rows": np.concatenate(rows),
    }


def _build_column(ids: np.ndarray) -> tuple[tuple[int, int], np.ndarray, np.ndarray]:
    size = int(len(ids) * _SLOTS_PER_ID)
    while True:
        first = _prime_after(size)
        second = _prime_after(first)
        keys, rows = np.zeros(first + second, np.int64), np.zeros(first + second, np.int32)
        if _place(ids.astype(np.int64), first, second, keys, rows):
            return (first, second), keys, rows
        size = int(second * 1.05)


def _prime_after(number: int) -> int:
    number = max(number + 1, 2)
    while any(number % divisor == 0 for divisor in range(2, math.isqrt(number) + 1)):
        number += 1
    return number


@numba.njit(nogil=True, cache=True)
def _place(ids: np.ndarray, first: int, second: int, keys: np.ndarray, rows: np.ndarray) -> bool:
    for index in range(len(ids)):
        key, row = ids[index], index + 1
        for move in range(_MOST_MOVES):
            slot = key % first if move % 2 == 0 else first + key % second
            keys[slot], key = key, keys[slot]
            rows[slot], row = row, rows[slot]
            if row == 0:
                break
        if row != 0:
            return False
    return True
