"""The stages' tasks. Each reuses or runs its stage, and records the result in MLflow."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial

from prefect import get_run_logger

from clickmill import storage
from clickmill.core.errors import GateError
from clickmill.core.events import Event, Events, Listener
from clickmill.core.findings import findings_of
from clickmill.data.readers.rejects import REJECTS_FILE
from clickmill.data.shards.days import describe_splits
from clickmill.formats import manifests
from clickmill.operations.dask_cluster import cluster_for
from clickmill.operations.promotion import model_checks
from clickmill.operations.promotion.chance import check_chance
from clickmill.operations.promotion.decision import NewVersion, decide
from clickmill.operations.promotion.registration import note_registration
from clickmill.operations.registry import artifacts, references, runs, uploads, versions
from clickmill.operations.registry.database import try_to_back_up
from clickmill.operations.registry.uploads import CheckpointRelay, MetricRelay
from clickmill.operations.report.page import write_report
from clickmill.operations.run import Outputs, Run, with_indexes
from clickmill.operations.stages import stage_key, with_id_rule
from clickmill.storage.event_log import EventReader
from clickmill.storage.store import Output, load_manifest
from components.execution import execute
from tasks.base import Watcher, WorkerOutput, collected, events_for, notify, retrying_task
from tasks.recording import log_datasets
from tasks.wording import as_shown

#: How long uploads may go on after an interruption. A cancelled flow run is killed after 30 s.
_SHUTDOWN_SECONDS = 15


@retrying_task
def preprocess(run: Run, outputs: Outputs, redo: bool) -> Output:
    """Parse the files into shards."""
    with _stage(with_indexes(run), "preprocess", outputs, redo) as output:
        manifest = load_manifest(output.path, manifests.PreprocessManifest)
        run.log_metrics("data", vars(manifest), only=("rows", "clicks", "rejected"))
        if run.recipe.data.where:
            run.log_metrics("data", {"dropped": manifest.dropped})
        if manifest.matched:
            run.log_metrics("data", {"matched": manifest.matched})
        if manifest.rejected:
            with storage.checked_copy(storage.join(output.path, REJECTS_FILE)) as rejects:
                run.client.log_artifact(run.mlflow_run_id, rejects)
    return output


@retrying_task
def features(run: Run, outputs: Outputs, redo: bool) -> Output:
    """Split the rows, and fit the encoder."""
    with _stage(run, "features", outputs, redo) as output:
        manifest = load_manifest(output.path, manifests.FeaturesManifest)
        for line in describe_splits(manifest, run.sources):
            events_for("features").info(line)
        run.log_metrics("rows", manifest.rows)
        log_datasets(run, manifest)
        run.log_metrics("table", {"rows": sum(manifest.tables.values())})
    return output


@retrying_task
def check_features(run: Run, outputs: Outputs, judged: set[str]) -> None:
    """Look for leaks in the rows that will be learnt."""
    events_for("features").report_all([*model_checks.find_leaks(run, outputs, judged)])


@retrying_task
def train(run: Run, outputs: Outputs, redo: bool) -> Output:
    """Train in a job, whose metrics and checkpoints reach MLflow while it runs."""
    with _stage(run, "train", outputs, redo) as output:
        manifest = load_manifest(output.path, manifests.TrainManifest)
        client, run_id = run.client, run.mlflow_run_id
        # Replay the event log: this fills any gap in the curves, and gives a reused model its own.
        curves = MetricRelay(client, run_id)
        for event in EventReader(output.path).poll():
            curves.add(event)
        curves.send()
        used = ["batch_size", "rehearsals", "steps", "world_size"]
        used += ["device", "backend", "tables", "precision"]
        runs.log_params(client, run_id, {"used": {key: getattr(manifest, key) for key in used}})
        if not run.recipe.catches_up:
            _publish_checkpoint(run, output, output)
    return output


@retrying_task
def evaluate(run: Run, outputs: Outputs, redo: bool) -> Output:
    """Measure the trained model on the held-out rows."""
    with _stage(run, "evaluate", outputs, redo) as output:
        manifest = load_manifest(output.path, manifests.EvaluateManifest)
        # Training logs val_* as curves. result_val_* are those of the model that it kept.
        run.log_metrics("result_val", manifest.val)
        run.log_metrics("test", manifest.test)
        if manifest.check:
            run.log_metrics("checkpoint_check", asdict(manifest.check))
    events_for("evaluate").report_all([*check_chance(manifest.val, manifest.test)])
    return output


@retrying_task
def quantize(run: Run, outputs: Outputs, redo: bool) -> Output:
    """Choose each part's precision, within the accuracy gate."""
    with _stage(run, "quantize", outputs, redo) as output:
        manifest = load_manifest(output.path, manifests.QuantizeManifest)
        run.log_metrics("quantized", vars(manifest), only=("auc_loss", "table_bytes"))
        if manifest.sample:
            run.log_metrics("quantized_sample", asdict(manifest.sample))
    return output


