"""Resolves a path or an MLflow URI to a folder that holds an export or a checkpoint."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from clickmill import storage
from clickmill.core.errors import UserError
from clickmill.formats.manifests import Header, TrainManifest
from clickmill.modeling.checkpoints.index import INDEX_FILE, is_checkpoint
from clickmill.scorer.runtimes import MODEL_FILE
from clickmill.storage.store import MANIFEST, load_manifest
from clickmill.storage.workspace import Workspace


def is_in_mlflow(location: str) -> bool:
    """Whether a location is an MLflow URI, and not a path."""
    return location.startswith(("models:/", "runs:/"))


def export_at(location: str, workspace: Workspace) -> AbstractContextManager[str]:
    """A local folder with the export, for the length of the block."""
    if is_in_mlflow(location):
        return _from_mlflow(location, workspace, "export")
    folder = _folder_of(location, MODEL_FILE)
    # The second is where an MLflow model's own folder keeps it.
    for place in (folder, storage.join(folder, "artifacts")):
        if storage.exists(storage.join(place, MODEL_FILE)):
            return storage.local_copy(place)
    hint = "It is a checkpoint: `clickmill export` makes a model of it."
    if not _checkpoint_in(folder):
        hint = "Give an export's folder, or an MLflow URI such as models:/criteo@champion."
    raise UserError(f"{location} is not a folder with a {MODEL_FILE} in it. {hint}")


def checkpoint_at(location: str, workspace: Workspace) -> AbstractContextManager[str]:
    """A folder with the checkpoint, here or in S3, for the length of the block."""
    if is_in_mlflow(location):
        return _from_mlflow(location, workspace, "checkpoint")
    if found := _checkpoint_in(_folder_of(location, INDEX_FILE)):
        return nullcontext(found)
    raise UserError(
        f"{location} is not a folder with a {INDEX_FILE} in it. Give a checkpoint's folder, "
        "the train stage's, or an MLflow URI such as models:/criteo@champion."
    )


def _folder_of(location: str, main_file: str) -> str:
    if storage.is_local(location):
        location = os.path.abspath(os.path.expanduser(location))
    folder, name = os.path.split(location)
    return folder if name in (main_file, "") else location


def _checkpoint_in(folder: str) -> str | None:
    """The folder itself, or the result of the train stage whose output it is."""
    if is_checkpoint(folder):
        return folder
    is_output = storage.exists(storage.join(folder, MANIFEST))
    if is_output and load_manifest(folder, Header).stage in ("train", "catch_up"):
        return storage.join(folder, load_manifest(folder, TrainManifest).checkpoint)
    return None


@contextmanager
def _from_mlflow(uri: str, workspace: Workspace, kind: str) -> Iterator[str]:
    # A caller from Python has not been through the command line's set-up.
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    from clickmill.operations.registry import artifacts, references
    from clickmill.operations.registry.client import connect_existing

    client = connect_existing(workspace)
    place = references.export_place if kind == "export" else references.checkpoint_place
    run_id, path = place(client, references.resolve(client, uri))
    with tempfile.TemporaryDirectory(prefix="clickmill-") as scratch:
        folder = artifacts.readable(client, run_id, path, Path(scratch, kind))
        with references.whole_copy(folder, path, uri):
            yield str(folder)
