"""The AUC within groups: exact on a bounded number of rows, and on a sample of groups beyond."""

import math
from dataclasses import dataclass, field

import numpy as np

from clickmill.core.hashing import scramble
from clickmill.metrics.auc import midranks
from clickmill.schema.rows import Rows

MOST_GROUPED_ROWS = 2**22


@dataclass(frozen=True)
class GroupAucs:
    """The AUC and the total weight of each group that has both classes."""

    aucs: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(
        cls, groups: np.ndarray, labels: np.ndarray, scores: np.ndarray, weights: np.ndarray
    ) -> "GroupAucs":
        """Measure each group, in the order of their ids. Rows with the id -1 have no group."""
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
        others_below = midranks(others) - (np.cumsum(negatives) - negatives)[group]
        both = (positives > 0) & (negatives > 0)
        aucs = np.bincount(group, clicks * others_below)[both] / (positives * negatives)[both]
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
