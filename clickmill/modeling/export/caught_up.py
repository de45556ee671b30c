"""The sanity check of a model that has learnt its held-out rows, and so cannot be measured.

On rows that it has learnt, it should do better than it did before. This is a check, not a
measurement, and its figures are reported only in a finding.
"""

from clickmill.core.errors import GateError
from clickmill.core.events import Events
from clickmill.formats.manifests import CalibrationShift
from clickmill.metrics.counts import Metrics
from clickmill.modeling.evaluation.measuring import LabelledRows, Score
from clickmill.modeling.evaluation.meter import by_label

_CHECKED_ROWS = 2**16
#: A share of the log loss. At a click rate of 3%, halving every score adds 4%.
_MOST_ADDED_LOSS = 0.01
#: Beyond one standard error.
_MOST_LOST_AUC = 0.002
#: With fewer, another label's log loss moves by more than that share by chance.
_FEWEST_OF_A_CLASS = 200


def check_caught_up(
    before: Score, after: Score, splits: dict[str, LabelledRows], events: Events
) -> list[CalibrationShift]:
    """Raise if the model got worse, and return how its calibration moved on the validation rows.

    It goes one split at a time, because broken labels in one harm the scores of the other.
    """
    shifts = []
    for name, whole in splits.items():
        rows, task = whole.sample(_CHECKED_ROWS), f"check ({name})"
        old, new = (rows.measure(score, events, task).metrics() for score in (before, after))
        for (label, then), (_, now) in zip(by_label(old), by_label(new), strict=True):
            if name == "validation" and then["calibration"] and now["calibration"]:
                figures = then["calibration"], now["calibration"], now["rows"], now["clicks"]
                shifts.append(CalibrationShift(label or whole.spec.schema.label, *figures))
            rare = label and min(then["clicks"], then["rows"] - then["clicks"]) < _FEWEST_OF_A_CLASS
            if not rare and (problem := _problem(then, now)):
                raise GateError(
                    f"Catching up made the model worse: on {rows.rows:,} {name} rows its "
                    f"{problem}{f' for {label}' if label else ''}. Nothing was published. Check "
                    "the labels of the newest rows. If they come late, set "
                    "data.label_delay_hours; train.catch_up = false ships the model as measured."
                )
    return shifts


def _problem(old: Metrics, new: Metrics) -> str | None:
    if old["logloss"] is None or new["logloss"] is None:
        return None
    if not new["logloss"] <= old["logloss"] * (1 + _MOST_ADDED_LOSS):
        return f"log loss rose from {old['logloss']:.4f} to {new['logloss']:.4f}"
    if (old["auc"] or 0) - (new["auc"] or 0) > _MOST_LOST_AUC + (old["auc_stderr"] or 0):
        return f"AUC fell from {old['auc']:.4f} to {new['auc']:.4f}"
    return None
