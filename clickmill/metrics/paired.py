"""Paired statistics of two models' scores for one label: differences and their standard errors.

The two models share most of their noise, so a difference is far more precise than either metric.
Errors come from each row's influence on a metric. For AUC, that is DeLong's method.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from clickmill.metrics.auc import auc_influence
from clickmill.metrics.counts import Metrics, log_losses, metrics_of
from clickmill.metrics.evidence import effective_count, least_stderr, shortage

#: A sample is conclusive once its estimate is this many standard errors from the limit.
STANDARD_ERRORS = 3
#: An inconclusive sample grows up to this size, at which its estimates are taken as they are.
MOST_SAMPLE_ROWS = 2**23
#: With fewer clicks, or fewer non-clicks, the standard errors are themselves too uncertain.
_FEWEST_OF_A_LABEL = 256
_STRETCHES = 128


@dataclass(frozen=True)
class SampleRecord:
    """The sample that two models were compared on."""

    rows: int
    of_rows: int
    #: The standard error of their difference in AUC, as an estimate of that on all rows. None
    #: if the sample is too small for one.
    auc_stderr: float | None

    def __str__(self) -> str:
        sample = f"a sample of {self.rows:,} of {self.of_rows:,} rows"
        if self.auc_stderr is None:
            return f"{sample}, with too few clicks for a standard error"
        return f"{sample}, with a standard error of {self.auc_stderr:.1g} in the difference in AUC"


def sample_sizes(first: int) -> Iterator[int]:
    """The sample sizes to try in turn, until a sample is conclusive."""
    yield first
    while first < MOST_SAMPLE_ROWS:
        yield (first := min(4 * first, MOST_SAMPLE_ROWS))


@dataclass(frozen=True)
class Paired:
    """Two models' scores for one label, on the same rows in the order of the data.

    The ``*_stderr`` properties say how far a sample's difference may be from its whole split's.
    """

    labels: np.ndarray
    #: The baseline's scores, then the new model's.
    scores: tuple[np.ndarray, np.ndarray]
    negative_weight: float = 1.0
    #: If the rows are a sample: the number of rows that it was drawn from.
    drawn_from: int | None = None
    weights: np.ndarray | None = None
    #: Rows of one group, such as a user's, are correlated. A row without a group has -1.
    groups: np.ndarray | None = None

    @cached_property
    def before(self) -> Metrics:
        return metrics_of(self.labels, self.scores[0], self.negative_weight, self.weights)

    @cached_property
    def after(self) -> Metrics:
        return metrics_of(self.labels, self.scores[1], self.negative_weight, self.weights)

    @property
    def shortage(self) -> str | None:
        """Why the rows are too few for an interval or a verdict, or None if they are enough."""
        return shortage(self.before)

    @cached_property
    def auc_stderr(self) -> float:
        """The standard error of the difference in AUC."""
        return self._sampling_stderr(self._influence_on_auc)

    @cached_property
    def shift_stderr(self) -> float:
        """The standard error of the ratio of the two models' predicted clicks."""
        before, after = self._predicted
        if not before.sum():
            return 0.0
        return self._sampling_stderr((after - before * (after.sum() / before.sum())) / before.sum())

    @cached_property
    def calibration_stderr(self) -> float:
        """The standard error of the change in calibration's distance from 1, on either side."""
        return max(map(self._sampling_stderr, self._influences_on_calibration))

    def population_stderr(self, metric: str) -> float | None:
        """The standard error of a difference in "auc", "logloss" or "calibration".

        It treats the rows as a draw from future traffic, not as a sample of their split. It is
        None if they are too few.
        """
        if self.shortage:
            return None
        if metric == "calibration":
            return max(map(self._clustered_stderr, self._influences_on_calibration))
        if metric == "auc":
            return max(self._clustered_stderr(self._influence_on_auc), self._least_auc_stderr)
        return self._clustered_stderr(self._influence_on_logloss)

    @property
    def logloss_stderr_bound(self) -> float:
        """A cautious standard error of the difference in log loss, which holds with few clicks.

        Clicks that did not happen add nothing to the rows' own spread. So this is at least the
        spread that the labels would have if their true rates lay midway between the two models'.
        """
        if_click, if_not = (self._added_loss(np.array(label)) for label in (True, False))
        swings = np.square(self._shares * (if_click - if_not))
        rates = (self.scores[0] + self.scores[1]) / 2
        expected = math.sqrt((swings * rates * (1 - rates)).sum())
        return max(self._clustered_stderr(self._influence_on_logloss), expected)

    @property
    def record(self) -> SampleRecord | None:
        """A description of the sample, or None if the rows are the whole split."""
        if self.drawn_from is None:
            return None
        stderr = None if self.shortage else self.auc_stderr
        return SampleRecord(len(self.labels), self.drawn_from, stderr)

    def decides(self, *limits: tuple[float, float]) -> bool:
        """Whether the sample is conclusive: the whole split would very likely give its verdict.

        Each limit is given as the amount by which the sample exceeds it, and its standard error.
        """
        if self.drawn_from is None:
            return True
        if self.shortage:
            return False
        clicks = self.before["clicks"]
        fails = any(excess > STANDARD_ERRORS * stderr for excess, stderr in limits)
        passes = all(excess <= -STANDARD_ERRORS * stderr for excess, stderr in limits)
        return min(clicks, len(self.labels) - clicks) >= _FEWEST_OF_A_LABEL and (fails or passes)

    def estimate(self, whole: Metrics) -> Metrics:
        """Estimate the new model's metrics on the whole split, from the baseline's there."""

        def moved(name: Literal["auc", "logloss", "normalized_entropy"]) -> float | None:
            known, before, after = whole[name], self.before[name], self.after[name]
            if known is None or before is None or after is None:
                return None
            return known + (after - before)

        shift = float(self._predicted[1].sum() / (self._predicted[0].sum() or 1))
        stderr = None if self.shortage else whole["auc_stderr"]
        return {
            "auc": moved("auc"),
            "auc_stderr": stderr and math.hypot(stderr, self.auc_stderr),
            "logloss": moved("logloss"),
            "normalized_entropy": moved("normalized_entropy"),
            "calibration": whole["calibration"] and whole["calibration"] * shift,
            "rows": whole["rows"],
            "clicks": whole["clicks"],
        }

    @cached_property
    def _traffic(self) -> np.ndarray:
        traffic = np.where(self.labels == 1, 1.0, self.negative_weight)
        return traffic if self.weights is None else traffic * self.weights

    @property
    def _shares(self) -> np.ndarray:
        return self._traffic / (self._traffic.sum() or 1)

    @cached_property
    def _predicted(self) -> list[np.ndarray]:
        """Each model's predicted clicks for each row, times the row's weight."""
        return [self._traffic * scores for scores in self.scores]

    @cached_property
    def _influence_on_auc(self) -> np.ndarray:
        before, after = (auc_influence(self.labels == 1, s, self._traffic) for s in self.scores)
        return after - before

    @property
    def _least_auc_stderr(self) -> float:
        if np.array_equal(*self.scores):
            return 0.0
        classes = (self._traffic[self.labels == label] for label in (0, 1))
        count = min(effective_count(each.sum(), np.square(each).sum()) for each in classes)
        return max(least_stderr(each["auc"] or 0, count) for each in (self.before, self.after))

    def _added_loss(self, clicked: np.ndarray) -> np.ndarray:
        return log_losses(clicked, self.scores[1]) - log_losses(clicked, self.scores[0])

    @property
    def _influence_on_logloss(self) -> np.ndarray:
        added, shares = self._added_loss(self.labels == 1), self._shares
        return shares * (added - (shares * added).sum())

    @property
    def _influences_on_calibration(self) -> tuple[np.ndarray, np.ndarray]:
        real = self._traffic * self.labels
        clicks = real.sum() or 1
        before, after = ((p - real * (p.sum() / clicks)) / clicks for p in self._predicted)
        return after - before, after + before

    def _sampling_stderr(self, influence: np.ndarray) -> float:
        if not (rows := len(influence)):
            return 0.0
        # Neighbours in a log are alike, and a sample takes many rows from one block. The sums over
        # stretches of rows show that, where single rows would understate the error.
        stretches = np.bincount(np.arange(rows) * _STRETCHES // rows, influence)
        variance = max(np.square(influence).sum(), np.square(stretches).sum())
        return math.sqrt(variance * (1 - rows / (self.drawn_from or rows)))

    def _clustered_stderr(self, influence: np.ndarray) -> float:
        if self.groups is not None:
            alone = self.groups < 0
            group = np.unique(self.groups[~alone], return_inverse=True)[1]
            by_group = np.append(np.bincount(group, influence[~alone]), influence[alone])
            # With very few groups, their sums nearly cancel, and would understate the error.
            return math.sqrt(max(np.square(by_group).sum(), np.square(influence).sum()))
        return math.sqrt(np.square(influence).sum())
