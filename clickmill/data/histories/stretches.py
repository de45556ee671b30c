"""Lists of ids as stretches of shared arrays. They are spelt out a few rows at a time."""

from dataclasses import dataclass
from typing import Self

import numba
import numpy as np
import pyarrow as pa


@dataclass(frozen=True)
class Stretches:
    """An array of ids, and for each row the place and the length of its stretch."""

    ids: np.ndarray
    first: np.ndarray
    count: np.ndarray

    @classmethod
    def empty(cls, rows: int) -> Self:
        return cls(np.empty(0, np.int64), np.zeros(rows, np.int64), np.zeros(rows, np.int64))

    @classmethod
    def of_lists(cls, lists: pa.ListArray, places: np.ndarray) -> Self:
        """The lists at these places. A place of -1 gives an empty one."""
        offsets = lists.offsets.to_numpy().astype(np.int64)
        return cls(lists.values.to_numpy(), offsets[places], np.append(np.diff(offsets), 0)[places])

    def __getitem__(self, rows: slice) -> "Stretches":
        return Stretches(self.ids, self.first[rows], self.count[rows])

    def followed_by(self, older: "Stretches", most: int) -> pa.ListArray:
        """Each row's stretch and then its older one, as a list of at most so many ids."""
        offsets = np.append(0, np.cumsum(np.minimum(self.count + older.count, most)))
        values = np.empty(offsets[-1], np.int64)
        _concatenate(self._arrays(), older._arrays(), offsets, values)
        return pa.ListArray.from_arrays(offsets.astype(np.int32), values)

    def _arrays(self) -> tuple[np.ndarray, ...]:
        """Read-only views, as Numba would compile anew for each mix with writable arrays."""
        views = self.ids.view(), self.first.view(), self.count.view()
        for view in views:
            view.flags.writeable = False
        return views


@numba.njit(nogil=True, cache=True)
def _concatenate(
    newer: tuple[np.ndarray, ...],
    older: tuple[np.ndarray, ...],
    offsets: np.ndarray,
    values: np.ndarray,
) -> None:
    """Fill each list with its newer stretch and then its older one, as far as there is room."""
    (newer_ids, newer_first, newer_count), (older_ids, older_first, older_count) = newer, older
    for row in range(len(offsets) - 1):
        at, room = offsets[row], offsets[row + 1] - offsets[row]
        taken = min(newer_count[row], room)
        for step in range(taken):
            values[at + step] = newer_ids[newer_first[row] + step]
        for step in range(min(older_count[row], room - taken)):
            values[at + taken + step] = older_ids[older_first[row] + step]