@retrying_task
def held_out(run: Run, outputs: Outputs, redo: bool) -> Output:
    """Find the rows that are left to catch up on, and give their new ids embeddings."""
    with _stage(run, "held_out", outputs, redo) as output:
        manifest = load_manifest(output.path, manifests.FeaturesManifest)
        run.log_metrics("rows", {"catch_up": manifest.rows["train"]})
    return output


@retrying_task
def catch_up(run: Run, outputs: Outputs, redo: bool) -> Output:
    """Train the evaluated model on the held-out rows, in a job."""
    with _stage(run, "catch_up", outputs, redo) as output:
        runs.set_tags(run.client, run.mlflow_run_id, {runs.METRICS_FROM: runs.BEFORE_CATCH_UP})
    return output


@retrying_task
def keep_checkpoint(run: Run, outputs: Outputs) -> None:
    """Upload the caught-up checkpoint if it was exported, and otherwise the evaluated one."""
    shipped = outputs["catch_up" if "export" in outputs else "train"]
    _publish_checkpoint(run, shipped, outputs["train"])


@retrying_task
def export(run: Run, outputs: Outputs, redo: bool) -> Output:
    """Write the model's files, and upload them as an MLflow model."""
    with _stage(run, "export", outputs, redo) as output:
        manifest = load_manifest(output.path, manifests.ExportManifest)
        run.log_metrics("exported_test", manifest.test or {})
        if manifest.sample:
            run.log_metrics("exported_test_sample", asdict(manifest.sample))
        run.log_metrics("model", {"bytes": manifest.model_bytes})
        client, scratch = run.client, run.journal.folder
        send = partial(uploads.upload_model, client, run.mlflow_run_id, output, scratch)
        _publish(run, "export", output, send)
    events_for("export").report_all([*model_checks.find_catch_up_shifts(run, {"export": output})])
    return output


@retrying_task
def register(run: Run, outputs: Outputs, may_promote: bool) -> bool:
    """Register the export as a version, and decide on promotion. False if that is left open."""
    watcher, started = Watcher("register"), time.time()
    watcher.announce("started")
    client, name, run_id = run.client, run.recipe.name, run.mlflow_run_id
    held_by = artifacts.locate(client, references.get_run(client, run_id), "export")
    data_time = max(source.mtime_ns for source in run.sources if source.role == "data") / 1e9
    # If this process is killed from here on, a later run completes the record from the journal.
    run.journal.write(findings=[finding.to_json() for finding in collected()])
    version = versions.register(client, name, outputs["export"].id, held_by, data_time, run_id)
    number = int(version.version)
    runs.set_tags(client, run_id, {runs.VERSION: str(number)})

    events = Events(listener=watcher)
    decision = decide(NewVersion(run, outputs, number, (*collected(),)), may_promote, notify)
    events.report_all(decision.findings)
    if run.trigger == "backfill" and decision.passed:
        runs.set_tags(client, run_id, {runs.BACKFILL_PASSED: str(number)})
    text = as_shown(decision.text)
    get_run_logger().info("Version %d of %s: %s.", number, name, text.rstrip("."))
    made = note_registration(run, version, text, collected(), time.time() - started)
    try_to_back_up(run.workspace, partial(events.note, "services"))
    watcher.announce("reused" if made["reused"] else "done", made["seconds"])
    return may_promote or made["champion"] == number


@retrying_task
def report(run: Run, outputs: Outputs, failure: GateError | None = None) -> None:
    """Write the report of a run that got as far as ``evaluate``."""
    write_report(run, outputs, [*collected(), *(findings_of(failure) if failure else ())])


