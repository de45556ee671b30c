"""Which ids get a table row, and which row. After a warm start, known ids keep theirs."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from clickmill.events import Events
from clickmill.features.config import FeaturesConfig
from clickmill.features.counting import Wanted, add_up, count_ids, most_frequent
from clickmill.features.rows import RowSet


@dataclass(frozen=True)
class Vocabulary:
    """One column's sorted ids, and the row of each. Row 0 is for all other ids."""

    ids: np.ndarray
    rows: np.ndarray

    @property
    def table_rows(self) -> int:
        return int(self.rows.max(initial=0)) + 1


EMPTY = Vocabulary(np.empty(0, np.int64), np.empty(0, np.int64))


def fit_vocabularies(
    config: FeaturesConfig,
    rows: RowSet,
    inherited: Mapping[str, Vocabulary],
    scratch: str,
    events: Events,
) -> dict[str, Vocabulary]:
    known = {name: inherited.get(name, EMPTY) for name in rows.shards.schema.slots}
    min_count = config.min_count or automatic_min_count(rows.rows)
    wanted = [
        Wanted(min_count, config.max_ids_by_column.get(name, config.max_ids), old.ids)
        for name, old in known.items()
    ]
    counts = count_ids(rows, wanted, scratch, events) if wanted else []
    vocabularies = {}
    for (name, old), counted, each in zip(known.items(), counts, wanted, strict=True):
        if not config.drop_stale_ids and len(old.ids):
            counted = most_frequent(add_up([counted, (old.ids, np.zeros_like(old.ids))]), each.most)
        vocabularies[name] = _assign_rows(counted[0], old)
    return vocabularies


def automatic_min_count(rows: int) -> int:
    """With few rows, rare ids hold much of the signal. With many, they mostly cost memory."""
    return min(max(round(rows**0.5 / 200), 2), 10)


def new_rows(vocabulary: Vocabulary, old: Vocabulary) -> np.ndarray:
    """The rows that hold no id that they held before."""
    kept = np.zeros(vocabulary.table_rows, bool)
    kept[0] = kept[vocabulary.rows[np.isin(vocabulary.ids, old.ids)]] = True
    return np.flatnonzero(~kept)


def _assign_rows(ids: np.ndarray, old: Vocabulary) -> Vocabulary:
    """New ids take the lowest free rows, so those of dropped ids are used again."""
    rows, is_known = np.zeros(len(ids), np.int64), np.isin(ids, old.ids)
    rows[is_known] = old.rows[np.searchsorted(old.ids, ids[is_known])]
    free = np.ones(len(ids) + old.table_rows, bool)
    free[0] = free[rows] = False
    rows[~is_known] = np.flatnonzero(free)[: np.count_nonzero(~is_known)]
    return Vocabulary(ids, rows)
