"""The tasks of a sweep: one trial on its share of the machine, and the summary of all."""

import os
import threading
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import httpx
from prefect import get_run_logger
from prefect.artifacts import create_progress_artifact, update_progress_artifact

from clickmill import storage
from clickmill.config.launch import LaunchConfig
from clickmill.core.errors import ClickmillError, DamagedError, Exhausted, JobError, UserError
from clickmill.core.events import Event
from clickmill.core.resources import cores
from clickmill.operations.experiments.sweep import Search, Trial, with_settings
from clickmill.operations.registry import runs
from clickmill.operations.registry.uploads import MetricRelay
from clickmill.operations.result import describe_best, result_header, sweep_table
from clickmill.operations.run import Run, sources_with_past
from clickmill.operations.stages import stage_key
from clickmill.storage.event_log import EventReader
from clickmill.storage.store import Manifests, Output
from clickmill.storage.workspace import journals
from components.execution import execute
from tasks.base import events_for, retrying_task
from tasks.recording import close_record, post_table, recorded
from tasks.stages import execute_stage

_CHART, _RECIPE = "trials.svg", "best.toml"


class _Pruned(Exception):
    """Raised in a job's listener, which stops the job."""


@dataclass(frozen=True)
class Slot:
    """The cores and GPUs for one job at a time. Both are empty if a scheduler assigns them."""

    cores: tuple[int, ...] = ()
    gpus: tuple[str, ...] = ()

    def take(self, launch: LaunchConfig) -> LaunchConfig:
        """Pin the calling thread, and so its jobs, to the cores. Returns the jobs' settings."""
        if self.cores:
            os.sched_setaffinity(0, self.cores)
        own = {"CUDA_VISIBLE_DEVICES": ",".join(self.gpus)} if self.gpus else {}
        return launch.model_copy(update={"env": launch.env | own})


def slots(launch: LaunchConfig, count: int) -> list[Slot]:
    """Divide the machine into ``count`` slots. Raises ``UserError`` if it is too small."""
    if count > 1 and launch.scheduler == "docker" and launch.gpus:
        raise UserError("With Docker, every job gets the same GPUs. Leave --parallel out.")
    if count == 1 or launch.scheduler != "local":
        return [Slot()] * count
    allowed, gpus = sorted(os.sched_getaffinity(0)), _gpus(launch)
    has, kind = (len(gpus), "GPUs") if gpus else (cores(), "cores")
    if has < count * launch.world_size:
        raise UserError(
            f"{count} trials at a time need {count * launch.world_size} {kind}, and this machine "
            f"has {has}. Lower --parallel."
        )
    per_slot, ranks = max(cores() // count, 1), launch.world_size
    return [
        Slot(tuple(allowed[n * per_slot :][:per_slot]), tuple(gpus[n * ranks :][:ranks]))
        for n in range(count)
    ]


def _gpus(launch: LaunchConfig) -> list[str]:
    if launch.device == "cpu":
        return []
    import torch

    count = torch.cuda.device_count()
    visible = launch.env.get("CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES"))
    return (visible.split(",") if visible else [*map(str, range(count))])[:count]


class SweepProgress:
    """A sweep's progress bar among the flow run's artifacts in Prefect."""

    def __init__(self, search: Search) -> None:
        self._search, self._mutex = search, threading.Lock()
        percent, description = self._state()
        self._bar: Any = create_progress_artifact(percent, "trials", description)

    def update(self) -> None:
        """Show the trials that have ended. A server that is away does not stop the search."""
        with self._mutex, suppress(httpx.HTTPError):
            update_progress_artifact(self._bar, *self._state())

    def _state(self) -> tuple[float, str]:
        search = self._search
        done = sum(trial.state != "running" for trial in search.trials)
        text = f"{done} of {search.total} done"
        if (best := search.best) and best.val and not search.shortage:
            text += f", best AUC {best.val['auc']:.4f}"
        return 100 * done / search.total, text


