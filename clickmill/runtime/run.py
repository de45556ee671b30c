"""One flow run: the record that every task is given, and measuring a version on its rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from mlflow import MlflowClient

from clickmill import storage
from clickmill.config.recipe import Recipe
from clickmill.core.manifests import Source
from clickmill.registry import references, versions
from clickmill.registry.client import connect
from clickmill.storage.store import Output, read_manifest
from clickmill.storage.workspace import Journal, Workspace

Trigger = Literal["command", "deployment", "schedule"]


@dataclass(frozen=True)
class Run:
    journal: Journal
    recipe: Recipe
    sources: tuple[Source, ...]
    mlflow_run_id: str
    trigger: Trigger
    #: The champion when the run began, which the report compares with.
    champion: int | None
    #: Folders, or None, in place of the recipe's checkpoint URIs, by setting.
    checkpoints: dict[str, str | None] = field(default_factory=dict)

    @property
    def resolved(self) -> Recipe:
        """The recipe as the stages take it."""
        train = self.recipe.train.model_copy(update=self.checkpoints)
        return self.recipe.model_copy(update={"train": train})

    @property
    def workspace(self) -> Workspace:
        return self.journal.workspace

    @property
    def client(self) -> MlflowClient:
        return connect(self.workspace)

    def link(self, page: str = "") -> str:
        experiment = self.journal.read()["experiment_id"]
        return self.workspace.mlflow_link(
            f"experiments/{experiment}/runs/{self.mlflow_run_id}{page}"
        )


def export_folder(run: Run, number: int) -> str:
    """A version's export: in the stage store, or else fetched from MLflow."""
    target = references.of_version(run.client, run.recipe.name, number)
    assert target.version is not None
    for output in run.workspace.store.outputs("export"):
        if output.id == target.version.tags[versions.EXPORT]:
            return output.path
    folder = run.journal.folder / "downloads" / f"version-{number}"
    if not folder.exists():
        references.download_export(run.client, target, folder)
    return str(folder)


def measure_unseen(
    run: Run, folder: str, outputs: Mapping[str, Output], split: str, unseen_by: str
) -> dict[str, Any]:
    """One export's metrics on the rows of a split that another export was not trained on."""
    from clickmill.core.manifests import RowRule
    from clickmill.dataset.splits import RowSet
    from clickmill.evaluation.scoring import measure
    from clickmill.export.scoring import Scorer

    rows = RowSet.open(outputs["preprocess"].path, outputs["features"].path, split)
    seen = RowRule.from_json(read_manifest(unseen_by)["trained_on"])
    with storage.local_copy(folder) as path:
        scorer = Scorer(path)
    weight = 1 / run.recipe.data.logged_negatives
    return measure(scorer.score, rows.batches(8192, exclude=seen), weight).metrics()
