"""Whether a candidate should replace the champion."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from clickmill.operations.config import PromotionConfig

Record = Mapping[str, Any]
#: Standard errors by which a candidate's AUC must be above 0.5.
_ABOVE_CHANCE = 3


@dataclass(frozen=True)
class Verdict:
    promote: bool
    reason: str


def changed_inputs(ours: Record, theirs: Record) -> str | None:
    """How two schemas differ for those who call the model, who never pass the label."""
    for kind in sorted({*ours, *theirs} - {"label"}):
        new, old = ours.get(kind), theirs.get(kind)
        if json.dumps(new) == json.dumps(old):
            continue
        if isinstance(new, list | dict) and isinstance(old, list | dict):
            same_names = "their order" if isinstance(new, list) else "the order or length of lists"
            return ", ".join(sorted(set(new) ^ set(old))) or same_names
        return f"{kind} is {new}, not {old}"
    return None


def incomparable(
    candidate: Record, champion: Record, data_times: tuple[float, float]
) -> str | None:
    """Why two exports, given by their manifests, should not even be compared."""
    if changed := changed_inputs(candidate["schema"], champion["schema"]):
        return f"its input columns differ from the champion's ({changed})"
    ours, theirs = ([file["digest"] for file in side["data"]] for side in (candidate, champion))
    # Where one side's files include the other's newest, content decides; copies get new dates.
    if theirs[-1] not in ours and (ours[-1] in theirs or data_times[0] < data_times[1]):
        return "its data is older than the champion's"
    return None


def judge(candidate: Record, champion: Record, limits: PromotionConfig) -> Verdict:
    """Decide from both models' metrics on the same rows."""
    rows = candidate["rows"]
    if rows < limits.min_rows:
        return Verdict(
            False,
            f"only {rows:,} validation rows are new to both models, and promotion.min_rows "
            f"is {limits.min_rows:,}",
        )
    if candidate["auc"] is None:
        return Verdict(False, f"the {rows:,} validation rows are all clicks or all non-clicks")
    # On rows with broken labels the champion is at chance too, and "no worse" would pass.
    if candidate["auc"] - _ABOVE_CHANCE * candidate["auc_stderr"] <= 0.5:
        return Verdict(
            False,
            f"its AUC of {candidate['auc']:.4f} on {rows:,} rows is no better than chance; "
            "check the labels",
        )
    auc = f"AUC {candidate['auc']:.4f} against the champion's {champion['auc']:.4f}"
    calibration = (
        f"calibration {candidate['calibration']:.3f} against the champion's "
        f"{champion['calibration']:.3f}"
    )
    if champion["auc"] - candidate["auc"] > limits.max_auc_loss:
        return Verdict(False, f"{auc} on {rows:,} rows is past promotion.max_auc_loss")
    drift = abs(candidate["calibration"] - 1) - abs(champion["calibration"] - 1)
    if drift > limits.max_calibration_loss:
        return Verdict(
            False, f"{calibration} on {rows:,} rows is past promotion.max_calibration_loss"
        )
    return Verdict(True, f"{auc} and {calibration} on {rows:,} rows")
