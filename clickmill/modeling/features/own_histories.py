"""Recognising a list in the log that is a history, and changes between the rows of a group."""

import numpy as np

from clickmill.data.shards.row_sets import RowSet
from clickmill.schema.rows import Rows

_SAMPLE_IDS = 2**22
_MOST_PAIRS = 2**13
#: A history gains an earlier row's id in at least so many pairs of rows, and so many times as
#: often as it loses a later row's. For any other list, the two are equally likely.
_FEWEST_GAINS, _GAINS_PER_LOSS = 20, 3


def has_changing_history(rows: RowSet) -> bool:
    """Whether some list takes up the ids that a category had in its group's earlier rows."""
    schema = rows.shards.schema
    if not (schema.group and schema.clock and schema.multi_hot and rows.rows):
        return False
    size = _SAMPLE_IDS // sum(schema.layout.widths.values())
    sample = Rows.concatenate([*rows.sample(size).batches(size)])
    groups = sample.extras[schema.group.stored]
    order = np.lexsort((sample.extras[schema.clock.column], groups))
    pairs = np.flatnonzero((np.diff(groups[order]) == 0) & (groups[order[1:]] >= 0))
    for name, _ in schema.multi_hot:
        lists = sample.of(schema.layout.by_name[name])
        changed = pairs[(lists[order[pairs]] != lists[order[pairs + 1]]).any(axis=1)]
        earlier, later = order[changed[:_MOST_PAIRS]], order[changed[:_MOST_PAIRS] + 1]
        for ids in sample.ids.T[: len(schema.sparse)]:
            gains = _only_in(ids[earlier], lists[later], lists[earlier])
            losses = _only_in(ids[later], lists[earlier], lists[later])
            if gains >= max(_FEWEST_GAINS, _GAINS_PER_LOSS * losses):
                return True
    return False


def _only_in(ids: np.ndarray, lists: np.ndarray, others: np.ndarray) -> int:
    """How many of the ids are in their row of ``lists``, and not in that of ``others``."""
    inside, also = ((each == ids[:, None]).any(axis=1) for each in (lists, others))
    return int((inside & ~also & (ids >= 0)).sum())