def execute_stage(run: Run, stage: str, outputs: Outputs, redo: bool, listener: Listener) -> Output:
    """Reuse or run a stage, without a record in MLflow."""
    store, recipe = run.journal.store, run.resolved
    if stage == "preprocess":  # As ``execute`` does, so that both have the same key.
        recipe = with_id_rule(recipe, Events(listener=listener))
    key = stage_key(stage, recipe, outputs, run.sources)
    token = run.journal.flow_run_id if redo else None

    def listen(event: Event) -> None:
        listener(event)
        if event.get("long_wait"):
            notify("job.waiting", recipe.name, event["message"], stage=stage)

    with cluster_for(stage, key, redo, recipe, store, run.sources):
        return execute(store, stage, recipe, run.sources, outputs, listen, token)


def _train(run: Run, stage: str, outputs: Outputs, redo: bool, watcher: Watcher) -> Output:
    client, run_id, recipe = run.client, run.mlflow_run_id, run.resolved
    metrics = MetricRelay(client, run_id)
    checkpoints = CheckpointRelay(client, run_id, recipe.train.checkpoint_minutes * 60)

    def listen(event: Event) -> None:
        watcher(event)
        if stage == "catch_up":  # The run's curves and `resume` come from the train stage only.
            return
        metrics.add(event)
        if event["kind"] == "checkpoint":
            checkpoints.add(event["step"], event["location"])

    key = stage_key(stage, recipe, outputs, run.sources)
    printed = WorkerOutput(storage.join(run.workspace.store.root, stage, key))
    reporters = (checkpoints.send, metrics.send, watcher.update_bar, printed.relay)
    with uploads.in_background(reporters, _SHUTDOWN_SECONDS):
        with ThreadPoolExecutor(1) as spare:
            if redo or not run.workspace.store.find(stage, key):
                import components.jobs  # noqa: F401  # First, or it would wait for the imports below.

                # A job starts on one core while this process only waits, so imports are free.
                spare.submit(_import_later_stages)
            output = execute_stage(run, stage, outputs, redo, listen)
        checkpoints.discard()
    return output


@contextmanager
def _stage(run: Run, stage: str, outputs: Outputs, redo: bool) -> Iterator[Output]:
    """Yield the stage's output for the block to record. A retry keeps the earlier try's output."""
    watcher = Watcher(stage)
    watcher.announce("started")
    output = run.journal.outputs().get(stage)
    inputs = {(name, earlier.id) for name, earlier in outputs.items()}
    if output is None or output.header.inputs.items() - inputs:
        produce = _train if stage in ("train", "catch_up") else execute_stage
        output = produce(run, stage, outputs, redo, watcher)
        run.journal.note(output)
    # A reused or resumed stage has its earlier findings in its event log.
    for event in EventReader(output.path).poll():
        if "finding" in event:
            watcher(event)
    yield output
    get_run_logger().info("%s %s", "Reused" if output.reused else "Made", output.path)
    watcher.announce("reused" if output.reused else "done", output.header.seconds)


def _publish_checkpoint(run: Run, output: Output, profiled: Output) -> None:
    client, run_id = run.client, run.mlflow_run_id

    def send() -> None:
        name = load_manifest(output.path, manifests.TrainManifest).checkpoint
        uploads.upload_checkpoint(client, run_id, storage.join(output.path, name), "checkpoint")
        if profile := load_manifest(profiled.path, manifests.TrainManifest).profile:
            with storage.local_copy(storage.join(profiled.path, profile)) as traces:
                client.log_artifacts(run_id, traces, "profile")

    _publish(run, "checkpoint", output, send)
    artifacts.delete(client, run_id, uploads.RESUME)


def _publish(run: Run, kind: str, output: Output, send: Callable[[], None]) -> None:
    with storage.lock(run.workspace.lock(f"upload-{run.recipe.name}-{kind}")):
        artifacts.publish(run.client, run.recipe.name, run.mlflow_run_id, kind, output.id, send)


def _import_later_stages() -> None:
    import mlflow.pyfunc  # noqa: F401

    import clickmill.modeling.export.stage
    import clickmill.operations.report.charts  # noqa: F401
