"""Which ids get an embedding index, and the hash table that finds it.

After a warm start, known ids keep their indices. An id lies in one of two slots,
``offset + id % modulus`` for either of its column's two pairs (cuckoo hashing), so a lookup is a
fixed number of tensor operations in any runtime.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numba
import numpy as np

from clickmill.config.features import FeaturesConfig
from clickmill.core.events import Events
from clickmill.data.shards.row_sets import RowSet
from clickmill.modeling.features.counting import Wanted, add_up, count_ids, most_frequent
from clickmill.schema.columns import features_by_table

_SLOTS_PER_ID = 1.1  # in each half; two choices stop working when half of all slots are full
_MOST_MOVES = 2000


@dataclass(frozen=True)
class Vocabulary:
    """One feature's sorted ids, and the embedding index of each. Index 0 is for all other ids."""

    ids: np.ndarray
    indices: np.ndarray

    @property
    def table_rows(self) -> int:
        return int(self.indices.max(initial=0)) + 1


EMPTY = Vocabulary(np.empty(0, np.int64), np.empty(0, np.int64))


def fit_vocabularies(
    config: FeaturesConfig, rows: RowSet, old: dict[str, Vocabulary], scratch: str, events: Events
) -> dict[str, Vocabulary]:
    """The vocabulary of each table of ids. The ids of the ``old`` ones keep their indices."""
    # A history repeats an event for many rows, and that event's own row has counted its id.
    counted_in = [name for name in rows.shards.schema.slots if name not in config.histories]
    readers = features_by_table(counted_in, config.table_owners)
    # With few rows, rare ids hold much of the signal. With many, they mostly cost memory.
    min_count = config.min_count or min(max(round(rows.rows**0.5 / 200), 2), 10)
    known = {name: old.get(name, EMPTY) for name in readers}
    wanted = [
        Wanted(readers[name], min_count, config.max_ids_by_column.get(name, config.max_ids), v.ids)
        for name, v in known.items()
    ]
    counts = count_ids(rows, wanted, scratch, events) if wanted else []
    vocabularies = {}
    for name, counted, each in zip(readers, counts, wanted, strict=True):
        if not config.drop_stale_ids and len(ids := each.known):
            counted = most_frequent(add_up([counted, (ids, np.zeros_like(ids))]), each.most)
        vocabularies[name] = _assign_indices(counted[0], known[name])
    return vocabularies


def new_indices(vocabulary: Vocabulary, old: Vocabulary) -> np.ndarray:
    """The embedding indices that hold no id that they held before."""
    kept = np.zeros(vocabulary.table_rows, bool)
    kept[0] = kept[vocabulary.indices[np.isin(vocabulary.ids, old.ids)]] = True
    return np.flatnonzero(~kept)


def _assign_indices(ids: np.ndarray, old: Vocabulary) -> Vocabulary:
    """Give each id an embedding index. New ids take the lowest free ones, as of dropped ids."""
    indices, is_known = np.zeros(len(ids), np.int64), np.isin(ids, old.ids)
    indices[is_known] = old.indices[np.searchsorted(old.ids, ids[is_known])]
    free = np.ones(len(ids) + old.table_rows, bool)
    free[0] = free[indices] = False
    indices[~is_known] = np.flatnonzero(free)[: np.count_nonzero(~is_known)]
    return Vocabulary(ids, indices)


def build_lookup(vocabularies: Sequence[Vocabulary]) -> dict[str, np.ndarray]:
    """The hash table as the encoder's tensors. Index 0 marks an empty slot, and an unseen id."""
    built = [_build_column(vocabulary) for vocabulary in vocabularies]
    sizes = np.array([moduli for moduli, _, _ in built], np.int64).reshape(-1, 2)
    return {
        "moduli": sizes,
        "offsets": np.cumsum(sizes).reshape(sizes.shape) - sizes,
        "slot_ids": np.concatenate([np.empty(0, np.int64), *(keys for _, keys, _ in built)]),
        "slot_rows": np.concatenate([np.empty(0, np.int32), *(own for _, _, own in built)]),
    }


def read_lookup(tensors: Mapping[str, np.ndarray]) -> list[Vocabulary]:
    """The vocabularies that ``build_lookup`` was given."""
    vocabularies = []
    for start, size in zip(tensors["offsets"][:, 0], tensors["moduli"].sum(axis=1), strict=True):
        ids, indices = (tensors[name][start : start + size] for name in ("slot_ids", "slot_rows"))
        filled = np.flatnonzero(indices)
        order = filled[np.argsort(ids[filled])]
        vocabularies.append(Vocabulary(ids[order], indices[order].astype(np.int64)))
    return vocabularies


def _build_column(vocabulary: Vocabulary) -> tuple[tuple[int, int], np.ndarray, np.ndarray]:
    size = int(len(vocabulary.ids) * _SLOTS_PER_ID)
    while True:
        first = _prime_after(size)
        second = _prime_after(first)
        keys, indices = np.zeros(first + second, np.int64), np.zeros(first + second, np.int32)
        if _place(vocabulary.ids, vocabulary.indices, first, second, keys, indices):
            return (first, second), keys, indices
        size = int(second * 1.05)


def _prime_after(number: int) -> int:
    number = max(number + 1, 2)
    while any(number % divisor == 0 for divisor in range(2, math.isqrt(number) + 1)):
        number += 1
    return number


@numba.njit(nogil=True, cache=True)
def _place(
    ids: np.ndarray, own: np.ndarray, first: int, second: int, keys: np.ndarray, indices: np.ndarray
) -> bool:
    for number in range(len(ids)):
        key, index = ids[number], own[number]
        for move in range(_MOST_MOVES):
            slot = key % first if move % 2 == 0 else first + key % second
            keys[slot], key = key, keys[slot]
            indices[slot], index = index, indices[slot]
            if index == 0:
                break
        if index != 0:
            return False
    return True
