"""Sending metrics, checkpoints and exports to MLflow, without ever holding training up."""

import json
import logging
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import copy_context
from importlib.metadata import version
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Metric

from clickmill import storage
from clickmill.core.events import Event
from clickmill.formats.manifests import ExportManifest
from clickmill.modeling.checkpoints.index import INDEX_FILE
from clickmill.operations.registry import artifacts
from clickmill.operations.registry.references import EXPORT_FILES
from clickmill.scorer.integrity import EXAMPLES_FILE
from clickmill.scorer.lookups import KeyNeeds
from clickmill.scorer.scorer import score_columns
from clickmill.serving.loading import verify_stored
from clickmill.storage.store import MANIFEST, Output, load_manifest

RESUME = "resume"
_BATCH = 1000
_EXAMPLE_FILE = "input_example.json"
#: The most of training's time in which a checkpoint for resuming is on its way to MLflow.
_UPLOAD_SHARE = 0.1
#: Bytes a second, until an upload has been timed.
_FIRST_RATE = 200e6
_REQUIREMENTS = ("mlflow", "numpy", "pandas", "pyarrow", "torch")
_logger = logging.getLogger(__name__)


@contextmanager
def in_background(reporters: Sequence[Callable[[bool], None]], grace: float) -> Iterator[None]:
    """Call each reporter in its own thread once a second, through any failure, and once at the end.

    Its argument says whether the call is the last. If the block raises, the last calls are awaited
    for only ``grace`` seconds.
    """
    closing, deadline = threading.Event(), None

    def loop(report: Callable[[bool], None]) -> None:
        last = False
        while not last:
            last = closing.wait(1)
            try:
                report(last)
            except Exception as error:
                _logger.warning("Could not report in the background: %s", error)

    threads = []
    for report in reporters:
        thread = threading.Thread(target=copy_context().run, args=[loop, report], daemon=True)
        thread.start()
        threads.append(thread)
    try:
        yield
    except BaseException:
        deadline = time.monotonic() + grace
        raise
    finally:
        closing.set()
        for thread in threads:
            thread.join(None if deadline is None else max(0, deadline - time.monotonic()))


class MetricRelay:
    """Keeps training's metrics until MLflow has taken them."""

    def __init__(self, client: MlflowClient, run_id: str) -> None:
        self._client, self._run_id = client, run_id
        self._waiting: deque[Metric] = deque()

    def add(self, event: Event) -> None:
        """Queue an event's metrics. They keep its time, so MLflow drops any that is sent twice."""
        for key, value in event["values"].items() if event["kind"] == "metrics" else ():
            self._waiting.append(Metric(key, value, int(event["time"] * 1000), event["step"]))

    def send(self, last: bool = True) -> None:
        while count := min(len(self._waiting), _BATCH):
            self._client.log_batch(self._run_id, metrics=[self._waiting[i] for i in range(count)])
            for _ in range(count):
                self._waiting.popleft()


class CheckpointRelay:
    """Keeps a recent mid-training checkpoint in the run, for resuming on another machine.

    Uploads share the storage and the network with training. So one begins only if, by the rate so
    far, all of them together will have taken at most a tenth of the time.
    """

    def __init__(self, client: MlflowClient, run_id: str, every_seconds: float) -> None:
        self._client, self._run_id, self._every = client, run_id, every_seconds
        self._newest: tuple[int, str] | None = None
        self._sent: tuple[int, str] | None = None
        self._useless = threading.Event()
        self._began, self._due = time.monotonic(), 0.0
        self._spent = 0.0
        #: The seconds that the next upload is expected to take.
        self._expected = 0.0

    def add(self, step: int, folder: str) -> None:
        self._newest = (step, folder)

    def discard(self) -> None:
        """Send no more, and give up a checkpoint that is half sent."""
        self._useless.set()

    def send(self, last: bool) -> None:
        newest = self._newest
        if newest is None or newest == self._sent or self._useless.is_set():
            return
        step, folder = newest
        if last or self._is_due(folder):
            self._upload(folder, f"{RESUME}/step-{step}")
            self._sent = newest

    def _is_due(self, folder: str) -> bool:
        if not self._expected:
            self._expected = sum(storage.files(folder).values()) / _FIRST_RATE
        now = time.monotonic()
        allowed = _UPLOAD_SHARE * (now + self._expected - self._began)
        return now >= self._due and self._spent + self._expected <= allowed

    def _upload(self, folder: str, target: str) -> None:
        client, run_id, started = self._client, self._run_id, time.monotonic()
        try:
            # Training deletes older checkpoints; a newer one is then on its way here.
            with suppress(FileNotFoundError):
                upload_checkpoint(client, run_id, folder, target, self._useless)
        finally:
            took = time.monotonic() - started
            self._spent += took
        arrived = {entry.path for entry in artifacts.listing(client, run_id, target)}
        whole = f"{target}/{INDEX_FILE}" in arrived
        if whole:
            self._expected, self._due = took, time.monotonic() + self._every
        # Only one stays: this one, or else the one before it.
        for entry in artifacts.listing(client, run_id, RESUME):
            if (entry.path == target) != whole:
                artifacts.delete(client, run_id, entry.path)


