"""Two models on the same rows: their differences for each label, within groups and by segment."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from clickmill.metrics.counts import Metrics
from clickmill.metrics.meter import Z95, MetricSpec, Segment, of_label
from clickmill.metrics.paired import Paired, SampleRecord
from clickmill.schema.rows import Rows

TITLES = {
    "auc": "AUC",
    "group_auc": "AUC within groups",
    "logloss": "log loss",
    "calibration": "calibration",
}


@dataclass(frozen=True)
class Difference:
    """One metric of both models, and the standard error of the second less the first."""

    before: float
    after: float
    stderr: float

    @property
    def change(self) -> float:
        return self.after - self.before

    @property
    def interval(self) -> list[float]:
        """At 95%."""
        return [self.change - Z95 * self.stderr, self.change + Z95 * self.stderr]


@dataclass(frozen=True)
class Comparison:
    """The rows must be in the order of the data, and the scores have ``spec``'s labels."""

    spec: MetricSpec
    rows: Rows
    #: Those of the model to compare with, and then those of the new one.
    scores: tuple[np.ndarray, np.ndarray]
    #: If the rows are a sample: the number of rows that it was drawn from.
    drawn_from: int | None = None
    _paired: dict[tuple[int, Segment], Paired] = field(default_factory=dict, init=False)

    def paired(self, label: int = 0, segment: Segment = None) -> Paired:
        if (label, segment) not in self._paired:
            spec, scores = self.spec, self.scores
            some = spec.counted(self.rows, label, segment)
            rows, (before, after) = self.rows[some], (of_label(s, label)[some] for s in scores)
            total = self.drawn_from and round(self.drawn_from * some.mean())
            paired = Paired(spec.labels(rows, label), (before, after), spec.negative_weight, total)
            if not spec.is_plain:
                extras = {"weights": spec.weights(rows), "groups": spec.groups(rows)}
                paired = replace(paired, negative_weight=1.0, **extras)  # type: ignore[arg-type]
            self._paired[label, segment] = paired
        return self._paired[label, segment]

    @cached_property
    def before(self) -> Metrics:
        return self.spec.metrics(self.rows, self.scores[0])

    @cached_property
    def after(self) -> Metrics:
        return self.spec.metrics(self.rows, self.scores[1])

    @property
    def record(self) -> SampleRecord | None:
        """None if the rows are the whole split."""
        return self.paired().record

    def difference(self, metric: str, label: int = 0, segment: Segment = None) -> Difference | None:
        """In "auc", "group_auc", "logloss" or "calibration". None if the rows cannot give it."""
        if metric == "group_auc":
            return self._within_groups(label, segment) if self.spec.schema.group else None
        paired = self.paired(label, segment)
        both: tuple[Mapping[str, Any], ...] = paired.before, paired.after
        if both[0][metric] is None:
            return None
        return Difference(both[0][metric], both[1][metric], paired.chance(metric))

    def lines(self) -> list[dict[str, Any]]:
        """Each difference that the rows can give, as records: overall, by label, by segment."""
        places: list[tuple[int, Segment]] = [
            (n, None) for n, _ in enumerate(self.spec.schema.labels)
        ]
        places += [(0, segment) for segment in self.spec.segments]
        found = []
        for label, segment in places:
            for metric in ("auc", "group_auc", "logloss"):
                if difference := self.difference(metric, label, segment):
                    where = " = ".join(segment or ()) or self.spec.schema.labels[label] * bool(
                        label
                    )
                    found.append(
                        {
                            "title": ", ".join(filter(None, (TITLES[metric], where))),
                            "metric": metric,
                            "label": self.spec.schema.labels[label],
                            "segment": segment and [*segment],
                            "rows": self.paired(label, segment).before["rows"],
                            "first": difference.before,
                            "second": difference.after,
                            "difference": difference.change,
                            "interval": difference.interval,
                        }
                    )
        return found

    def estimate(self, whole: Metrics) -> Metrics:
        """The second model's metrics on the whole split, given those of the first.

        A sample of rows says too little of groups and segments, so those are left out.
        """
        metrics = self.paired().estimate(whole)
        for label, name in enumerate(self.spec.schema.labels[1:], 1):
            own = self.paired(label).estimate(whole["labels"][name])
            metrics.setdefault("labels", {})[name] = own
        return metrics

    def _within_groups(self, label: int, segment: Segment) -> Difference | None:
        before, after = (self.spec.group_aucs(self.rows, s, label, segment) for s in self.scores)
        stderr = replace(after, aucs=after.aucs - before.aucs).stderr
        if before.mean is None or after.mean is None or stderr is None:
            return None
        return Difference(before.mean, after.mean, stderr)


def in_words(line: Mapping[str, Any]) -> str:
    """Whether the second model is "better", "worse" or "not clearly different" in a line."""
    low, high = line["interval"]
    if low <= 0 <= high:
        return "not clearly different"
    return "better" if (low > 0) != (line["metric"] == "logloss") else "worse"
