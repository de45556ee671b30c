"""Two models' scores on the same rows, and how far a sample's difference may be from its split's.

The two models share most of their noise, so a difference is far more exact than either figure.
Errors come from each row's influence on a metric. For AUC, that is DeLong's method.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from clickmill.metrics.counts import Metrics, log_losses, metrics_of

#: A sample decides once its figure is this many standard errors from the limit.
STANDARD_ERRORS = 3
#: A sample that leaves a decision open grows up to this size. There, its figures decide.
MOST_SAMPLE_ROWS = 2**23
#: With fewer clicks, or fewer other rows, the errors are themselves too uncertain.
_FEWEST_OF_A_LABEL = 256
_STRETCHES = 128


@dataclass(frozen=True)
class SampleRecord:
    """The sample that two models were compared on."""

    rows: int
    of_rows: int
    #: The standard error of their difference in AUC, as an estimate of that on all rows.
    auc_stderr: float

    def __str__(self) -> str:
        return (
            f"a sample of {self.rows:,} of {self.of_rows:,} rows, with a standard error of "
            f"{self.auc_stderr:.1g} in the difference in AUC"
        )


def sample_sizes(first: int) -> Iterator[int]:
    """The sizes to try in turn."""
    yield first
    while first < MOST_SAMPLE_ROWS:
        yield (first := min(4 * first, MOST_SAMPLE_ROWS))


@dataclass(frozen=True)
class Paired:
    """The rows must be in the order of the data."""

    labels: np.ndarray
    #: Those of the model to compare with, and then those of the new one.
    scores: tuple[np.ndarray, np.ndarray]
    negative_weight: float = 1.0
    #: If the rows are a sample: the number of rows that it was drawn from.
    drawn_from: int | None = None
    weights: np.ndarray | None = None
    #: Rows of one group, such as a user's, are no independent evidence. -1: it has none.
    groups: np.ndarray | None = None

    @cached_property
    def before(self) -> Metrics:
        return metrics_of(self.labels, self.scores[0], self.negative_weight, self.weights)

    @cached_property
    def after(self) -> Metrics:
        return metrics_of(self.labels, self.scores[1], self.negative_weight, self.weights)

    @cached_property
    def auc_stderr(self) -> float:
        """That of the difference in AUC."""
        return self._stderr(self._influence_on_auc)

    @cached_property
    def shift_stderr(self) -> float:
        """That of the ratio of the predicted clicks."""
        before, after = self._predicted
        if not before.sum():
            return 0.0
        return self._stderr((after - before * (after.sum() / before.sum())) / before.sum())

    @cached_property
    def calibration_stderr(self) -> float:
        """That of the difference in the calibrations' distances from 1, on either side of it."""
        return max(map(self._stderr, self._influences_on_calibration))

    def chance(self, metric: str) -> float:
        """The standard error of a difference, as an estimate of that on traffic like these rows.

        ``metric`` is "auc", "logloss" or "calibration". The errors above are those of a sample, as
        an estimate of its split.
        """
        if metric == "calibration":
            return max(map(self._chance, self._influences_on_calibration))
        if metric == "auc":
            return self._chance(self._influence_on_auc)
        before, after = (log_losses(self.labels == 1, each) for each in self.scores)
        shares = self._traffic / (self._traffic.sum() or 1)
        return self._chance(shares * (after - before - (shares * (after - before)).sum()))

    @property
    def record(self) -> SampleRecord | None:
        """None if the rows are the whole split."""
        if self.drawn_from is None:
            return None
        return SampleRecord(len(self.labels), self.drawn_from, self.auc_stderr)

    def decides(self, *limits: tuple[float, float]) -> bool:
        """Whether the whole split would give the same verdict, for all that a sample can say.

        Each limit is given as the amount by which the sample exceeds it, and its standard error.
        """
        if self.drawn_from is None:
            return True
        clicks = self.before["clicks"]
        return min(clicks, len(self.labels) - clicks) >= _FEWEST_OF_A_LABEL and (
            any(excess > STANDARD_ERRORS * stderr for excess, stderr in limits)
            or all(excess <= -STANDARD_ERRORS * stderr for excess, stderr in limits)
        )

    def estimate(self, whole: Metrics) -> Metrics:
        """The second model's metrics on the whole split, given those of the first."""

        def moved(whole: float | None, before: float | None, after: float | None) -> float | None:
            if whole is None or before is None or after is None:
                return None
            return whole + (after - before)

        before, after = self.before, self.after
        shift = float(self._predicted[1].sum() / (self._predicted[0].sum() or 1))
        entropies = (each["normalized_entropy"] for each in (whole, before, after))
        return {
            "auc": moved(whole["auc"], before["auc"], after["auc"]),
            "auc_stderr": whole["auc_stderr"] and math.hypot(whole["auc_stderr"], self.auc_stderr),
            "logloss": moved(whole["logloss"], before["logloss"], after["logloss"]),
            "normalized_entropy": moved(*entropies),
            "calibration": whole["calibration"] and whole["calibration"] * shift,
            "rows": whole["rows"],
            "clicks": whole["clicks"],
        }

    @cached_property
    def _traffic(self) -> np.ndarray:
        traffic = np.where(self.labels == 1, 1.0, self.negative_weight)
        return traffic if self.weights is None else traffic * self.weights

    @cached_property
    def _predicted(self) -> list[np.ndarray]:
        """By model, the clicks that each row stands for."""
        return [self._traffic * scores for scores in self.scores]

    @cached_property
    def _influence_on_auc(self) -> np.ndarray:
        before, after = (_influence_on_auc(self.labels == 1, s, self._traffic) for s in self.scores)
        return after - before

    @property
    def _influences_on_calibration(self) -> tuple[np.ndarray, np.ndarray]:
        real = self._traffic * self.labels
        clicks = real.sum() or 1
        before, after = ((p - real * (p.sum() / clicks)) / clicks for p in self._predicted)
        return after - before, after + before

    def _stderr(self, influence: np.ndarray) -> float:
        if not (rows := len(influence)):
            return 0.0
        # Neighbours in a log are alike, and a sample takes many rows from one block. The sums over
        # stretches of rows show that, where single rows would understate the error.
        stretches = np.bincount(np.arange(rows) * _STRETCHES // rows, influence)
        variance = max(np.square(influence).sum(), np.square(stretches).sum())
        return math.sqrt(variance * (1 - rows / (self.drawn_from or rows)))

    def _chance(self, influence: np.ndarray) -> float:
        if self.groups is not None:
            alone = self.groups < 0
            group = np.unique(self.groups[~alone], return_inverse=True)[1]
            by_group = np.append(np.bincount(group, influence[~alone]), influence[alone])
            # With very few groups, their sums nearly cancel, and would understate the error.
            return math.sqrt(max(np.square(by_group).sum(), np.square(influence).sum()))
        return math.sqrt(np.square(influence).sum())


def _influence_on_auc(clicked: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    ranks = np.unique(scores, return_inverse=True)[1]
    clicks, others = np.bincount(ranks, weights * clicked), np.bincount(ranks, weights * ~clicked)
    if not (clicks.any() and others.any()):
        return np.zeros(len(scores))
    beaten = (np.cumsum(others) - others / 2) / others.sum()
    beating = 1 - (np.cumsum(clicks) - clicks / 2) / clicks.sum()
    auc = (clicks * beaten).sum() / clicks.sum()
    of_click, of_other = (beaten - auc) / clicks.sum(), (beating - auc) / others.sum()
    return weights * np.where(clicked, of_click[ranks], of_other[ranks])
