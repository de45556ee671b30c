"""A version in the registry without a run, for what needs a registry and not a training."""

import secrets
from pathlib import Path

from mlflow import MlflowClient

from clickmill.config.recipe import Recipe
from clickmill.operations.registry import artifacts, runs, versions
from clickmill.storage.workspace import Workspace


def register_export(client: MlflowClient, workspace: Workspace, name: str, folder: Path) -> None:
    export_id = secrets.token_hex(8)
    tags = {runs.FLOW_RUN: export_id}
    run_id = runs.open_run(client, workspace, Recipe(name=name), export_id, tags).info.run_id

    def send() -> None:
        client.log_artifacts(run_id, str(folder), "export/artifacts")

    held_by = artifacts.publish(client, name, run_id, "export", export_id, send)
    versions.register(client, name, export_id, held_by, 0.0, run_id)
    client.set_terminated(run_id)
