"""The checks of a run's own model that need no champion: leaks, and its catch-up."""

import math
from collections.abc import Container, Iterator
from typing import Any

from clickmill.core.findings import Finding
from clickmill.core.hashing import fingerprint
from clickmill.data.quality.anomalies import feature_for
from clickmill.data.quality.data_checks import enforced
from clickmill.data.quality.repeats import repeated_share
from clickmill.data.quality.strength import leaking_features
from clickmill.operations.promotion.judging import is_calibrated
from clickmill.operations.run import Outputs, Run
from clickmill.storage.store import Manifests

#: Part of the cache key. Raise it when the same rows would give other findings.
_VERSION = 3
_MOST_NAMED = 5


def find_leaks(run: Run, outputs: Outputs, judged: Container[str]) -> Iterator[Finding]:
    """Findings on leaking features and repeated rows. It skips the features in ``judged``."""

    def search(folder: str) -> dict[str, Any]:
        manifests = Manifests.of(outputs)
        # A leak may have begun in the newest rows, which the next night or a catch-up learns.
        leaks = [leak for split in ("train", "test") for leak in leaking_features(manifests, split)]
        return {"features": leaks, "repeated": repeated_share(manifests)}

    key = fingerprint([_VERSION, outputs["features"].id])
    found, limits = run.journal.store.produce("leaks", key, search).manifest, run.recipe.checks
    leaks: dict[str, str] = {}
    for name, label, evidence in found["features"]:
        if name not in limits.trusted_columns and feature_for(name, label) not in judged:
            sentence = f"The feature {name} alone nearly gives {label} away ({evidence})."
            leaks.setdefault(name, sentence)
    if leaks:
        evidence = " ".join([*leaks.values()][:_MOST_NAMED])
        if len(leaks) > _MOST_NAMED:
            evidence += f" So do {len(leaks) - _MOST_NAMED:,} more."
        remedy = (
            "If it is known only after the impression, take it out of the recipe. If it is known "
            "before, add it to checks.trusted_columns."
        )
        yield Finding("leak", "hold", evidence, remedy)
    if share := found["repeated"]:
        evidence = (
            f"About {share:.0%} of the held-out rows repeat training rows, so the metrics are too "
            "good."
        )
        finding = Finding("repeated held-out rows", "hold", evidence, "Give each row once.")
        yield enforced(finding, limits)


def find_catch_up_shifts(run: Run, outputs: Outputs) -> Iterator[Finding]:
    """A hold if the catch-up has left a label miscalibrated, as it does when labels are late."""
    limits = run.recipe.promotion
    for each in Manifests.of(outputs).export.catch_up_shifts:
        # Late labels may reach into the validation rows, so that both calibrations are off.
        moved = math.copysign(1, each.after - 1) * (each.after - each.before)
        if moved > limits.max_calibration_loss and not is_calibrated(each, limits):
            yield Finding(
                "catch-up",
                "hold",
                f"Catching up on the newest rows moved the calibration of {each.label} from "
                f"{each.before:.3f} to {each.after:.3f} on {each.rows:,} validation rows, which is "
                "past promotion.max_calibration_loss.",
                "If labels arrive late, set data.label_delay_hours to the time that they take. "
                "With train.catch_up = false, the model ships as it was measured.",
            )
            return
