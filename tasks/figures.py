"""The report's figures that need no trained model. Each is worked out once, and stored."""

from collections.abc import Callable, Mapping
from typing import Any

from clickmill.store import Output, fingerprint
from tasks.context import Run

#: Raise this when the same rows would now give other figures.
_VERSION = 1


def baseline(run: Run, outputs: Mapping[str, Output]) -> dict[str, Any]:
    def fit() -> dict[str, Any]:
        from clickmill.report.baseline import measure_baseline

        weight = 1 / run.recipe.data.logged_negatives
        return measure_baseline(outputs["preprocess"].path, outputs["features"].path, weight)

    return once(run, "baseline", [outputs["features"].id], fit)


def unseen(run: Run, outputs: Mapping[str, Output]) -> dict[str, Any]:
    """Each day's share of ids that the vocabulary lacks, by the day's digest."""

    def count() -> dict[str, Any]:
        from clickmill.checks.unseen import unseen_shares

        return {"shares": unseen_shares(outputs["preprocess"].path, outputs["features"].path)}

    if run.recipe.features.ids != "vocabulary":
        return {}
    return once(run, "unseen", [outputs["features"].id], count)["shares"]


def once(run: Run, kind: str, inputs: list[Any], work: Callable[[], dict]) -> dict[str, Any]:
    key = fingerprint([kind, _VERSION, inputs])
    run.journal.claim(kind, key)
    return run.workspace.store.produce(kind, key, lambda folder: work()).manifest
