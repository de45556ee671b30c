"""The sanity check of a model that has learnt its held-out rows, and so cannot be measured.

On rows that it has learnt, it should do better than it did before. This is a check, not a
measurement, and its figures are reported only when it fails.
"""

from clickmill.core.errors import GateError
from clickmill.core.events import Events
from clickmill.evaluation.scoring import LabelledRows, Score

_CHECKED_ROWS = 2**16
#: A share of the log loss. At a click rate of 3%, halving every score adds 4%.
_MOST_ADDED_LOSS = 0.01
#: Beyond one standard error.
_MOST_LOST_AUC = 0.002


def check_caught_up(
    before: Score, after: Score, splits: dict[str, LabelledRows], events: Events
) -> None:
    """One split at a time, because broken labels in one harm the scores of the other."""
    for name, whole in splits.items():
        rows = whole.sample(_CHECKED_ROWS)
        old, new = (
            rows.measure(score, events, f"check ({name})").metrics() for score in (before, after)
        )
        problem = None
        if old["logloss"] is None or new["logloss"] is None:
            continue
        if not new["logloss"] <= old["logloss"] * (1 + _MOST_ADDED_LOSS):
            problem = f"log loss rose from {old['logloss']:.4f} to {new['logloss']:.4f}"
        elif (old["auc"] or 0) - (new["auc"] or 0) > _MOST_LOST_AUC + (old["auc_stderr"] or 0):
            problem = f"AUC fell from {old['auc']:.4f} to {new['auc']:.4f}"
        if problem:
            raise GateError(
                f"Catching up made the model worse: on {rows.rows:,} {name} rows its {problem}. "
                "Nothing was published. Check the labels of the newest rows. If they come late, "
                "set data.label_delay_hours; train.catch_up = false ships the model as measured."
            )
