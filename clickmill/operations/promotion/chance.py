"""The check that a run's model is better than chance, which needs no champion."""

import math
from collections.abc import Iterator

from clickmill.core.findings import Finding
from clickmill.metrics.counts import Metrics
from clickmill.metrics.evidence import FEWEST, shortage
from clickmill.operations.promotion.judging import MORE_CLICKS

#: On many rows, an AUC below this can be far from chance and still be of no use.
_LEAST_AUC = 0.51
_SIGMAS = 2.5


def check_chance(val: Metrics, test: Metrics) -> Iterator[Finding]:
    """A hold unless the held-out rows tell the model from chance.

    A split that is too small for an interval gets a note, and counts neither for nor against.
    """
    named = {"validation": val, "test": test}
    splits = [
        (auc, stderr, metrics["rows"])
        for metrics in named.values()
        if (auc := metrics["auc"]) is not None and (stderr := metrics["auc_stderr"]) is not None
    ]
    if not splits:
        evidence = (
            f"The held-out rows cannot tell the model from chance (validation: {shortage(val)}; "
            f"test: {shortage(test)}). That takes {FEWEST} clicks and {FEWEST} non-clicks in one "
            "split."
        )
        yield Finding("too few rows", "hold", evidence, MORE_CLICKS)
        return
    for name, metrics in named.items():
        if metrics["auc"] is not None and (why := shortage(metrics)):
            evidence = (
                f"The metrics of the {metrics['rows']:,} {name} rows say little ({why}), so they "
                "have no interval and decide nothing."
            )
            yield Finding("metrics", "note", evidence, MORE_CLICKS)
    rows = sum(count for _, _, count in splits)
    auc = sum(each * count for each, _, count in splits) / rows
    error = math.hypot(*(each * count for _, each, count in splits)) / rows
    if auc <= max(_LEAST_AUC, 0.5 + _SIGMAS * error):
        yield Finding(
            "chance",
            "hold",
            f"The model is no better than chance: its AUC on {rows:,} held-out rows is {auc:.3f} ± "
            f"{error:.3f}.",
            "Check that the labels belong to their rows and that the features are the right "
            "columns, or give more rows.",
        )
