import os
from collections.abc import Callable
from pathlib import Path

import pytest
from mlflow import MlflowClient

from clickmill.config.recipe import Recipe
from clickmill.operations.registry import artifacts, runs, versions
from clickmill.operations.registry.client import connect
from clickmill.storage.workspace import Workspace
from tests.commands import copy_empty_databases
from tests.servers import QUIET

os.environ.update(QUIET)


@pytest.fixture
def workspace(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Workspace:
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    root = tmp_path / "odd name?#%41"
    copy_empty_databases(root)
    return Workspace(root)


@pytest.fixture
def client(workspace: Workspace) -> MlflowClient:
    return connect(workspace)


@pytest.fixture
def add_version(client: MlflowClient, workspace: Workspace) -> Callable[..., str]:
    """Record a finished run whose export has this id, and return the run's id."""

    def add(export_id: str, name: str = "ctr") -> str:
        tags = {runs.FLOW_RUN: f"flow-{export_id}"}
        run_id = runs.open_run(client, workspace, Recipe(name=name), export_id, tags).info.run_id

        def send() -> None:
            client.log_text(run_id, export_id, "export/artifacts/model.pt")

        held_by = artifacts.publish(client, name, run_id, "export", export_id, send)
        versions.register(client, name, export_id, held_by, 0.0, run_id)
        client.set_terminated(run_id)
        return run_id

    return add
