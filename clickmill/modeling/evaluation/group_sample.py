"""A sample of whole groups, on which the AUC within groups is measured in bounded memory."""

from dataclasses import dataclass, field

import numpy as np

from clickmill.core.hashing import scramble
from clickmill.schema.rows import Rows

MOST_GROUPED_ROWS = 2**22


@dataclass
class GroupSample:
    """A sample of whole groups, with at most ``most_rows`` rows.

    A group is kept if the first ``halvings`` bits of its hash are zero, so the sample depends on
    neither the order of the rows nor the number of ranks.
    """

    #: The key of the groups in ``Rows.extras``.
    column: str
    most_rows: int = MOST_GROUPED_ROWS
    halvings: int = 0
    _parts: list[tuple[Rows, np.ndarray]] = field(default_factory=list)
    _rows: int = 0

    @property
    def share(self) -> float:
        return 0.5**self.halvings

    def add(self, rows: Rows, scores: np.ndarray) -> None:
        groups = rows.extras[self.column]
        kept = groups >= 0
        if self.halvings:
            kept &= scramble(groups, "groups") >> np.uint64(64 - self.halvings) == 0
        self._parts.append((rows.without_features()[kept], scores[kept]))
        self._rows += int(kept.sum())
        if self._rows > self.most_rows:
            self._thin(self.halvings + 1)

    def merge(self, other: "GroupSample") -> None:
        if other.halvings > self.halvings:
            self._thin(other.halvings)
        for part in other._parts:
            self.add(*part)

    def rows(self) -> tuple[Rows, np.ndarray] | None:
        """The sampled rows and their scores, or None if nothing was added."""
        if not self._parts:
            return None
        rows, scores = zip(*self._parts, strict=True)
        return Rows.concatenate(rows), np.concatenate(scores)

    def _thin(self, halvings: int) -> None:
        held = self.rows()
        self.halvings, self._parts, self._rows = halvings, [], 0
        if held:
            self.add(*held)
