"""The small record that every task of a flow run is given."""

from dataclasses import dataclass, field
from typing import Literal

from mlflow import MlflowClient

from clickmill.data.sources import Source
from clickmill.recipe import Recipe
from clickmill.tracking.client import connect
from clickmill.workspace import Workspace
from tasks.journal import Journal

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
