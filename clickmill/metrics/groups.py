"""The AUC within groups."""

import math
from dataclasses import dataclass

import numpy as np

from clickmill.metrics.auc import midranks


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