def run_trial(
    parent: Run, shards: Output, search: Search, trial: Trial, slot: Slot, stopping: threading.Event
) -> None:
    """Run a trial and store its outcome in it. A failure not due to its settings is raised."""
    try:
        recipe = with_settings(parent.recipe, trial.settings)
        journal = replace(parent.journal, day=f"trial-{trial.number}")
        tags = {runs.TRIAL: str(trial.number), runs.PARENT: parent.mlflow_run_id}
        sources = sources_with_past(parent, recipe.columns.past)
        record = recorded(journal, recipe, sources, "sweep", tags=tags)
        with journal.running(), record as run:
            trial.mlflow_run_id = run.mlflow_run_id
            run = replace(run, checkpoints=parent.checkpoints)
            named = train_trial.with_options(
                task_run_name=f"trial {trial.number} of {search.total}"
            )
            if recipe.columns != parent.recipe.columns:  # It has other histories or click rates.
                shards = execute_stage(run, "preprocess", {}, False, lambda event: None)
            named(run, shards, search, trial, slot, stopping)
            run.client.set_tag(run.mlflow_run_id, runs.DECISION, f"trial {trial.state}")
            close_record(run)
    except (DamagedError, Exhausted, JobError):
        raise
    except ClickmillError as error:
        if trial.number == 1 and isinstance(error, UserError):  # The recipe itself cannot run.
            raise
        trial.state, trial.error = "failed", str(error)
    outcome = f"validation AUC {trial.val['auc']:.4f}" if trial.val else trial.error or trial.state
    settings = ", ".join(f"{key}={value}" for key, value in trial.settings.items())
    events_for("sweep").info(f"Trial {trial.number} of {search.total} ({settings}): {outcome}")


@retrying_task
def train_trial(
    run: Run, shards: Output, search: Search, trial: Trial, slot: Slot, stopping: threading.Event
) -> None:
    """Train in a job, and stop early if the search prunes the trial."""
    recipe = run.resolved.model_copy(update={"launch": slot.take(run.recipe.launch)})
    curves, steps = MetricRelay(run.client, run.mlflow_run_id), 0

    def listen(event: Event) -> None:
        nonlocal steps
        curves.add(event)
        steps = event["steps"] if event["kind"] == "plan" else steps
        values = event["values"] if event["kind"] == "metrics" else {}
        auc = values.get("val_sample_auc", values.get("val_auc"))
        if steps and auc is not None and search.should_prune(trial, event["step"] / steps, auc):
            raise _Pruned

    outputs, store = {"preprocess": shards}, run.journal.store
    run.journal.note(shards)
    try:
        for stage in ("features", "train"):
            key = stage_key(stage, recipe, outputs, run.sources)
            if stage == "train" and trial.key != key:
                trial.key, trial.is_maker = key, not store.find(stage, key)
            output = execute(store, stage, recipe, run.sources, outputs, listen, None, stopping)
            outputs[stage] = output
            run.journal.note(output)
    except _Pruned:
        trial.state = "pruned"
        return
    finally:
        curves.send()
    if outputs["train"].reused:
        for event in EventReader(outputs["train"].path).poll():
            with suppress(_Pruned):
                listen(event)
        curves.send()
    val = Manifests.of(outputs).train.val
    assert val is not None, "a trial has validation rows"
    trial.state, trial.val = "finished", dict(val)
    run.log_metrics("result_val", val)


def free(run: Run, key: str) -> None:
    """Delete a beaten trial's checkpoints, unless another run uses them."""
    workspace, flow_run = run.workspace, run.journal.flow_run_id
    if not workspace.owns_store:  # Unknown runs from other work folders may use the output.
        return
    lock = workspace.store.lock_path("train", key)
    with storage.lock(workspace.lock("gc")), storage.try_lock(lock) as idle:
        others = (each for each in journals(workspace) if each.flow_run_id != flow_run)
        users = (each for each in others if ("train", key) in each.claims())
        if not idle or any(each.read().get("trigger") != "sweep" for each in users):
            return
        folder = storage.join(workspace.store.root, "train", key)
        for attempt in {*storage.names(folder)} - {"lock", "pointer.json"}:
            workspace.store.delete("train", key, attempt)


@retrying_task
def sum_up(parent: Run, search: Search) -> dict[str, Any]:
    """Write the chart and the best recipe, and return what ``sweep --json`` prints."""
    from clickmill.operations.report.charts import draw_trials

    if (best := search.best) is None:
        search.forget()
        raise ClickmillError(f"No trial finished. The last one says: {search.trials[-1].error}")
    trials = [trial.shown() for trial in search.trials]
    parent.attach(_CHART, draw_trials(trials, are_ranked=not search.shortage))
    parent.attach(_RECIPE, with_settings(parent.recipe, best.settings).to_toml())
    parent.log_metrics("best_val", best.val or {})
    result = result_header(parent) | {
        "trials": trials,
        "best": best.shown(),
        "shortage": search.shortage,
        "chart": str(parent.journal.folder / _CHART),
        "recipe": str(parent.journal.folder / _RECIPE),
    }
    decision = f"the best is {describe_best(best.shown())}"
    runs.set_tags(parent.client, parent.mlflow_run_id, {runs.DECISION: decision})
    links = [f"[Open the sweep in MLflow]({parent.link()})"]
    for what, file in (("chart", _CHART), ("best recipe", _RECIPE)):
        link = parent.link(f"/artifacts/{file}")
        links.append(f"[Open the {what}]({link})")
        get_run_logger().info("The %s: %s", what, link)
    post_table(parent, "sweep", [" · ".join(links)], sweep_table(result))
    return result
