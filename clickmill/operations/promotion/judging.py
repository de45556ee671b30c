"""Whether a candidate may replace the champion: it must be compatible, and score well enough.

A loss counts only if it is past its tolerance by more than chance. There may be many labels and
segments, so each family of tests gets a Bonferroni correction.
"""

import math
import time
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, replace
from statistics import NormalDist

from clickmill.config.file_form import label_meaning
from clickmill.config.operations import PromotionConfig
from clickmill.core.findings import Finding
from clickmill.data.shards.days import YEAR_AHEAD
from clickmill.data.shards.learnt import joined_columns
from clickmill.formats.manifests import CalibrationShift, ExportManifest
from clickmill.metrics.evidence import FEWEST
from clickmill.metrics.paired import Paired, sample_sizes
from clickmill.modeling.evaluation.differences import Comparison, Difference
from clickmill.modeling.evaluation.meter import MOST_GROUPED_ROWS, Segment
from clickmill.modeling.features.parent import has_other_calendar, redefined, shared_features
from clickmill.schema.columns import Schema
from clickmill.schema.derived import Past

#: Standard errors by which a candidate's AUC must be above 0.5, and above the best version's.
_ABOVE_CHANCE, _CLEARLY_BETTER = 3, 2
_FIRST_SAMPLE_ROWS = 2**19
_MOST_NAMED = 3
#: The highest probability that one family of tests stops an equally good candidate.
_FALSE_ALARMS = 0.005
#: A calibration must be off by this many standard errors before it counts.
_CALIBRATION_SIGMAS = 3
_DAY_SECONDS = 86_400
MORE_CLICKS = "Give more data, or hold out more of it."


@dataclass(frozen=True)
class Judgement:
    """The result of judging a candidate: findings, and both models' metrics in words."""

    findings: tuple[Finding, ...] = ()
    figures: str = ""


@dataclass(frozen=True)
class MetricTest:
    """One metric of one label, on all rows or on a segment."""

    metric: str
    #: The key of ``[promotion]`` with the tolerance.
    limit: str
    label: int = 0
    segment: Segment = None

    def difference(self, comparison: Comparison) -> Difference | None:
        found = comparison.difference(self.metric, self.label, self.segment)
        if found and found.stderr is None and self.metric == "logloss":
            # Log loss needs no clicks to show that a segment's scores are far too high.
            paired = comparison.paired(self.label, self.segment)
            return replace(found, stderr=paired.logloss_stderr_bound)
        return found

    def loss(self, found: Difference) -> float:
        """How much worse the candidate is. Negative if it is better."""
        if self.metric == "calibration":
            return abs(found.after - 1) - abs(found.before - 1)
        return found.change if self.metric == "logloss" else -found.change


def compare_on_samples(compare: Callable[[int], Comparison], limits: PromotionConfig) -> Comparison:
    """Compare two models on a sample that grows until the result is conclusive.

    ``compare(size)`` scores a sample of that size with the baseline and the candidate.
    """
    for size in sample_sizes(max(_FIRST_SAMPLE_ROWS, limits.min_rows)):
        paired = (comparison := compare(size)).paired()
        # A small sample has few groups of two rows, and little of a segment or a rare label.
        schema = comparison.spec.schema
        has_parts = schema.group or schema.segments or schema.labels[1:]
        needs_more = has_parts and size < MOST_GROUPED_ROWS
        if paired.drawn_from is None or (not needs_more and _is_conclusive(paired, limits)):
            break
    return comparison


