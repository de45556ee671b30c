"""The AUC within groups: exact on a bounded number of rows, and on a sample of groups beyond."""

import math
from dataclasses import dataclass, field

import numpy as np

from clickmill.core.hashing import scramble
from clickmill.schema.rows import Rows

MOST_GROUPED_ROWS = 2**22


@dataclass(frozen=True)
class GroupAucs:
    """Each group that has both classes: its AUC, and its rows' total weight."""

    aucs: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(
        cls, groups: np.ndarray, labels: np.ndarray, scores: np.ndarray, weights: np.ndarray
    ) -> "GroupAucs":
        """In the order of the groups' ids. A row without a group has the id -1."""
        order = np.lexsort((scores, groups))
        order = order[groups[order] >= 0]
        groups, clicked, scores, weights = (
            x[order] for x in (groups, labels == 1, scores, weights)
        )
        new_group = np.diff(groups, prepend=-1) != 0
        new_score = new_group | (np.diff(scores, prepend=-1) != 0)
        tie, group = np.cumsum(new_score) - 1, (np.cumsum(new_group) - 1)[new_score]
        clicks, others = np.bincount(tie, weights * clicked), np.bincount(tie, weights * ~clicked)
        positives, negatives = np.bincount(group, clicks), np.bincount(group, others)
        beaten = np.cumsum(others) - others / 2 - (np.cumsum(negatives) - negatives)[group]
        both = (positives > 0) & (negatives > 0)
        aucs = np.bincount(group, clicks * beaten)[both] / (positives * negatives)[both]
        return cls(aucs, (positives + negatives)[both])

    @property
    def mean(self) -> float | None:
        return float(np.average(self.aucs, weights=self.weights)) if len(self.aucs) else None

    @property
    def stderr(self) -> float | None:
        if (count := len(self.aucs)) < 2:
            return None
        residuals = self.weights * (self.aucs - self.mean) / self.weights.sum()
        return math.sqrt(np.square(residuals).sum() * count / (count - 1))


@dataclass
class GroupSample:
    """All rows of as many groups as fit. Which ones depends on neither their order nor the ranks.

    A group is kept if the first ``halvings`` bits of its hash are zero.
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
        """With their scores. None if nothing was added."""
        if not self._parts:
            return None
        rows, scores = zip(*self._parts, strict=True)
        return Rows.concatenate(rows), np.concatenate(scores)

    def _thin(self, halvings: int) -> None:
        held = self.rows()
        self.halvings, self._parts, self._rows = halvings, [], 0
        if held:
            self.add(*held)
