"""Building the vocabulary's hash table.

An id lies in one of two slots, ``offset + id % modulus`` for either of its column's two pairs
(cuckoo hashing), so a lookup is a fixed number of tensor operations in any runtime.
"""

import math
from collections.abc import Mapping, Sequence

import numba
import numpy as np

from clickmill.features.vocabulary import Vocabulary

_SLOTS_PER_ID = 1.1  # in each half; two choices stop working when half of all slots are full
_MOST_MOVES = 2000


def build_lookup(vocabularies: Sequence[Vocabulary]) -> dict[str, np.ndarray]:
    """Row 0 marks an empty slot, and is also the row of unseen ids."""
    built = [_build_column(vocabulary) for vocabulary in vocabularies]
    sizes = np.array([moduli for moduli, _, _ in built], np.int64).reshape(-1, 2)
    return {
        "moduli": sizes,
        "offsets": np.cumsum(sizes).reshape(sizes.shape) - sizes,
        "slot_ids": np.concatenate([np.empty(0, np.int64), *(keys for _, keys, _ in built)]),
        "slot_rows": np.concatenate([np.empty(0, np.int32), *(rows for _, _, rows in built)]),
    }


def read_lookup(tensors: Mapping[str, np.ndarray]) -> list[Vocabulary]:
    vocabularies = []
    for start, size in zip(tensors["offsets"][:, 0], tensors["moduli"].sum(axis=1), strict=True):
        ids, rows = (tensors[name][start : start + size] for name in ("slot_ids", "slot_rows"))
        order = np.argsort(ids[rows > 0])
        vocabularies.append(
            Vocabulary(ids[rows > 0][order], rows[rows > 0][order].astype(np.int64))
        )
    return vocabularies


def _build_column(vocabulary: Vocabulary) -> tuple[tuple[int, int], np.ndarray, np.ndarray]:
    size = int(len(vocabulary.ids) * _SLOTS_PER_ID)
    while True:
        first = _prime_after(size)
        second = _prime_after(first)
        keys, rows = np.zeros(first + second, np.int64), np.zeros(first + second, np.int32)
        if _place(vocabulary.ids, vocabulary.rows, first, second, keys, rows):
            return (first, second), keys, rows
        size = int(second * 1.05)


def _prime_after(number: int) -> int:
    number = max(number + 1, 2)
    while any(number % divisor == 0 for divisor in range(2, math.isqrt(number) + 1)):
        number += 1
    return number


@numba.njit(nogil=True, cache=True)
def _place(
    ids: np.ndarray,
    own_rows: np.ndarray,
    first: int,
    second: int,
    keys: np.ndarray,
    rows: np.ndarray,
) -> bool:
    for index in range(len(ids)):
        key, row = ids[index], own_rows[index]
        for move in range(_MOST_MOVES):
            slot = key % first if move % 2 == 0 else first + key % second
            keys[slot], key = key, keys[slot]
            rows[slot], row = row, rows[slot]
            if row == 0:
                break
        if row != 0:
            return False
    return True
