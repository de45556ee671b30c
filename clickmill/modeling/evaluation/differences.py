"""Two models on the same rows: their differences for each label, within groups and by segment."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from clickmill.metrics.counts import Metrics
from clickmill.metrics.evidence import Z95
from clickmill.metrics.paired import Paired, SampleRecord
from clickmill.modeling.evaluation.meter import MetricSpec, Segment, of_label
from clickmill.schema.rows import Rows

TITLES = {
    "auc": "AUC",
    "group_auc": "AUC within groups",
    "logloss": "log loss",
    "calibration": "calibration",
}


@dataclass(frozen=True)
class Difference:
    """One metric of both models, and the standard error of its change."""

    before: float
    after: float
    #: None if the rows are too few for one.
    stderr: float | None

    @property
    def change(self) -> float:
        return self.after - self.before

    @property
    def interval(self) -> list[float] | None:
        """The change's 95% confidence interval, if the rows are enough for one."""
        if self.stderr is None:
            return None
        return [self.change - Z95 * self.stderr, self.change + Z95 * self.stderr]


@dataclass(frozen=True)
class Comparison:
    """Two models' scores for all of ``spec``'s labels, on the same rows in the data's order."""

    spec: MetricSpec
    rows: Rows
    #: The baseline's scores, then the new model's.
    scores: tuple[np.ndarray, np.ndarray]
    #: If the rows are a sample: the number of rows that it was drawn from.
    drawn_from: int | None = None
    _paired: dict[tuple[int, Segment], Paired] = field(default_factory=dict, init=False)

    def paired(self, label: int = 0, segment: Segment = None) -> Paired:
        if (label, segment) not in self._paired:
            spec, counted = self.spec, self.spec.counted(self.rows, label, segment)
            rows = self.rows[counted]
            before, after = (of_label(scores, label)[counted] for scores in self.scores)
            self._paired[label, segment] = Paired(
                spec.labels(rows, label),
                (before, after),
                negative_weight=spec.negative_weight if spec.is_plain else 1.0,
                drawn_from=self.drawn_from and round(self.drawn_from * counted.mean()),
                weights=None if spec.is_plain else spec.weights(rows),
                groups=spec.groups(rows),
            )
        return self._paired[label, segment]

    @cached_property
    def before(self) -> Metrics:
        return self.spec.metrics(self.rows, self.scores[0])

    @cached_property
    def after(self) -> Metrics:
        return self.spec.metrics(self.rows, self.scores[1])

    @property
    def record(self) -> SampleRecord | None:
        """A description of the sample, or None if the rows are the whole split."""
        return self.paired().record

    def difference(self, metric: str, label: int = 0, segment: Segment = None) -> Difference | None:
        """The difference in a metric of ``TITLES``, or None if the rows leave it undefined."""
        if metric == "group_auc":
            return self._within_groups(label, segment) if self.spec.schema.group else None
        paired = self.paired(label, segment)
        both: tuple[Mapping[str, Any], ...] = paired.before, paired.after
        if both[0][metric] is None:
            return None
        return Difference(both[0][metric], both[1][metric], paired.population_stderr(metric))

    def lines(self) -> list[dict[str, Any]]:
        """Each defined difference as a record: overall, for each other label, and by segment."""
        labels = self.spec.schema.labels
        places: list[tuple[int, Segment]] = [(label, None) for label in range(len(labels))]
        places += [(0, segment) for segment in self.spec.segments]
        return [
            {
                "title": self._title(metric, label, segment),
                "metric": metric,
                "label": labels[label],
                "segment": segment and [*segment],
                "rows": self.paired(label, segment).before["rows"],
                "first": difference.before,
                "second": difference.after,
                "difference": difference.change,
                "interval": difference.interval,
                "shortage": self._shortage(label, segment) if difference.stderr is None else None,
            }
            for label, segment in places
            for metric in ("auc", "group_auc", "logloss")
            if (difference := self.difference(metric, label, segment))
        ]

    def estimate(self, whole: Metrics) -> Metrics:
        """Estimate the new model's metrics on the whole split, from the baseline's there.

        A sample of rows says too little of groups and segments, so those are left out.
        """
        metrics = self.paired().estimate(whole)
        for label, name in enumerate(self.spec.schema.labels[1:], 1):
            own = self.paired(label).estimate(whole["labels"][name])
            metrics.setdefault("labels", {})[name] = own
        return metrics

    def name_of(self, metric: str) -> str:
        """A metric of ``TITLES`` in words, which say how the rows are grouped."""
        if metric == "group_auc" and self.spec.by_day:
            return f"{TITLES[metric]} and {'instants' if self.spec.by_instant else 'days'}"
        return TITLES[metric]

    def _title(self, metric: str, label: int, segment: Segment) -> str:
        title = self.name_of(metric)
        if segment:
            return f"{title}, {' = '.join(segment)}"
        return f"{title}, {self.spec.schema.labels[label]}" if label else title

    def _shortage(self, label: int, segment: Segment) -> str:
        return self.paired(label, segment).shortage or "too few groups"

    def _within_groups(self, label: int, segment: Segment) -> Difference | None:
        before, after = (self.spec.group_aucs(self.rows, s, label, segment) for s in self.scores)
        if before.mean is None or after.mean is None:
            return None
        stderr = None if self.paired(label, segment).shortage else after.stderr_of_change(before)
        return Difference(before.mean, after.mean, stderr)


def describe_interval(line: Mapping[str, Any]) -> str:
    """A line's interval as text, or a dash if it has none."""
    return "{:+.4f} to {:+.4f}".format(*line["interval"]) if line["interval"] else "–"


def in_words(line: Mapping[str, Any]) -> str:
    """Whether the second model is "better", "worse" or "not clearly different" in a line.

    Without an interval it is "not judged", with the reason.
    """
    if line["interval"] is None:
        return f"not judged ({line['shortage']})"
    low, high = line["interval"]
    if low <= 0 <= high:
        return "not clearly different"
    return "better" if (low > 0) != (line["metric"] == "logloss") else "worse"
