"""The rule for when rows are enough for a confidence interval, and so for a verdict.

A standard error is estimated from the rows, so with a handful of clicks it is far too small: with
one click, a 95% interval for the AUC holds the truth one time in ten. Such a standard error is
None, and whatever reads it shows no interval and gives no verdict.
"""

from collections.abc import Mapping
from typing import Any

#: Standard errors on each side of a 95% interval.
Z95 = 1.959964
#: The fewest clicks, non-clicks or groups for an interval. In simulation, a 95% interval then
#: holds the truth about 93 times in 100, and at any AUC at least 90. With half as many it does not.
FEWEST = 20


def effective_count(weight: float, squared_weight: float) -> float:
    """Kish's effective sample size, from the sums of the rows' weights and of their squares."""
    return float(weight**2 / squared_weight) if squared_weight else 0.0


def is_enough(count: float) -> bool:
    """Whether an effective number of groups, or of rows of the rarer class, gives an interval."""
    return round(count) >= FEWEST


def least_stderr(auc: float, count: float) -> float:
    """The floor under the standard error of an AUC near 0 or 1. For others it is 0.

    If ``count`` rows are all ranked right, their spread is 0, yet 3 in ``count`` of the rows to
    come may be ranked wrong (the rule of three). The interval must reach that far.
    """
    return max(3 / count - min(auc, 1 - auc), 0.0) / Z95


def shortage(metrics: Mapping[str, Any]) -> str | None:
    """Why a label's metrics have no interval, as in "only 1 click". None if they have one."""
    if metrics["auc_stderr"] is not None:
        return None
    clicks = metrics["clicks"]
    count, kind = min((clicks, "click"), (metrics["rows"] - clicks, "non-click"))
    if is_enough(count):
        return "too few rows carry nearly all the weight"
    return f"only {count} {kind}{'' if count == 1 else 's'}" if count else f"no {kind}s"
