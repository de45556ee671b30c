"""AUC, log loss, normalised entropy and calibration, in bounded memory."""

import math
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NotRequired

import numpy as np
from typing_extensions import TypedDict  # Before Python 3.12, pydantic needs this one.

from clickmill.core.errors import DivergedError
from clickmill.metrics.auc import auc_with_stderr
from clickmill.metrics.evidence import effective_count, is_enough, least_stderr

#: Scores are counted exactly up to this many distinct values. Past it, neighbours are pooled.
MOST_SCORES = 2**21
#: The log loss clips probabilities to this distance from 0 and 1.
PROBABILITY_CLIP = float(np.finfo(np.float32).eps)
Weights = np.ndarray | None


class Metrics(TypedDict):
    """A model's metrics on some rows. An undefined one, such as AUC without a click, is None."""

    auc: float | None
    #: None also if the rows are too few for an interval: ``evidence.shortage`` says why.
    auc_stderr: float | None
    logloss: float | None
    normalized_entropy: float | None
    calibration: float | None
    #: Both counts are unweighted.
    rows: int
    clicks: int
    #: With ``data.group``: how many groups have both classes, and the share of all groups that
    #: was sampled. The standard error is that over groups, and so covers the sampling.
    group_auc: NotRequired[float | None]
    group_auc_stderr: NotRequired[float | None]
    groups: NotRequired[int]
    group_share: NotRequired[float]
    #: Present and true if only rows of the same group and day were compared.
    groups_by_day: NotRequired[bool]
    #: The other labels' metrics by name, and the segments' by column and value.
    labels: NotRequired[dict[str, "Metrics"]]
    segments: NotRequired[dict[str, dict[str, "Metrics"]]]
    #: By column, the main label's metrics on the rows whose id the vocabulary lacks.
    unseen: NotRequired[dict[str, "Metrics"]]
    #: In a segment, the 95% interval of each metric that has one.
    intervals: NotRequired[dict[str, list[float]]]


