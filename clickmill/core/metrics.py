"""AUC, log loss, normalised entropy and calibration, in bounded memory."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from typing_extensions import TypedDict  # Before Python 3.12, pydantic needs this one.

from clickmill.core.errors import DivergedError

#: Scores are counted exactly up to this many distinct values. Past it, neighbours are pooled.
MOST_SCORES = 2**21
#: The log loss takes no probability for closer than this to 0 or 1.
PROBABILITY_CLIP = float(np.finfo(np.float32).eps)


class Metrics(TypedDict):
    """A figure that the rows cannot give, such as AUC without a click, is None."""

    auc: float | None
    auc_stderr: float | None
    logloss: float | None
    normalized_entropy: float | None
    calibration: float | None
    rows: int
    clicks: int


@dataclass
class ScoreCounts:
    """How many clicks and other rows got each score."""

    #: How many rows each non-click stands for, where the logs hold only some of them.
    negative_weight: float = 1.0
    most_scores: int = MOST_SCORES
    loss_sum: float = 0.0
    score_sum: float = 0.0
    # A non-negative float32 sorts as its bits do, so dropping low bits pools close scores.
    _dropped_bits: int = 0
    _parts: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = field(default_factory=list)
    _pending: int = 0

    def add(self, labels: np.ndarray, probabilities: np.ndarray) -> None:
        """Count a batch. A score outside [0, 1] means that the model has diverged."""
        scores = np.array(probabilities, np.float32)
        if not ((scores >= 0) & (scores <= 1)).all():
            raise DivergedError("The model's scores are not finite")
        clicked = labels == 1
        clipped = scores.astype(np.float64).clip(PROBABILITY_CLIP, 1 - PROBABILITY_CLIP)
        weights = np.where(clicked, 1.0, self.negative_weight)
        self.loss_sum -= float((weights * np.log(np.where(clicked, clipped, 1 - clipped))).sum())
        self.score_sum += float((weights * scores).sum())
        self.add_counted(scores.view(np.uint32), clicked, ~clicked)

    @staticmethod
    def merge(parts: Iterable["ScoreCounts"]) -> "ScoreCounts":
        """The counts of all parts together."""
        merged = ScoreCounts()
        for part in parts:
            merged.negative_weight = part.negative_weight
            merged.loss_sum += part.loss_sum
            merged.score_sum += part.score_sum
            counted = part.compact()
            merged._dropped_bits = max(merged._dropped_bits, part._dropped_bits)
            merged.add_counted(*counted)
        return merged

    def compact(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The distinct scores' bits in rising order, with their clicks and other rows."""
        nothing = (np.empty(0, np.uint32), np.empty(0), np.empty(0))
        bits, clicks, others = map(np.concatenate, zip(nothing, *self._parts, strict=True))
        while True:
            bits, group = np.unique(
                bits >> self._dropped_bits << self._dropped_bits, return_inverse=True
            )
            clicks, others = np.bincount(group, clicks), np.bincount(group, others)
            if len(bits) <= self.most_scores:
                break
            self._dropped_bits += 1
        self._parts, self._pending = [(bits, clicks, others)], 0
        return bits, clicks, others

    def metrics(self) -> Metrics:
        """The metrics of all rows so far."""
        _, clicks, others = self.compact()
        positives, negatives = int(clicks.sum()), int(others.sum())
        rows = positives + negatives
        traffic = (positives, negatives * self.negative_weight)
        auc = stderr = entropy = None
        if positives and negatives:
            auc, stderr = _auc(clicks, others)
            entropy = self.loss_sum / -sum(n * math.log(n / sum(traffic)) for n in traffic)
        return {
            "auc": auc,
            "auc_stderr": stderr,
            "logloss": self.loss_sum / sum(traffic) if rows else None,
            "normalized_entropy": entropy,
            "calibration": self.score_sum / positives if positives else None,
            "rows": rows,
            "clicks": positives,
        }

    def curves(self, roc_points: int = 200, calibration_bins: int = 20) -> dict[str, Any]:
        """The ROC curve, and predicted against observed click rates in bins of equal rows."""
        bits, clicks, others = self.compact()
        picks = np.unique(np.linspace(0, len(bits) - 1, roc_points).astype(int))
        tpr, fpr = (
            [0.0, *(np.cumsum(each[::-1])[picks] / max(each.sum(), 1)).tolist()]
            for each in (clicks, others)
        )
        rows = clicks + others * self.negative_weight
        group = ((np.cumsum(rows) - rows) * calibration_bins // rows.sum()).astype(int)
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

    def add_counted(self, bits: np.ndarray, clicks: np.ndarray, others: np.ndarray) -> None:
        """Take scores as ``compact`` gives them. The sums are left to the caller."""
        self._parts.append((bits, clicks, others))
        self._pending += len(bits)
        if self._pending > self.most_scores:
            self.compact()


def metrics_of(labels: np.ndarray, scores: np.ndarray, negative_weight: float) -> Metrics:
    """The metrics of probabilities that are all in memory."""
    counts = ScoreCounts(negative_weight)
    counts.add(labels, scores)
    return counts.metrics()


def auc_of(labels: np.ndarray, scores: np.ndarray) -> float:
    """The AUC of any real scores, over the labels 0 and 1. Without both, it is that of chance."""
    ranks = np.unique(scores, return_inverse=True)[1]
    clicks, others = (np.bincount(ranks, labels == label) for label in (1, 0))
    return _auc(clicks, others)[0] if clicks.any() and others.any() else 0.5


def _auc(clicks: np.ndarray, others: np.ndarray) -> tuple[float, float]:
    """AUC and DeLong's standard error, from the counts at each score in rising order."""
    positives, negatives = int(clicks.sum()), int(others.sum())
    # The share of the other class that each score ranks right; ties count half.
    beaten = (np.cumsum(others) - others / 2) / negatives
    beating = 1 - (np.cumsum(clicks) - clicks / 2) / positives
    auc = float((clicks * beaten).sum() / positives)
    return auc, math.sqrt(
        (clicks * (beaten - auc) ** 2).sum() / positives**2
        + (others * (beating - auc) ** 2).sum() / negatives**2
    )
