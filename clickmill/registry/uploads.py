"""Sending metrics, checkpoints and exports to MLflow, without ever holding training up."""

import contextvars
import logging
import posixpath
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Metric

from clickmill import storage
from clickmill.checkpoints.index import INDEX_FILE
from clickmill.core.events import Event
from clickmill.core.manifests import ExportManifest
from clickmill.registry import artifacts
from clickmill.storage.store import MANIFEST, Output, load_manifest

RESUME = "resume"
_BATCH = 1000
_REQUIREMENTS = ("mlflow", "numpy", "pandas", "pyarrow", "torch")
_logger = logging.getLogger(__name__)


class Pump:
    """Calls ``work`` in the background once a second, through any failure, and once at the end."""

    def __init__(self, work: Callable[[bool], None]) -> None:
        self._work = work
        self._closing = threading.Event()
        context = contextvars.copy_context()
        self._thread = threading.Thread(target=context.run, args=[self._loop], daemon=True)
        self._thread.start()

    @staticmethod
    def close_all(pumps: Sequence["Pump"], wait_seconds: float | None) -> None:
        started = time.monotonic()
        for pump in pumps:
            pump._closing.set()
        for pump in pumps:
            waited = time.monotonic() - started
            pump._thread.join(None if wait_seconds is None else max(0, wait_seconds - waited))

    def _loop(self) -> None:
        last = False
        while not last:
            last = self._closing.wait(1)
            try:
                self._work(last)
            except Exception as error:
                _logger.warning("Could not report in the background: %s", error)


class MetricRelay:
    """Keeps training's metrics until MLflow has taken them."""

    def __init__(self, client: MlflowClient, run_id: str) -> None:
        self._client, self._run_id = client, run_id
        self._waiting: deque[Metric] = deque()

    def add(self, event: Event) -> None:
        """The event's own time goes with each value, so MLflow drops one that is sent twice."""
        for key, value in event["values"].items() if event["kind"] == "metrics" else ():
            self._waiting.append(Metric(key, value, int(event["time"] * 1000), event["step"]))

    def send(self, last: bool = True) -> None:
        while count := min(len(self._waiting), _BATCH):
            self._client.log_batch(self._run_id, metrics=[self._waiting[i] for i in range(count)])
            for _ in range(count):
                self._waiting.popleft()


class CheckpointRelay:
    """Keeps the newest mid-training checkpoint in the run, for resuming on another machine."""

    def __init__(self, client: MlflowClient, run_id: str, every_seconds: float) -> None:
        self._client, self._run_id, self._every = client, run_id, every_seconds
        self._newest: tuple[int, str] | None = None
        self._sent: tuple[int, str] | None = None
        self._due = 0.0

    def add(self, step: int, folder: str) -> None:
        self._newest = (step, folder)

    def discard(self) -> None:
        """Training is done, and its result makes these checkpoints useless."""
        self._newest = None

    def send(self, last: bool) -> None:
        newest = self._newest
        if newest is None or newest == self._sent or (not last and time.monotonic() < self._due):
            return
        step, folder = newest
        target = f"{RESUME}/step-{step}"
        # Training deletes older checkpoints; a newer one is then on its way here.
        with suppress(FileNotFoundError):
            upload_checkpoint(self._client, self._run_id, folder, target)
            self._sent, self._due = newest, time.monotonic() + self._every
            for entry in artifacts.listing(self._client, self._run_id, RESUME):
                if entry.path != target:
                    artifacts.delete(self._client, self._run_id, entry.path)


def upload_checkpoint(client: MlflowClient, run_id: str, folder: str, target: str) -> None:
    """File by file, so that a checkpoint in S3 needs little disk here."""
    for name in index_last(folder):
        with storage.local_copy(storage.join(folder, name)) as path:
            client.log_artifact(run_id, path, posixpath.dirname(f"{target}/{name}"))


def index_last(checkpoint: str) -> list[str]:
    """A checkpoint's files in the order of copying, so that a copy with an index is whole."""
    return [*sorted(set(storage.files(checkpoint)) - {INDEX_FILE}), INDEX_FILE]


def upload_model(client: MlflowClient, run_id: str, export: Output, scratch: Path) -> None:
    """Upload an export as an MLflow model that takes raw columns."""
    # Slow to import, and a run that reuses its export uploads none.
    from mlflow import models, pyfunc
    from mlflow.types.schema import AnyType, ColSpec, Schema

    manifest = load_manifest(export.path, ExportManifest)
    signature = models.ModelSignature(
        # MLflow refuses int64 for a double and an all-null column for a string, and pandas reads
        # click logs as both. The scorer checks the values itself.
        inputs=Schema([ColSpec(AnyType(), name) for name in manifest.schema.features]),
        outputs=Schema([ColSpec("float", "probability")]),
    )
    with (
        storage.local_copy(export.path) as source,
        tempfile.TemporaryDirectory(dir=scratch) as folder,
    ):
        pyfunc.save_model(
            f"{folder}/model",
            python_model=str(Path(__file__).with_name("served_model.py")),
            artifacts={name: storage.join(source, name) for name in (*manifest.files, MANIFEST)},
            signature=signature,
            mlflow_model=models.Model(artifact_path="export", run_id=run_id),
            pip_requirements=[f"{name}=={version(name).split('+')[0]}" for name in _REQUIREMENTS],
        )
        client.log_artifacts(run_id, f"{folder}/model", "export")