@dataclass
class ScoreCounts:
    """A histogram of scores by class, which gives the metrics. Weight all rows or none."""

    #: How many rows each non-click stands for, where the logs hold only some of them.
    negative_weight: float = 1.0
    most_scores: int = MOST_SCORES
    loss_sum: float = 0.0
    score_sum: float = 0.0
    # A non-negative float32 sorts as its bits do, so dropping low bits pools close scores.
    _dropped_bits: int = 0
    # Each part is the scores' bits, then a pair of columns: clicks and non-clicks. Weighted rows
    # have three such pairs: sums of weights, sums of squared weights, and numbers of rows.
    _parts: list[tuple[np.ndarray, ...]] = field(default_factory=list)
    _pending: int = 0

    def add(self, labels: np.ndarray, probabilities: np.ndarray, weights: Weights = None) -> None:
        """Count a batch. A score outside [0, 1] means that the model has diverged."""
        scores = np.array(probabilities, np.float32)
        if not ((scores >= 0) & (scores <= 1)).all():
            raise DivergedError("The model's scores are not finite")
        clicked = labels == 1
        traffic, columns = np.where(clicked, 1.0, self.negative_weight), [clicked, ~clicked]
        if weights is not None:
            traffic, exact = traffic * weights, weights.astype(np.float64)
            columns = [each * exact**power for power in (1, 2, 0) for each in columns]
        self.loss_sum += float((traffic * log_losses(clicked, scores)).sum())
        self.score_sum += float((traffic * scores).sum())
        self.add_counted(scores.view(np.uint32), *columns)

    @staticmethod
    def merge(parts: Iterable["ScoreCounts"]) -> "ScoreCounts":
        """The counts of all parts together."""
        merged = ScoreCounts()
        for part in parts:
            merged.negative_weight, merged.most_scores = part.negative_weight, part.most_scores
            merged.loss_sum += part.loss_sum
            merged.score_sum += part.score_sum
            counted = part.compact()
            merged._dropped_bits = max(merged._dropped_bits, part._dropped_bits)
            merged.add_counted(*counted)
        return merged

    def compact(self) -> tuple[np.ndarray, ...]:
        """Merge the parts into one: the distinct scores' bits in rising order, and the counts."""
        nothing = (np.empty(0, np.uint32), np.empty(0), np.empty(0))
        parts = [part for part in self._parts if len(part[0])] or [nothing]
        bits, *columns = map(np.concatenate, zip(*parts, strict=True))
        while True:
            pooled = bits >> self._dropped_bits << self._dropped_bits
            bits, group = np.unique(pooled, return_inverse=True)
            columns = [np.bincount(group, column) for column in columns]
            if len(bits) <= self.most_scores:
                break
            self._dropped_bits += 1
        self._parts, self._pending = [(bits, *columns)], 0
        return self._parts[0]

    def metrics(self) -> Metrics:
        """The metrics of all rows so far."""
        _, *columns = self.compact()
        clicks, others = columns[:2]
        traffic = (float(clicks.sum()), float(others.sum()) * self.negative_weight)
        auc = stderr = entropy = None
        if all(traffic):
            auc, spread = auc_with_stderr(*columns[:4])
            if is_enough(count := _rarer_class(columns)):
                stderr = max(spread, least_stderr(auc, count))
            entropy = self.loss_sum / -sum(n * math.log(n / sum(traffic)) for n in traffic)
        positives, negatives = (int(column.sum()) for column in columns[-2:])
        return {
            "auc": auc,
            "auc_stderr": stderr,
            "logloss": self.loss_sum / sum(traffic) if any(traffic) else None,
            "normalized_entropy": entropy,
            "calibration": self.score_sum / traffic[0] if traffic[0] else None,
            "rows": positives + negatives,
            "clicks": positives,
        }

    def standard_errors(self) -> dict[str, float]:
        """The standard errors of all metrics but AUC. Empty if either class is too rare."""
        bits, *columns = self.compact()
        if not is_enough(_rarer_class(columns)):
            return {}
        factors = np.array([[1.0], [self.negative_weight]])
        traffic = np.array(columns[:2]) * factors
        totals = traffic.sum(axis=1, keepdims=True)
        squares = np.array(columns[2:4] or columns[:2]) * factors**2
        clicked, scores = np.array([[True], [False]]), bits.view(np.float32)
        losses = log_losses(clicked, scores)

        def of_ratio(numerator: Any, denominator: Any) -> float:
            total = (traffic * denominator).sum()
            residuals = numerator - denominator * (traffic * numerator).sum() / total
            return float(np.sqrt((squares * residuals**2).sum()) / total)

        return {
            "logloss": of_ratio(losses, 1),
            "normalized_entropy": of_ratio(losses, -np.log(totals / totals.sum())),
            "calibration": of_ratio(scores, clicked),
        }

    def curves(self, roc_points: int = 200, calibration_bins: int = 20) -> dict[str, Any]:
        """The ROC curve, and predicted against observed click rates in bins of equal rows."""
        bits, clicks, others, *_ = self.compact()
        picks = np.unique(np.linspace(0, len(bits) - 1, roc_points).astype(int))
        tpr, fpr = (
            [0.0, *(np.cumsum(each[::-1])[picks] / (each.sum() or 1)).tolist()]
            for each in (clicks, others)
        )
        rows = clicks + others * self.negative_weight
        group = ((np.cumsum(rows) - rows) * calibration_bins // (rows.sum() or 1)).astype(int)
        sizes = np.bincount(group, rows)
        predicted, observed = (
            (np.bincount(group, each)[sizes > 0] / sizes[sizes > 0]).tolist()
            for each in (bits.view(np.float32) * rows, clicks)
        )
        counts = sizes[sizes > 0].astype(int).tolist()
        return {
            "roc": {"fpr": fpr, "tpr": tpr},
            "calibration": {"predicted": predicted, "observed": observed, "rows": counts},
        }

    def add_counted(self, bits: np.ndarray, *columns: np.ndarray) -> None:
        """Add counts in the layout of ``compact``. The caller updates the loss and score sums."""
        self._parts.append((bits, *columns))
        self._pending += len(bits)
        if self._pending > self.most_scores:
            self.compact()


def _rarer_class(columns: Sequence[np.ndarray]) -> float:
    sums = [column.sum() for column in columns]
    return min(map(effective_count, sums[:2], sums[2:4] or sums[:2]))


def metrics_of(
    labels: np.ndarray, scores: np.ndarray, negative_weight: float, weights: Weights = None
) -> Metrics:
    """The metrics of probabilities that are all in memory."""
    counts = ScoreCounts(negative_weight)
    counts.add(labels, scores, weights)
    return counts.metrics()


def metric_key(*parts: str) -> str:
    """A valid MLflow metric name. A part that has to be altered gets a hash, to stay distinct."""

    def safe(part: str) -> str:
        kept = re.sub(r"[^\w -]", "_", part)[:40]
        return part if kept == part and part else f"{kept}-{zlib.crc32(part.encode()):08x}"

    return ".".join(map(safe, parts))


def flatten(prefix: str, values: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Metrics as pairs of name and value: ``test_auc``, or nested, ``test_segments.tab.1.auc``."""

    def below(path: tuple[str, ...], value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, Mapping):
            for key, inner in value.items():
                yield from below((*path, key), inner)
        elif not isinstance(value, list):  # Intervals are in the report.
            yield metric_key(*path), int(value) if isinstance(value, bool) else value

    for key, value in values.items():
        yield from below((f"{prefix}_{key}",), value)


def log_losses(clicked: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Each row's log loss."""
    clipped = scores.astype(np.float64).clip(PROBABILITY_CLIP, 1 - PROBABILITY_CLIP)
    return -np.log(np.where(clicked, clipped, 1 - clipped))


def describe_figure(value: float | None, digits: int = 4, absent: str = "undefined") -> str:
    """Format a metric that may have no value."""
    return absent if value is None else f"{value:.{digits}f}"
