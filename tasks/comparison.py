"""Measuring a registered version on this run's rows."""

from collections.abc import Mapping
from typing import Any

from clickmill import storage
from clickmill.store import Output, read_manifest
from clickmill.tracking import references, registry
from tasks.context import Run


def export_folder(run: Run, number: int) -> str:
    """A version's export: in the stage store, or else fetched from MLflow."""
    target = references.of_version(run.client, run.recipe.name, number)
    assert target.version is not None
    for output in run.workspace.store.outputs("export"):
        if output.id == target.version.tags[registry.EXPORT]:
            return output.path
    folder = run.journal.folder / "downloads" / f"version-{number}"
    if not folder.exists():
        references.download_export(run.client, target, folder)
    return str(folder)


def measure_unseen(
    run: Run, folder: str, outputs: Mapping[str, Output], split: str, unseen_by: str
) -> dict[str, Any]:
    """One export's metrics on the rows of a split that another export was not trained on."""
    from clickmill.evaluation.scoring import measure
    from clickmill.export.scoring import Scorer
    from clickmill.features.rows import RowRule, RowSet

    rows = RowSet.open(outputs["preprocess"].path, outputs["features"].path, split)
    seen = RowRule.from_json(read_manifest(unseen_by)["trained_on"])
    with storage.local_copy(folder) as path:
        scorer = Scorer(path)
    weight = 1 / run.recipe.data.logged_negatives
    return measure(scorer.score, rows.batches(8192, exclude=seen), weight).metrics()