def upload_checkpoint(
    client: MlflowClient, run_id: str, folder: str, target: str, stop: threading.Event | None = None
) -> None:
    """Upload a checkpoint, its index last, so that a copy with an index is whole."""
    sizes = storage.files(folder)
    with artifacts.patience_for(max(sizes.values(), default=0)):
        for names in (sorted(sizes.keys() - {INDEX_FILE}), [INDEX_FILE]):
            files = {f"{target}/{name}": storage.join(folder, name) for name in names}
            artifacts.upload(client, run_id, files, stop)


def upload_model(client: MlflowClient, run_id: str, export: Output, scratch: Path) -> None:
    """Upload an export as an MLflow model that takes raw columns."""
    # Slow to import, and a run that reuses its export uploads none.
    from mlflow import models, pyfunc
    from mlflow.types.schema import AnyType, ColSpec, Schema

    verify_stored(export.path)
    manifest = load_manifest(export.path, ExportManifest)
    inputs = storage.read_json(storage.join(export.path, "inputs.json"))
    needs = KeyNeeds(inputs, manifest.schema.layout)
    optional = {*inputs["files"].get("optional_columns", ()), *needs.stored}
    # MLflow drops every column that is not named here, so the time stands for its features.
    required = {name: name not in optional for name in manifest.schema.inputs}
    required |= {key: False for key in needs.keys if key not in required}
    signature = models.ModelSignature(
        # MLflow refuses int64 for a double and an all-null column for a string, and pandas reads
        # click logs as both. The scorer checks the values itself.
        inputs=Schema([ColSpec(AnyType(), name, needed) for name, needed in required.items()]),
        outputs=Schema([ColSpec("float", name) for name in score_columns(manifest.schema.labels)]),
    )
    names, sizes = (*manifest.files, MANIFEST), storage.files(export.path)
    packages = (*_REQUIREMENTS, "onnxruntime") if "onnx" in manifest.formats else _REQUIREMENTS
    with tempfile.TemporaryDirectory(dir=scratch) as temporary:
        # MLflow would copy tens of GB into the model's folder, so it gets empty files to list.
        folder = Path(temporary, "model")
        model = models.Model(artifact_path="export", run_id=run_id)
        listed = dict.fromkeys(name.partition("/")[0] for name in names)
        for name in listed:
            Path(temporary, name).touch()
        pyfunc.save_model(
            folder,
            python_model=str(Path(__file__).with_name("served_model.py")),
            artifacts={name: storage.join(temporary, name) for name in listed},
            signature=signature,
            mlflow_model=model,
            pip_requirements=[f"{name}=={_version(name)}" for name in packages],
        )
        if needs.tables:
            model.saved_input_example_info = _write_example(export, required, needs, folder)
        model.model_size_bytes = storage.size(str(folder)) + sum(sizes[name] for name in names)
        model.save(folder / "MLmodel")
        storage.remove(str(folder / "artifacts"))
        files = {f"export/{name}": str(folder / name) for name in storage.files(str(folder))}
        files |= {f"{EXPORT_FILES}/{name}": storage.join(export.path, name) for name in listed}
        with artifacts.patience_for(max(sizes.values())):
            artifacts.upload(client, run_id, files)


def _write_example(
    export: Output, required: dict[str, bool], needs: KeyNeeds, folder: Path
) -> dict[str, str]:
    """Write a made-up row of keys as MLflow's input example, and return its record.

    Given the example itself, MLflow would load the model, whose files are not in its folder.
    """
    raw = storage.read_json(storage.join(export.path, EXAMPLES_FILE))["examples"][0]["raw"]
    names = [n for n in required if required[n] or (n in needs.keys and n not in needs.stored)]
    split = {"columns": names, "data": [[raw.get(name, "example") for name in names]]}
    (folder / _EXAMPLE_FILE).write_text(json.dumps(split))
    return {"artifact_path": _EXAMPLE_FILE, "type": "dataframe", "pandas_orient": "split"}


def _version(package: str) -> str:
    """A package's version. MLflow's is that of mlflow-skinny, which may be installed alone."""
    return version("mlflow-skinny" if package == "mlflow" else package).split("+")[0]
