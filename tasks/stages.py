"""One task for each stage from preprocess to export: reuse or run it, and record it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from prefect import get_run_logger

from clickmill import storage
from clickmill.core.events import Event, Listener
from clickmill.ingest.rejects import REJECTS_FILE
from clickmill.registry import artifacts, runs
from clickmill.registry.pyfunc import upload_model
from clickmill.registry.relay import RESUME, CheckpointRelay, MetricRelay, Pump, upload_checkpoint
from clickmill.runtime.dask_cluster import cluster_for
from clickmill.runtime.run import Run
from clickmill.runtime.stages import stage_key
from clickmill.storage.event_log import EventReader
from clickmill.storage.store import Output
from components.execution import execute
from tasks.base import Watcher, WorkerOutput, retrying_task

Outputs = Mapping[str, Output]
#: A cancelled flow run is killed 30 s after it is asked to stop.
_PARTING_SECONDS = 15


@retrying_task
def preprocess(run: Run, outputs: Outputs, redo: bool) -> Output:
    with _stage(run, "preprocess", outputs, redo) as output:
        counts = {key: output.manifest[key] for key in ("rows", "clicks", "rejected")}
        _log(run, "data", counts)
        if counts["rejected"]:
            with storage.local_copy(storage.join(output.path, REJECTS_FILE)) as rejects:
                run.client.log_artifact(run.mlflow_run_id, rejects)
    return output


@retrying_task
def features(run: Run, outputs: Outputs, redo: bool) -> Output:
    with _stage(run, "features", outputs, redo) as output:
        _log(run, "rows", output.manifest["rows"])
        _log(run, "table", {"rows": sum(output.manifest["tables"].values())})
    return output


@retrying_task
def train(run: Run, outputs: Outputs, redo: bool) -> Output:
    with _stage(run, "train", outputs, redo, _train) as output:
        manifest, client, run_id = output.manifest, run.client, run.mlflow_run_id
        # The log on disk is the truth: this fills any gap, and gives a reused model its curves.
        curves = MetricRelay(client, run_id)
        for event in EventReader(output.path).poll():
            curves.add(event)
        curves.send()
        used = ("batch_size", "rehearsals", "steps", "world_size", "device", "backend", "precision")
        runs.log_params(client, run_id, {"used": {key: manifest[key] for key in used}})

        def send() -> None:
            folder = storage.join(output.path, manifest["checkpoint"])
            upload_checkpoint(client, run_id, folder, "checkpoint")
            if manifest["profile"]:
                with storage.local_copy(storage.join(output.path, manifest["profile"])) as traces:
                    client.log_artifacts(run_id, traces, "profile")

        _publish(run, "checkpoint", output, send)
        artifacts.delete(client, run_id, RESUME)
    return output


@retrying_task
def evaluate(run: Run, outputs: Outputs, redo: bool) -> Output:
    with _stage(run, "evaluate", outputs, redo) as output:
        # Training's own val_* metrics are curves, and these are of the model that it chose.
        _log(run, "result_val", output.manifest["val"])
        _log(run, "test", output.manifest["test"])
    return output


@retrying_task
def quantize(run: Run, outputs: Outputs, redo: bool) -> Output:
    with _stage(run, "quantize", outputs, redo) as output:
        _log(run, "quantized", {key: output.manifest[key] for key in ("auc_loss", "table_bytes")})
    return output


@retrying_task
def export(run: Run, outputs: Outputs, redo: bool) -> Output:
    with _stage(run, "export", outputs, redo) as output:
        _log(run, "exported_test", output.manifest["test"])
        _log(run, "model", {"bytes": output.manifest["model_bytes"]})

        def send() -> None:
            upload_model(run.client, run.mlflow_run_id, output, run.journal.folder)

        _publish(run, "export", output, send)
    return output


def _execute(run: Run, stage: str, outputs: Outputs, redo: bool, listener: Listener) -> Output:
    store, key = run.workspace.store, stage_key(stage, run.resolved, outputs, run.sources)
    run.journal.claim(stage, key)
    token = run.journal.flow_run_id if redo else None
    with cluster_for(stage, key, redo, run.resolved, store, run.sources):
        return execute(store, stage, run.resolved, run.sources, outputs, listener, token)


def _train(run: Run, stage: str, outputs: Outputs, redo: bool, watcher: Watcher) -> Output:
    recipe = run.resolved
    metrics = MetricRelay(run.client, run.mlflow_run_id)
    checkpoints = CheckpointRelay(
        run.client, run.mlflow_run_id, recipe.train.checkpoint_minutes * 60
    )

    def listen(event: Event) -> None:
        watcher(event)
        metrics.add(event)
        if event["kind"] == "checkpoint":
            checkpoints.add(event["step"], event["location"])

    key = stage_key(stage, recipe, outputs, run.sources)
    printed = WorkerOutput(storage.join(run.workspace.store.root, stage, key))
    pumps = [*map(Pump, (checkpoints.send, metrics.send, watcher.update_bar, printed.relay))]
    try:
        output = _execute(run, stage, outputs, redo, listen)
        checkpoints.discard()
    except BaseException:
        Pump.close_all(pumps, _PARTING_SECONDS)
        raise
    Pump.close_all(pumps, None)
    return output


@contextmanager
def _stage(
    run: Run,
    stage: str,
    outputs: Outputs,
    redo: bool,
    produce: Callable[[Run, str, Outputs, bool, Watcher], Output] = _execute,
) -> Iterator[Output]:
    """Give the block the stage's output to record. A retry goes on with the output it had."""
    watcher = Watcher(stage)
    watcher.announce("started")
    output = run.journal.outputs().get(stage)
    if output is None or output.manifest["inputs"].items() - _ids(outputs).items():
        output = produce(run, stage, outputs, redo, watcher)
        run.journal.note(output)
    yield output
    get_run_logger().info("%s %s", "Reused" if output.reused else "Made", output.path)
    watcher.announce("reused" if output.reused else "done", output.manifest["seconds"])


def _ids(outputs: Outputs) -> dict[str, str]:
    return {stage: output.id for stage, output in outputs.items()}


def _log(run: Run, prefix: str, values: Mapping[str, float | None]) -> None:
    named = {f"{prefix}_{key}": value for key, value in values.items()}
    runs.log_metrics(run.client, run.mlflow_run_id, named)


def _publish(run: Run, kind: str, output: Output, send: Callable[[], None]) -> None:
    with storage.lock(run.workspace.lock(f"upload-{run.recipe.name}-{kind}")):
        artifacts.publish(run.client, run.recipe.name, run.mlflow_run_id, kind, output.id, send)
