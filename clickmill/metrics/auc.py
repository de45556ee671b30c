"""AUC from the ranks of scores, with ties and weights, DeLong's error, and the AUC within groups.

``clicks`` and ``others`` are the total weights of each class at each distinct score, lowest first.
"""

import math
from dataclasses import dataclass

import numpy as np

from clickmill.metrics.evidence import effective_count, is_enough, least_stderr


def _midranks(weights: np.ndarray) -> np.ndarray:
    """The total weight below each score. Ties count half."""
    return np.cumsum(weights) - weights / 2


def auc_of(labels: np.ndarray, scores: np.ndarray) -> float:
    """The AUC of any real scores, over the rows labelled 0 or 1. It is 0.5 if a class is absent."""
    _, clicks, others = _by_score(scores, labels == 1, labels == 0)
    return _placements(clicks, others)[0] if clicks.any() and others.any() else 0.5


def auc_with_stderr(
    clicks: np.ndarray, others: np.ndarray, *squares: np.ndarray
) -> tuple[float, float]:
    """AUC and its standard error. Weighted rows also need each class's sums of squared weights."""
    auc, of_click, of_other = _placements(clicks, others)
    click_squares, other_squares = squares or (clicks, others)
    from_clicks = (click_squares * of_click**2).sum() / float(clicks.sum()) ** 2
    from_others = (other_squares * of_other**2).sum() / float(others.sum()) ** 2
    return auc, math.sqrt(from_clicks + from_others)


def auc_influence(clicked: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each row's influence on the AUC. The squares add up to the AUC's variance."""
    ranks, clicks, others = _by_score(scores, weights * clicked, weights * ~clicked)
    if not (clicks.any() and others.any()):
        return np.zeros(len(scores))
    _, of_click, of_other = _placements(clicks, others)
    of_click, of_other = of_click / clicks.sum(), of_other / others.sum()
    return weights * np.where(clicked, of_click[ranks], of_other[ranks])


def _by_score(scores: np.ndarray, *columns: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each row's index among the distinct scores, and each column's sum at each of them."""
    ranks = np.unique(scores, return_inverse=True)[1]
    return ranks, *(np.bincount(ranks, column) for column in columns)


def _placements(clicks: np.ndarray, others: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    """The AUC, and by score the placement values of a click and of a non-click, less the AUC.

    A row's placement value is the share of the other class that it is ranked correctly against.
    """
    of_click = _midranks(others) / others.sum()
    of_other = 1 - _midranks(clicks) / clicks.sum()
    auc = float((clicks * of_click).sum() / clicks.sum())
    return auc, of_click - auc, of_other - auc


@dataclass(frozen=True)
class GroupAucs:
    """The AUC and the total weight of each group that has both classes."""

    aucs: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(
        cls,
        groups: np.ndarray,
        labels: np.ndarray,
        scores: np.ndarray,
        weights: np.ndarray,
        days: np.ndarray | None = None,
    ) -> "GroupAucs":
        """Measure each group, in the order of their ids. Rows with the id -1 have no group.

        Given ``days``, a group's AUC is the weighted mean over its days that have both classes.
        """
        order = np.lexsort((scores, groups) if days is None else (scores, days, groups))
        order = order[groups[order] >= 0]
        groups, scores, weights = groups[order], scores[order], weights[order]
        clicked = labels[order] == 1
        new_group = np.diff(groups, prepend=-1) != 0
        if days is not None:
            new_group |= np.diff(days[order], prepend=0) != 0
        new_score = new_group | (np.diff(scores, prepend=-1) != 0)
        tie, group = np.cumsum(new_score) - 1, (np.cumsum(new_group) - 1)[new_score]
        clicks, others = np.bincount(tie, weights * clicked), np.bincount(tie, weights * ~clicked)
        positives, negatives = np.bincount(group, clicks), np.bincount(group, others)
        others_below = _midranks(others) - (np.cumsum(negatives) - negatives)[group]
        both = (positives > 0) & (negatives > 0)
        aucs = np.bincount(group, clicks * others_below)[both] / (positives * negatives)[both]
        totals = (positives + negatives)[both]
        if days is None:
            return cls(aucs, totals)
        # A group's days are alike, so the standard error still counts the group once.
        owner = np.unique(groups[new_group][both], return_inverse=True)[1]
        sums = np.bincount(owner, totals)
        return cls(np.bincount(owner, aucs * totals) / sums, sums)

    @property
    def mean(self) -> float | None:
        return float(np.average(self.aucs, weights=self.weights)) if len(self.aucs) else None

    @property
    def stderr(self) -> float | None:
        """The standard error of the mean, or None if too few groups carry its weight."""
        return self._stderr_of(self.aucs, self)

    def stderr_of_change(self, before: "GroupAucs") -> float | None:
        """As ``stderr``, for the change from another model's AUCs in the same groups."""
        return self._stderr_of(self.aucs - before.aucs, before, self)

    def _stderr_of(self, values: np.ndarray, *models: "GroupAucs") -> float | None:
        groups, total = len(values), self.weights.sum()
        if not is_enough(count := effective_count(total, np.square(self.weights).sum())):
            return None
        residuals = self.weights * (values - np.average(values, weights=self.weights)) / total
        floors = (least_stderr(model.mean or 0, count) for model in models)
        return max(math.sqrt(np.square(residuals).sum() * groups / (groups - 1)), *floors)
