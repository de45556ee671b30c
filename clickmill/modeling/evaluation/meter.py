"""All of a model's metrics: for each label, within groups and by segment, with row weights."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from clickmill.core.hashing import scramble
from clickmill.metrics.auc import GroupAucs
from clickmill.metrics.counts import MOST_SCORES, Metrics
from clickmill.metrics.evidence import Z95, shortage
from clickmill.schema.columns import CRITEO, Schema
from clickmill.schema.rows import Rows
from clickmill.scorer.times import to_days

#: There may be hundreds of segments and labels. Pooling this finely moves no AUC by 1e-6.
MOST_SEGMENT_SCORES = 2**17
MOST_GROUPED_ROWS = 2**22
#: A segment's column and value, or None for all rows.
Segment = tuple[str, str] | None


@dataclass(frozen=True)
class MetricSpec:
    """What to measure. A label is known by its place in ``schema.labels``."""

    schema: Schema = CRITEO
    #: How many rows each non-click stands for, where the logs hold only some of them.
    negative_weight: float = 1.0
    #: Whether only a group's rows of the same instant are compared, and not those of a day.
    by_instant: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether there is one label, and no weight, group or segment."""
        return not self.schema.for_metrics

    @property
    def by_day(self) -> bool:
        """Whether only a group's rows of one day are compared, as a history changes between days.

        A later history holds the group's earlier labels. That lowers the AUC across its days,
        although no ranking is worse.
        """
        return bool(self.schema.group and self.schema.clock and _has_histories(self.schema))

    def shared_with(self, model: Schema) -> "MetricSpec":
        """A copy that is fair to a model: without the other labels that it has no output for, and
        with groups by day if it has histories."""
        lacking = {*self.schema.labels[1:]} - {*model.labels[1:]}
        kept = (column for column in self.schema.for_metrics if column.name not in lacking)
        schema = self.schema.with_extras(kept)
        histories = schema.other_histories or _has_histories(model)
        return replace(self, schema=replace(schema, other_histories=histories))

    def between(self, first: Schema, second: Schema) -> "MetricSpec":
        """A copy that is fair to both models.

        A fresh history changes within a day too. If only one model has any, grouping by day would
        favour the other.
        """
        spec = self.shared_with(first).shared_with(second)
        fresh = [bool(s.past and any(h.fresh for h in s.past.histories)) for s in (first, second)]
        return replace(spec, by_instant=spec.by_day and fresh[0] != fresh[1])

    def outputs_of(self, model: Schema, scores: np.ndarray) -> np.ndarray:
        """A model's scores for the labels that are measured, in their order."""
        places = [0, *map(model.labels.index, self.schema.labels[1:])]
        return scores[:, places] if scores.ndim == 2 else scores

    def labels(self, rows: Rows, label: int) -> np.ndarray:
        return rows.extras[self.schema.labels[label]] if label else rows.labels

    def weights(self, rows: Rows) -> np.ndarray:
        """How much traffic each row stands for, whichever label is measured."""
        return rows.weights(self.schema, self.negative_weight)

    def groups(self, rows: Rows) -> np.ndarray | None:
        return rows.extras[self.schema.group.stored] if self.schema.group else None

    @property
    def segments(self) -> list[tuple[str, str]]:
        known = self.schema.segment_values
        return [(c.name, value) for c in self.schema.segments for value in known.get(c.name, ())]

    def counted(self, rows: Rows, label: int, segment: Segment = None) -> np.ndarray:
        """Which rows count for a label in a segment."""
        kind = self.schema.label_kinds[self.schema.labels[label]]
        counted = kind.is_known(self.labels(rows, label))
        if weight := self.schema.weight:
            counted &= ~np.isnan(rows.extras[weight.stored])
        if segment:
            (column,) = (each for each in self.schema.segments if each.name == segment[0])
            value = self.schema.segment_values[column.name][segment[1]]
            counted &= rows.extras[column.stored] == value
        return counted

    def group_aucs(self, rows: Rows, scores: np.ndarray, label: int, segment: Segment) -> GroupAucs:
        groups, counted = self.groups(rows), self.counted(rows, label, segment)
        assert groups is not None
        columns = groups, self.labels(rows, label), of_label(scores, label), self.weights(rows)
        days = None
        if self.by_day and (clock := self.schema.clock):
            times = rows.extras[clock.column][counted]
            days = times if self.by_instant else to_days(times, clock.timezone)
        groups, labels, own, weights = (column[counted] for column in columns)
        return GroupAucs.of(groups, labels, own, weights, days)

    def metrics(self, rows: Rows, scores: np.ndarray) -> Metrics:
        """The metrics of scores that are all in memory."""
        meter = Meter(self)
        meter.add(rows, scores)
        return meter.metrics()


