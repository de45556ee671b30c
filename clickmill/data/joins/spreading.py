"""Dividing work on ids by key, so that each part fits in memory and a cluster shares the parts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from clickmill.core import workers
from clickmill.core.hashing import scramble

T = TypeVar("T")
#: A part has about this many rows at most.
PART_ROWS = 2**22


@dataclass(frozen=True)
class KeyPart:
    """One of ``count`` disjoint sets of keys, which together hold every key."""

    number: int = 0
    count: int = 1

    def holds(self, ids: np.ndarray) -> np.ndarray:
        """A mask of the int64 ids that belong to this part."""
        if self.count == 1:
            return np.ones(len(ids), bool)
        return scramble(ids, "key parts") % np.uint64(self.count) == self.number


def by_key(work: Callable[[KeyPart], T], rows: int) -> Iterator[T]:
    """The result of ``work`` for each part of the keys of so many rows, in the parts' order.

    On a cluster each worker gets a part, so ``work`` must be picklable. Here the parts run one
    after another, because the engine uses every core.
    """
    count = max(-(-rows // PART_ROWS), workers.slots() if workers.is_remote() else 1)
    parts = [KeyPart(number, count) for number in range(count)]
    if not workers.is_remote():
        yield from map(work, parts)
        return
    with workers.executor() as pool:
        yield from pool.map(work, parts)
