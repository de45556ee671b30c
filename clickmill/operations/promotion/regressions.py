"""Where a candidate is worse than another version: in a label, within groups, or in a segment.

A loss counts only if it is past its tolerance by more than chance. There may be many labels and
segments, so each family of tests gets a Bonferroni correction.
"""

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass
from statistics import NormalDist

from clickmill.config.operations import PromotionConfig
from clickmill.formats.manifests import CalibrationShift
from clickmill.modeling.evaluation.differences import TITLES, Comparison, Difference
from clickmill.modeling.evaluation.meter import Segment

#: The highest probability that one family of tests stops an equally good candidate.
_FALSE_ALARMS = 0.005
#: A calibration must be off by this many standard errors before it counts.
_CALIBRATION_SIGMAS = 3
#: With fewer of either class, the standard errors are themselves too uncertain.
_FEWEST_OF_A_CLASS = 10
#: Log loss needs no clicks to show that a segment's scores are far too high.
_FEWEST_ROWS = 100


@dataclass(frozen=True)
class MetricTest:
    """One metric of one label, on all rows or on a segment."""

    metric: str
    #: The key of ``[promotion]`` with the tolerance.
    limit: str
    label: int = 0
    segment: Segment = None

    def difference(self, comparison: Comparison) -> Difference | None:
        return comparison.difference(self.metric, self.label, self.segment)

    def loss(self, found: Difference) -> float:
        """How much worse the candidate is. Negative if it is better."""
        if self.metric == "calibration":
            return abs(found.after - 1) - abs(found.before - 1)
        return found.change if self.metric == "logloss" else -found.change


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
    error = math.sqrt(1 / shift.clicks - 1 / shift.rows)
    return abs(shift.after - 1) <= max(limits.max_calibration_loss, _CALIBRATION_SIGMAS * error)


def _failures(
    comparison: Comparison, tests: list[MetricTest], limits: PromotionConfig, rival: str
) -> Iterator[tuple[MetricTest, str]]:
    """The first failed test of each label and segment."""
    named = set()
    for test in tests:
        place = test.label, test.segment
        counts, found = comparison.paired(*place).before, test.difference(comparison)
        clicks, rows = counts["clicks"], counts["rows"]
        rare = min(clicks, rows - clicks) < _FEWEST_OF_A_CLASS
        too_few = rows < _FEWEST_ROWS if test.metric == "logloss" else rare
        if not found or too_few or place in named:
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
            yield test, f"{TITLES[test.metric]} {values}, on {rows:,} rows, is past {limit}"