def _has_histories(schema: Schema) -> bool:
    return schema.past is not None or schema.other_histories


def of_label(scores: np.ndarray, label: int = 0) -> np.ndarray:
    """One label's probabilities. A model gives ``[rows]``, or with several ``[rows, labels]``."""
    return scores[:, label] if scores.ndim == 2 else scores


def by_label(metrics: Metrics) -> Iterator[tuple[str | None, Metrics]]:
    """The main label's metrics, which go by None, and each other label's."""
    yield None, metrics
    yield from metrics.get("labels", {}).items()


@dataclass
class GroupSample:
    """A sample of whole groups, at most ``most_rows`` rows, for the AUC within groups.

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


class Meter:
    """Accumulates a model's metrics a batch at a time, in bounded memory."""

    def __init__(self, spec: MetricSpec, most_grouped_rows: int = MOST_GROUPED_ROWS) -> None:
        self.spec, schema = spec, spec.schema
        self._groups = schema.group and GroupSample(schema.group.stored, most_grouped_rows)
        weight = spec.negative_weight if spec.is_plain else 1.0
        self._counts = {
            (label, segment): kind.counts(weight, MOST_SEGMENT_SCORES if segment else MOST_SCORES)
            for label, kind in enumerate(schema.label_kinds.values())
            for segment in (None, *spec.segments)
        }

    def add(self, rows: Rows, scores: np.ndarray) -> None:
        """Count a batch. A row without a label is left out of that label's metrics."""
        spec = self.spec
        weighted = not spec.is_plain and (spec.schema.weight or spec.negative_weight != 1)
        weights = spec.weights(rows) if weighted else None
        for (label, segment), counts in self._counts.items():
            some = spec.counted(rows, label, segment)
            own = spec.labels(rows, label)[some], of_label(scores, label)[some]
            counts.add(*own, None if weights is None else weights[some])
        if self._groups:
            self._groups.add(rows, scores)

    def merge(self, other: "Meter") -> None:
        for key, counts in other._counts.items():
            self._counts[key] = counts.merge([self._counts[key], counts])
        if self._groups and other._groups:
            self._groups.merge(other._groups)

    def metrics(self) -> Metrics:
        grouped = self._groups.rows() if self._groups else None

        def of_labels(segment: Segment) -> Metrics:
            names = self.spec.schema.labels
            main, *others = (self._of(label, segment, grouped) for label in range(len(names)))
            if others:
                main["labels"] = dict(zip(names[1:], others, strict=True))
            return main

        metrics = of_labels(None)
        for column, value in self.spec.segments:
            segments = metrics.setdefault("segments", {})
            segments.setdefault(column, {})[value] = of_labels((column, value))
        return metrics

    def curves(self) -> dict[str, Any]:
        """As ``ScoreCounts.curves``, for the main label."""
        return self._counts[0, None].curves()

    def _has_times(self, rows: Rows) -> bool:
        """Files that are only scored may lack the time."""
        clock = self.spec.schema.clock
        return clock is not None and bool((rows.extras[clock.column] >= 0).any())

    def _of(self, label: int, segment: Segment, grouped: tuple[Rows, np.ndarray] | None) -> Metrics:
        counts = self._counts[label, segment]
        metrics = counts.metrics()
        if self._groups and grouped:
            aucs = self.spec.group_aucs(*grouped, label, segment)
            stderr = None if shortage(metrics) else aucs.stderr
            metrics["group_auc"], metrics["group_auc_stderr"] = aucs.mean, stderr
            metrics["groups"], metrics["group_share"] = len(aucs.aucs), self._groups.share
            if self.spec.by_day and not self.spec.by_instant and self._has_times(grouped[0]):
                metrics["groups_by_day"] = True
        if segment:
            figures: dict[str, Any] = dict(metrics)
            errors = {key: figures.get(f"{key}_stderr") for key in ("auc", "group_auc")}
            metrics["intervals"] = {
                key: [
                    max(figures[key] - Z95 * error, 0.0),
                    min(figures[key] + Z95 * error, 1.0 if key in errors else np.inf),
                ]
                for key, error in (errors | counts.standard_errors()).items()
                if error is not None
            }
        return metrics
