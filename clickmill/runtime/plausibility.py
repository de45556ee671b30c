"""The warnings that a run's result is too good to be true, or no good."""

import math
from typing import Any

from clickmill.core.hashing import fingerprint
from clickmill.runtime.run import Outputs, Run
from clickmill.storage.store import Manifests

#: Raise this when the same rows would now give other findings.
_VERSION = 1
_MOST_NAMED = 10
#: On many rows, an AUC below this can be far from chance and still be of no use.
_LEAST_AUC = 0.51
_SIGMAS = 2.5


def too_good(run: Run, outputs: Outputs) -> list[str]:
    """Why held-out metrics will be too high. The store keeps the findings beside the features."""

    def look(folder: str) -> dict[str, Any]:
        # Imported here, because a run with nothing to do reads no rows.
        from clickmill.dataset.leaks import leaking_features, repeated_share

        manifests = Manifests.of(outputs)
        return {"features": leaking_features(manifests), "repeated": repeated_share(manifests)}

    key = fingerprint([_VERSION, outputs["features"].id])
    run.journal.claim("leaks", key)
    found = run.workspace.store.produce("leaks", key, look).manifest
    warnings = [
        f"The feature {name} alone nearly gives the label away ({evidence}). If it is known only "
        "after the impression, take it out of the recipe: the metrics will not hold in serving."
        for name, evidence in [*found["features"].items()][:_MOST_NAMED]
    ]
    if share := found["repeated"]:
        warnings.append(
            f"About {share:.0%} of the held-out rows repeat training rows, so the metrics are too "
            "good. Is a file a copy of another, or does each export hold the earlier ones too? "
            "Give each row once."
        )
    return warnings


def no_good(outputs: Outputs) -> list[str]:
    """A warning if the validation and test rows together cannot tell the model from chance."""
    measured = Manifests.of(outputs).evaluate
    splits = [
        (metrics["auc"], metrics["auc_stderr"] or 0.0, metrics["rows"])
        for metrics in (measured.val, measured.test)
        if metrics["auc"] is not None
    ]
    rows = sum(count for _, _, count in splits)
    auc = sum(each * count for each, _, count in splits) / rows
    error = math.hypot(*(each * count for _, each, count in splits)) / rows
    if auc > max(_LEAST_AUC, 0.5 + _SIGMAS * error):
        return []
    return [
        f"The model is no better than chance: its AUC on {rows:,} held-out rows is {auc:.3f} ± "
        f"{error:.3f}. Check that the labels belong to their rows and that the features are the "
        "right columns, or give more rows."
    ]
