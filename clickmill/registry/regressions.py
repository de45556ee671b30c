"""Where a candidate that passes overall is worse than the champion: a label, groups, a segment.

A part of the rows is noisier than the whole, and there are many parts. So a loss counts only if
it is beyond both its tolerance and chance, with the chance divided among the tests of its kind.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import NormalDist

from clickmill.config.operations import PromotionConfig
from clickmill.core.differences import TITLES, Comparison
from clickmill.core.meter import Segment

#: The most that an equally good candidate is stopped by each kind of test.
_FALSE_ALARMS = 0.025
#: With fewer of either class, the standard errors are themselves too uncertain.
_FEWEST_OF_A_CLASS = 10
#: Log loss needs no clicks to show that a segment's scores are far too high.
_FEWEST_ROWS = 100


@dataclass(frozen=True)
class _Test:
    metric: str
    #: The key of ``[promotion]`` with the tolerance.
    limit: str
    label: int = 0
    segment: Segment = None


def regressions(comparison: Comparison, limits: PromotionConfig) -> list[str]:
    """In words, each with the champion's figure and the limit that is passed."""
    others = range(1, len(comparison.spec.schema.labels))
    of_a_label = ("auc", "max_auc_loss"), ("calibration", "max_calibration_loss")
    kinds = [
        [_Test(*each, label) for label in others for each in of_a_label],
        [_Test("group_auc", "max_group_auc_loss")],
        [
            _Test(metric, "max_segment_loss", segment=segment)
            for segment in comparison.spec.segments
            for metric in ("auc", "logloss")
        ],
    ]
    return [finding for tests in kinds for finding in _failures(comparison, tests, limits)]


def _failures(comparison: Comparison, tests: list[_Test], limits: PromotionConfig) -> Iterator[str]:
    named = set()
    for test in tests:
        place = test.label, test.segment
        counts, found = comparison.paired(*place).before, comparison.difference(test.metric, *place)
        clicks, rows = counts["clicks"], counts["rows"]
        rare = min(clicks, rows - clicks) < _FEWEST_OF_A_CLASS
        too_few = rows < _FEWEST_ROWS if test.metric == "logloss" else rare
        if not found or too_few or place in named:
            continue
        loss, tolerance = -found.change, getattr(limits, test.limit)
        if test.metric == "logloss":
            loss, tolerance = found.change, tolerance * found.before
        elif test.metric == "calibration":
            loss = abs(found.after - 1) - abs(found.before - 1)
        by_chance = NormalDist().inv_cdf(1 - _FALSE_ALARMS / len(tests)) * found.stderr
        if loss > max(tolerance, by_chance):
            named.add(place)
            where = f" for {comparison.spec.schema.labels[test.label]}" if test.label else ""
            where += " in the segment {} = {}".format(*test.segment) if test.segment else ""
            yield (
                f"{TITLES[test.metric]} {found.after:.4f} against the champion's "
                f"{found.before:.4f}{where}, on {rows:,} rows, is past promotion.{test.limit}"
            )