def judge(
    comparison: Comparison, limits: PromotionConfig, calibrated: Container[str] = ()
) -> Judgement:
    """Judge the candidate against the champion. ``calibrated`` is as in ``regressions``."""
    paired = comparison.paired()
    new, old, rows = paired.after, paired.before, paired.after["rows"]
    if rows < limits.min_rows:
        evidence = (
            f"Only {rows:,} validation rows are new to both models, and promotion.min_rows is "
            f"{limits.min_rows:,}."
        )
        return Judgement((Finding("too few rows", "hold", evidence),))
    if new["auc"] is None or old["auc"] is None:
        evidence = f"The {rows:,} validation rows are all clicks or all non-clicks."
        return Judgement((Finding("too few rows", "hold", evidence),))
    if paired.shortage:
        evidence = (
            f"The {rows:,} validation rows that are new to both models cannot rank them "
            f"({paired.shortage}), so the champion stays. That takes {FEWEST} clicks and {FEWEST} "
            "non-clicks."
        )
        remedy = f"{MORE_CLICKS} `clickmill promote` serves this version as it is."
        return Judgement((Finding("too few rows", "hold", evidence, remedy),))
    figures = (
        f"AUC {new['auc']:.4f} against the champion's {old['auc']:.4f} and calibration "
        f"{new['calibration']:.3f} against the champion's {old['calibration']:.3f} on "
        f"{rows:,} rows"
    )
    figures += f" ({paired.record})" if paired.record else ""
    # On rows with broken labels the champion is at chance too, and "no worse" would pass.
    if new["auc"] - _ABOVE_CHANCE * (new["auc_stderr"] or 0) <= 0.5:
        evidence = f"Its AUC of {new['auc']:.4f} on {rows:,} rows is no better than chance."
        return Judgement((Finding("chance", "hold", evidence, "Check the labels."),), figures)
    if worse := [*regressions(comparison, limits, calibrated).values()]:
        return Judgement((Finding("worse", "hold", f"Its {_listed(worse)}."),), figures)
    return Judgement((), figures)


def small_losses(
    with_champion: Comparison,
    with_best: Comparison,
    best: int,
    limits: PromotionConfig,
    calibrated: Container[str] = (),
) -> Finding | None:
    """A hold if the candidate trails the best version, and does not clearly beat the champion."""
    if with_best.spec.schema != with_champion.spec.schema:
        return None
    worse = [
        text
        for test, text in regressions(with_best, limits, calibrated, f"version {best}").items()
        if (found := test.difference(with_champion))
        and found.stderr is not None
        and test.loss(found) > -_CLEARLY_BETTER * found.stderr
    ]
    if not worse:
        return None
    evidence = f"Small losses have added up since version {best}: its {_listed(worse)}."
    return Finding("small losses", "hold", evidence, "If it warm-starts, run once from scratch.")


def is_clearly_better(comparison: Comparison) -> bool:
    """Whether the candidate's AUC is above the baseline's by more than chance."""
    found = comparison.difference("auc")
    if found is None or found.stderr is None:
        return False
    return found.change > _CLEARLY_BETTER * found.stderr


def regressions(
    comparison: Comparison,
    limits: PromotionConfig,
    calibrated: Container[str] = (),
    rival: str = "the champion",
) -> dict[MetricTest, str]:
    """The tests that the candidate fails, each with both values and the limit in words.

    Calibration is not tested for the labels in ``calibrated``, which the catch-up has corrected.
    """
    labels = comparison.spec.schema.labels
    of_a_label = ("auc", "max_auc_loss"), ("calibration", "max_calibration_loss")
    families = [
        *([MetricTest(*each)] for each in of_a_label),
        [MetricTest(*each, label) for label in range(1, len(labels)) for each in of_a_label],
        [MetricTest("group_auc", "max_group_auc_loss")],
        [
            MetricTest(metric, "max_segment_loss", segment=segment)
            for segment in comparison.spec.segments
            for metric in ("auc", "logloss")
        ],
    ]
    return {
        test: text
        for tests in families
        for test, text in _failures(comparison, tests, limits, rival)
        if test.metric != "calibration" or labels[test.label] not in calibrated
    }


