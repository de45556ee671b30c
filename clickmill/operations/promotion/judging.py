"""Whether a candidate scores well enough to replace the champion."""

from collections.abc import Callable, Container
from dataclasses import dataclass

from clickmill.config.operations import PromotionConfig
from clickmill.core.findings import Finding
from clickmill.metrics.paired import Paired, sample_sizes
from clickmill.modeling.evaluation.differences import Comparison
from clickmill.modeling.evaluation.group_sample import MOST_GROUPED_ROWS
from clickmill.operations.promotion.regressions import regressions

#: Standard errors by which a candidate's AUC must be above 0.5, and above the best version's.
_ABOVE_CHANCE, _CLEARLY_BETTER = 3, 2
_FIRST_SAMPLE_ROWS = 2**19
_MOST_NAMED = 3


@dataclass(frozen=True)
class Judgement:
    """The result of judging a candidate: findings, and both models' metrics in words."""

    findings: tuple[Finding, ...] = ()
    figures: str = ""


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
        and test.loss(found) > -_CLEARLY_BETTER * found.stderr
    ]
    if not worse:
        return None
    evidence = f"Small losses have added up since version {best}: its {_listed(worse)}."
    return Finding("small losses", "hold", evidence, "If it warm-starts, run once from scratch.")


def is_clearly_better(comparison: Comparison) -> bool:
    """Whether the candidate's AUC is above the baseline's by more than chance."""
    found = comparison.difference("auc")
    return found is not None and found.change > _CLEARLY_BETTER * found.stderr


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
