"""A flow run's state, which every task is given, and the checkpoints that it starts from."""

import math
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from mlflow import MlflowClient

from clickmill import storage
from clickmill.config.file_form import label_meaning
from clickmill.config.recipe import Recipe
from clickmill.core.errors import DamagedError, UserError
from clickmill.core.events import Events
from clickmill.core.hashing import fingerprint
from clickmill.data.quality.data_checks import FORMAT_VERSION
from clickmill.data.sources.discovery import find_sources
from clickmill.formats import upgrade
from clickmill.formats.manifests import Source
from clickmill.metrics.counts import flatten
from clickmill.modeling.checkpoints.index import INDEX_FILE, Index, read_index
from clickmill.modeling.features.parent import objection_to
from clickmill.operations.registry import artifacts, pages, references, runs
from clickmill.operations.registry.client import connect, ignoring
from clickmill.operations.registry.lineage import PROFILE, holder_as_of
from clickmill.operations.registry.locating import is_in_mlflow
from clickmill.operations.registry.references import Target
from clickmill.schema.derived import Past
from clickmill.storage.store import Manifests, Output
from clickmill.storage.workspace import Journal, Workspace, journals

Trigger = Literal["command", "deployment", "schedule", "backfill", "sweep"]
#: By stage.
Outputs = Mapping[str, Output]
_DECIDING_SECTIONS = (
    *("data", "checks", "features", "model", "train"),
    *("quantize", "export", "promotion"),
)


@dataclass(frozen=True)
class Run:
    """A flow run's resolved inputs, and where it keeps its records."""

    journal: Journal
    recipe: Recipe
    sources: tuple[Source, ...]
    mlflow_run_id: str
    trigger: Trigger
    #: The champion when the run began, or at ``data.as_of``. In a backfill, the night before's.
    champion: int | None
    #: Folders, or None, in place of the recipe's checkpoint URIs, by setting.
    checkpoints: dict[str, str | None] = field(default_factory=dict)

    @property
    def resolved(self) -> Recipe:
        """The recipe for the stages, with folders in place of checkpoint URIs."""
        return self.recipe.changed("train", **self.checkpoints)

    @property
    def workspace(self) -> Workspace:
        return self.journal.workspace

    @property
    def client(self) -> MlflowClient:
        return connect(self.workspace)

    def log_metrics(self, prefix: str, values: Mapping[str, Any], only: Sequence[str] = ()) -> None:
        """Log the new, finite figures in MLflow as ``PREFIX_KEY``: all, or ``only`` some."""
        known = self.client.get_run(self.mlflow_run_id).data.metrics
        flat = flatten(prefix, {key: values[key] for key in only or values})
        new = {k: v for k, v in flat if v is not None and math.isfinite(v) and known.get(k) != v}
        runs.log_metrics(self.client, self.mlflow_run_id, new)

    def attach(self, name: str, text: str) -> None:
        """Keep a file in the run's folder, and among its MLflow artifacts."""
        location = str(self.journal.folder / name)
        storage.write_bytes(location, text.encode())
        self.client.log_artifact(self.mlflow_run_id, location)

    def link(self, page: str = "") -> str:
        """The address of the MLflow run's page, or of one below it."""
        experiment = self.journal.read()["experiment_id"]
        path = f"experiments/{experiment}/runs/{self.mlflow_run_id}{page}"
        return self.workspace.mlflow_link(path)


def settings_fingerprint(recipe: Recipe) -> str:
    """A hash of the settings that can change a model, or the decision about it.

    Finished runs, backfills and sweeps are found by it. It leaves out the settings that have their
    defaults, so that a new setting loses none of them.
    """
    return fingerprint(_chosen_settings(recipe))


def known_fingerprints(recipe: Recipe) -> tuple[str, str]:
    """The hashes under which work on this recipe may be stored, ``settings_fingerprint`` first."""
    keyed = {name: getattr(recipe, name).keyed() for name in _DECIDING_SECTIONS}
    return settings_fingerprint(recipe), upgrade.former_fingerprint(_chosen_settings(recipe), keyed)


def _chosen_settings(recipe: Recipe) -> dict[str, Any]:
    # With a time column, these choose other rows of the same files.
    on_time = {"as_of", "label_delay_hours", "timezone"}
    return {name: getattr(recipe, name).non_defaults() for name in _DECIDING_SECTIONS} | {
        "seed": recipe.seed,
        # As it is written: a new champion is no reason to train on the same rows again.
        "warm_start": recipe.train.warm_start,
        "catch_up": recipe.train.catch_up,
        "time": recipe.data.model_dump(include=on_time, exclude_defaults=True),
    }


def sources_with_past(run: Run, past: Past | None) -> Sequence[Source]:
    """The run's files for other derived features, which need those before ``data.last_days``."""
    if not past:
        return [source for source in run.sources if source.role != "past"]
    if run.recipe.columns.past or not run.recipe.data.last_days:
        return run.sources
    found = find_sources(run.recipe.data, run.workspace.store.root, past=past)
    return [*run.sources, *(source for source in found if source.role == "past")]


def champion_profile(run: Run) -> dict[str, Any] | None:
    """The data checks' record of the champion's run. Raises ``UserError`` if it cannot be read."""
    if run.champion is None:
        return None
    target = references.of_version(run.client, run.recipe.name, run.champion)
    record = artifacts.read_record(run.client, target.run_id, PROFILE, FORMAT_VERSION)
    return upgrade.data_profile(record, label_meaning(run.recipe.data.positive))