def is_calibrated(shift: CalibrationShift, limits: PromotionConfig) -> bool:
    """Whether a label's calibration after catching up is within the tolerance or chance of 1."""
    error = math.sqrt(max(shift.after, 1) * (1 / shift.clicks - 1 / shift.rows))
    return abs(shift.after - 1) <= max(limits.max_calibration_loss, _CALIBRATION_SIGMAS * error)


def _failures(
    comparison: Comparison, tests: list[MetricTest], limits: PromotionConfig, rival: str
) -> Iterator[tuple[MetricTest, str]]:
    """The first failed test of each label and segment."""
    named = set()
    for test in tests:
        place = test.label, test.segment
        rows, found = comparison.paired(*place).before["rows"], test.difference(comparison)
        if not found or found.stderr is None or place in named:
            continue
        tolerance = getattr(limits, test.limit) * (found.before if test.metric == "logloss" else 1)
        if test.metric == "calibration":
            # The rows' own noise moves both calibrations, so the candidate's must be clearly off.
            # The standard error is of both models together, and so twice that of either.
            is_worse = test.loss(found) > tolerance
            is_worse &= abs(found.after - 1) > tolerance + _CALIBRATION_SIGMAS * found.stderr / 2
        else:
            sigmas = NormalDist().inv_cdf(1 - _FALSE_ALARMS / len(tests))
            is_worse = test.loss(found) > tolerance + sigmas * found.stderr
        if is_worse:
            named.add(place)
            where = f" for {comparison.spec.schema.labels[test.label]}" if test.label else ""
            where += " in the segment {} = {}".format(*test.segment) if test.segment else ""
            values = f"{found.after:.4f} against {rival}'s {found.before:.4f}{where}"
            limit = f"promotion.{test.limit}"
            title = comparison.name_of(test.metric)
            yield test, f"{title} {values}, on {rows:,} rows, is past {limit}"


def _listed(losses: list[str]) -> str:
    named, more = "; ".join(losses[:_MOST_NAMED]), len(losses) - _MOST_NAMED
    return f"{named}; and {more} more" if more > 0 else named


def _is_conclusive(paired: Paired, limits: PromotionConfig) -> bool:
    new, old = paired.after, paired.before
    if new["auc"] is None or old["auc"] is None:
        return False
    new_miss, old_miss = (abs((each["calibration"] or 0) - 1) for each in (new, old))
    return paired.decides(
        (0.5 - new["auc"], new["auc_stderr"] or 0),
        (old["auc"] - new["auc"] - limits.max_auc_loss, paired.auc_stderr),
        (new_miss - old_miss - limits.max_calibration_loss, paired.calibration_stderr),
    )


@dataclass(frozen=True)
class Exported:
    """What a version says of itself."""

    manifest: ExportManifest
    #: As ``data.positive``.
    positive: str | list[str] | None
    #: When its newest file was changed, in Unix seconds.
    data_time: float

    @property
    def label(self) -> str:
        """The label's column, and the values that count as 1."""
        name = self.manifest.schema.label
        if isinstance(self.positive, list):
            return f"{name} in {', '.join(self.positive)}"
        return f"{name} {self.positive}" if self.positive else name


def incomparable(candidate: Exported, champion: Exported) -> Finding | None:
    """The hold for a candidate that should not even be compared with the champion."""
    same_column = candidate.manifest.schema.label == champion.manifest.schema.label
    if not same_column or label_meaning(candidate.positive) != label_meaning(champion.positive):
        return Finding(
            "label",
            "hold",
            f"Its label is {candidate.label}, and the champion's is {champion.label}, so their "
            "scores mean different things.",
            "Change that back, or run `clickmill promote` once the model's callers expect it.",
        )
    if _is_older(candidate, champion):
        return Finding("older data", "hold", "Its data is older than the champion's.")
    return None


