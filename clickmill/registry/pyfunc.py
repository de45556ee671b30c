"""Wrapping an export as an MLflow model that takes raw columns."""

import tempfile
from importlib.metadata import version
from itertools import chain
from pathlib import Path

import mlflow.pyfunc
from mlflow import MlflowClient
from mlflow.models import Model, ModelSignature
from mlflow.types import ColSpec, Schema
from mlflow.types.schema import AnyType

from clickmill import storage
from clickmill.storage.store import MANIFEST, Output

_REQUIREMENTS = ("mlflow", "numpy", "pandas", "pyarrow", "torch")


def upload_model(client: MlflowClient, run_id: str, export: Output, scratch: Path) -> None:
    manifest = export.manifest
    files = [*manifest["files"], MANIFEST]
    columns = [*chain(*(manifest["schema"][kind] for kind in ("numbers", "categories", "lists")))]
    signature = ModelSignature(
        # MLflow refuses int64 for a double and an all-null column for a string, and pandas reads
        # click logs as both. The scorer checks the values itself.
        inputs=Schema([ColSpec(AnyType(), name) for name in columns]),
        outputs=Schema([ColSpec("float", "probability")]),
    )
    with (
        storage.local_copy(export.path) as source,
        tempfile.TemporaryDirectory(dir=scratch) as folder,
    ):
        mlflow.pyfunc.save_model(
            f"{folder}/model",
            python_model=str(Path(__file__).with_name("served_model.py")),
            artifacts={name: storage.join(source, name) for name in files},
            signature=signature,
            mlflow_model=Model(artifact_path="export", run_id=run_id),
            pip_requirements=_pinned(),
        )
        client.log_artifacts(run_id, f"{folder}/model", "export")


def _pinned() -> list[str]:
    return [f"{name}=={version(name).split('+')[0]}" for name in _REQUIREMENTS]