def fetch_checkpoint(run: Run, setting: str, uri: str, events: Events) -> str | None:
    """Download what ``train.<setting>`` names in MLflow. None: training starts from scratch."""
    warm = setting == "warm_start"
    target = _warm_start(run, uri, events) if warm else references.resolve(run.client, uri)
    if target is None:
        return None
    events.info(f"train.{setting} is the checkpoint of run {target.run_id}.")
    run.client.set_tag(run.mlflow_run_id, runs.STARTED_FROM[setting], target.run_id)
    folder = run.journal.folder / "downloads" / setting
    shared = storage.join(run.journal.shared_downloads, setting)
    storage.remove(str(folder))
    holder, path = references.checkpoint_place(run.client, target)
    references.check_whole(artifacts.download(run.client, holder, path, folder), path, uri)
    if shared != str(folder):
        # The index goes last, so that a copy with an index is whole.
        for name in (*sorted(storage.files(str(folder)).keys() - {INDEX_FILE}), INDEX_FILE):
            storage.copy(str(folder / name), storage.join(shared, name))
        storage.remove(str(folder))
    return shared


def with_indexes(run: Run) -> Run:
    """The run with only the indexes of its checkpoints downloaded, for their id rule.

    Parsing needs no more, and comes first: whether a warm start must go back to an ancestor depends
    on the parsed rows.
    """
    found: dict[str, str | None] = {}
    for setting in runs.STARTED_FROM:
        if (uri := getattr(run.recipe.train, setting)) and is_in_mlflow(uri):
            found[setting], folder = None, run.journal.folder / "downloads" / f"{setting}-index"
            storage.remove(str(folder))
            with suppress(UserError):  # Fetching the checkpoint reports it.
                if named := (_named_start(run, uri) if setting == "warm_start" else uri):
                    _download_index(run, references.resolve(run.client, named), folder)
                    found[setting] = str(folder)
    return replace(run, checkpoints=found)


def _named_start(run: Run, uri: str) -> str | None:
    """The URI, with an alias resolved as of the run's time. None: there was no champion."""
    if uri == f"models:/{run.recipe.name}@champion":
        return None if run.champion is None else f"models:/{run.recipe.name}/{run.champion}"
    if (moment := run.recipe.data.as_of_time) and (named := references.alias_of(uri)):
        if (number := holder_as_of(run.client, *named, moment.timestamp())) is None:
            raise UserError(f"no version had that alias as of {run.recipe.data.as_of}.")
        return f"models:/{named[0]}/{number}"
    return uri


def _warm_start(run: Run, given: str, events: Events) -> Target | None:
    """The named checkpoint, or else its newest ancestor that these rows can follow."""
    if (uri := _named_start(run, given)) is None:
        when = f"as of {as_of}" if (as_of := run.recipe.data.as_of) else "yet"
        events.info(f"There is no champion to start from {when}, so training starts from scratch.")
        return None
    target = references.resolve(run.client, uri)
    if not (reason := _objection(run, target, uri)):
        return target
    note = partial(events.note, "warm start")
    visited, tag = {target.run_id}, runs.STARTED_FROM["warm_start"]
    while (parent := target.run.data.tags.get(tag)) and parent not in visited:
        visited.add(parent)
        with suppress(UserError):  # Its checkpoint was freed, but an older one may have been kept.
            target = references.resolve(run.client, parent)
            if not _objection(run, target, parent):
                note(f"{reason}, so training starts from its ancestor, run {parent}.")
                return target
    note(f"{reason}, and no unaffected ancestor is left, so training starts from scratch.")
    return None


def _download_index(run: Run, target: Target, folder: Path) -> Index:
    held_by, path = references.checkpoint_place(run.client, target)
    artifacts.download(run.client, held_by, f"{path}/{INDEX_FILE}", folder / INDEX_FILE)
    try:
        return read_index(str(folder))
    except DamagedError as error:
        raise damaged_start(error, str(folder)) from None


def damaged_start(error: DamagedError, folder: str) -> DamagedError:
    """The error for the user, when MLflow's copy of the checkpoint to start from is damaged."""
    return DamagedError(
        f"In MLflow's files of the checkpoint to start from, {str(error).replace(f'{folder}/', '')}"
        " Name another in train.warm_start or train.resume_from, or run once without it."
    )


def _objection(run: Run, target: Target, name: str) -> str | None:
    """Why the run's rows cannot follow the target's checkpoint, if they cannot."""
    with tempfile.TemporaryDirectory() as folder:
        index = _download_index(run, target, Path(folder))
    return objection_to(index, name, Manifests.of(run.journal.outputs()), run.sources, run.recipe)


def close_abandoned(workspace: Workspace) -> list[str]:
    """End the MLflow runs of flow runs that were killed. Returns those flow runs' ids."""
    closed = []
    for journal in journals(workspace):
        if journal.read().get("state") != "running":
            continue
        with journal.if_idle() as idle:
            if not idle or (record := journal.read())["state"] != "running":
                continue
            # The run may have been deleted, or belong to another tracking server.
            with ignoring("DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
                client, run_id = connect(workspace), record["mlflow_run_id"]
                if client.get_run(run_id).info.status == "RUNNING":
                    client.set_terminated(run_id, "KILLED")
                pages.describe_run(client, record["name"], run_id)
            journal.write(state="killed")
            closed.append(journal.flow_run_id)
    return closed