def interface_changes(
    candidate: Schema, champion: Schema, limits: PromotionConfig
) -> list[Finding]:
    """A hold if the champion's callers could not call the candidate, unless they are ready."""
    changes = [*_changes(candidate, champion)]
    if not changes:
        return []
    evidence = f"It {', and '.join(changes)}."
    if limits.allow_new_columns:
        remedy = "promotion.allow_new_columns is set."
        return [Finding("inputs and outputs", "note", evidence, remedy)]
    remedy = "Once its callers have changed too, set promotion.allow_new_columns."
    return [Finding("inputs and outputs", "hold", evidence, remedy)]


def _changes(ours: Schema, theirs: Schema) -> Iterator[str]:
    """What callers would notice. Those of model.pt give columns by their places, and hash ids."""
    shared = shared_features(ours, theirs)
    added = [name for name in ours.inputs if name not in theirs.inputs]
    if ours.clock and ours.clock.column not in added:
        added += [name for name in ours.calendar if name not in theirs.features]
    # The export gives joined and derived features by their keys, which callers must send.
    added += sorted(_to_send(ours) - _to_send(theirs) - {*added})
    reformed = {*ours.features} - shared
    lists = ours.layout.lists
    slots = {name: (lists[name], theirs.layout.lists[name]) for name in lists if name in shared}
    changes = {
        "needs new inputs": added,
        "takes inputs in another form": [n for n in theirs.features if n in reformed],
        "derives inputs in another way": redefined(ours, theirs),
        "drops inputs": [name for name in theirs.features if name not in ours.features],
        "takes more ids of lists": [name for name, (new, old) in slots.items() if new > old],
        "takes fewer ids of lists": [name for name, (new, old) in slots.items() if new < old],
        "takes the other end of lists": sorted(shared & ({*ours.keep_last} ^ {*theirs.keep_last})),
    }
    yield from (f"{what} ({', '.join(names)})" for what, names in changes.items() if names)
    if [n for n in ours.features if n in shared] != [n for n in theirs.features if n in shared]:
        yield "takes its columns in another order"
    if has_other_calendar(ours, theirs):
        yield "takes the hour and weekday of another time zone"
    if ours.slots and theirs.slots and ours.id_rule != theirs.id_rule:
        yield f"takes ids by the rule {ours.id_rule}, not {theirs.id_rule}"
    # Callers read the outputs by their places, so a model with several may add more at the end.
    kept = ours.labels[1 : len(theirs.labels)] == theirs.labels[1:]
    if not kept or (len(theirs.labels) == 1 and len(ours.labels) > 1):
        yield f"has other outputs ({', '.join(ours.labels)} in place of {', '.join(theirs.labels)})"


def _to_send(schema: Schema) -> set[str]:
    """The features and keys that a model's export cannot look up."""
    past = schema.past or Past()
    keys = {*past.keys, *(key for join in schema.joined for key in join.on)}
    stored = {*past.features} - {*past.fresh}
    return ({*schema.inputs} | keys) - stored - joined_columns(schema)


def _is_older(candidate: Exported, champion: Exported) -> bool:
    new, old = candidate.manifest, champion.manifest
    if new.newest_time is not None and old.newest_time is not None:
        # A stored champion may have ended its data at a stray time, which no night would reach.
        never = max(new.newest_time / 1e6 + YEAR_AHEAD * _DAY_SECONDS, time.time())
        return new.newest_time < old.newest_time < never * 1e6
    # Fixed validation and test files come last, and say nothing about the age of the rest.
    fixed = {file.digest for file in new.data if file.role != "data"}
    our_files = [file for file in new.data if file.role == "data"]
    their_files = [f for f in old.data if f.role == "data" and f.digest not in fixed]
    if not their_files:
        return False
    our_day, their_day = our_files[-1].date, their_files[-1].date
    if our_day and their_day and our_day != their_day:
        return our_day < their_day
    ours, theirs = ([file.digest for file in files] for files in (our_files, their_files))
    # Where one side's files include the other's newest, content decides; copies get new dates.
    written_earlier = candidate.data_time < champion.data_time
    return theirs[-1] not in ours and (ours[-1] in theirs or written_earlier)
