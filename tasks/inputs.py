"""The tasks that settle a run's inputs: its files, their checks, and checkpoints to start from."""

import json
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from prefect import get_run_logger

from clickmill import storage
from clickmill.checkpoints.index import INDEX_FILE, read_index
from clickmill.config.recipe import Recipe
from clickmill.core.errors import UserError
from clickmill.core.events import Events
from clickmill.core.hashing import fingerprint
from clickmill.core.manifests import Source
from clickmill.dataset.checks import FORMAT_VERSION, review
from clickmill.ingest.discovery import find_sources, survey
from clickmill.registry import artifacts, references, runs
from clickmill.registry.client import connect, tag_equals
from clickmill.registry.lineage import LINEAGE
from clickmill.registry.locating import is_in_mlflow
from clickmill.registry.references import Target
from clickmill.registry.relay import index_last
from clickmill.runtime.run import Run
from clickmill.storage.store import Output
from clickmill.storage.workspace import Journal, Workspace
from tasks.base import Watcher, retrying_task

_MOST_NAMED = 10

PROFILE = "data_profile.json"


@retrying_task
def find_data(journal: Journal, recipe: Recipe, only_ready: bool) -> tuple[Source, ...]:
    if known := journal.read().get("sources"):
        return tuple(Source(**source) for source in known)
    root, warn = journal.workspace.store.root, Events(listener=Watcher("preprocess")).warn
    if not (only_ready and recipe.data.paths):
        return find_sources(recipe.data, root, warn=warn)
    found = survey(recipe.data.paths, recipe.schedule)
    for path, reason in list(found.left_out.items())[:_MOST_NAMED]:
        get_run_logger().info("Leaving out %s: %s.", path, reason)
    if len(found.left_out) > _MOST_NAMED:
        get_run_logger().info("In all, %d files are left out.", len(found.left_out))
    return find_sources(recipe.data, root, list(found.ready), warn)


@retrying_task
def why_nothing_new(workspace: Workspace, recipe: Recipe, sources: Sequence[Source]) -> str | None:
    """None if these files and settings still need a model and a decision about it."""
    if not sources:
        return f"No file is ready in {', '.join(recipe.data.paths)}."
    client = connect(workspace)
    same_settings = tag_equals(runs.SETTLED, settings_fingerprint(recipe))
    if last := next(runs.search(client, recipe.name, same_settings), None):
        files = json.loads(artifacts.read(client, last.info.run_id, LINEAGE))["files"]
        if {source.digest for source in sources} <= {file["digest"] for file in files}:
            return f"No file is new since MLflow run {last.info.run_id}."
    return None


def settings_fingerprint(recipe: Recipe) -> str:
    sections = ("data", "features", "model", "train", "quantize", "export", "promotion")
    # warm_start enters as written: a new champion is no reason to train on the same rows again.
    keyed = [getattr(recipe, section).keyed() for section in sections]
    return fingerprint([recipe.seed, recipe.train.warm_start, keyed])


@retrying_task
def check_data(run: Run, preprocess: Output) -> None:
    events = Events(listener=Watcher("checks"))
    champion = _champion_record(run, events)
    scheduled = run.trigger == "schedule"
    found = review(run.workspace.store, preprocess.path, run.recipe.checks, champion, scheduled)
    location = str(run.journal.folder / PROFILE)
    storage.write_bytes(location, json.dumps(found.record).encode())
    run.client.log_artifact(run.mlflow_run_id, location)
    for warning in found.warnings:
        events.warn(warning)
    if found.error:
        raise UserError(found.error)


def _champion_record(run: Run, events: Events) -> dict[str, Any] | None:
    if run.champion is None:
        return None
    try:
        target = references.of_version(run.client, run.recipe.name, run.champion)
        record = json.loads(artifacts.read(run.client, target.run_id, PROFILE))
        if record["format_version"] > FORMAT_VERSION:
            raise UserError("A later release wrote its profile.")
    except UserError as error:
        events.warn(f"The data cannot be compared with the champion's. {error}")
        return None
    return record


@retrying_task
def find_checkpoints(run: Run) -> Run:
    events = Events(listener=Watcher("checkpoints"))
    found = run.journal.read().get("checkpoints", {})
    for setting, tag in runs.STARTED_FROM.items():
        uri = getattr(run.recipe.train, setting)
        if uri is None or not is_in_mlflow(uri):
            continue
        if setting in found and (found[setting] is None or storage.exists(found[setting])):
            continue
        try:
            if setting == "warm_start":
                target = _warm_start(run, uri, events)
            else:
                target = references.resolve(run.client, uri)
            found[setting] = None
            if target:
                events.info(f"train.{setting} is the checkpoint of run {target.run_id}.")
                run.client.set_tag(run.mlflow_run_id, tag, target.run_id)
                found[setting] = _fetch(run, target, setting)
        except UserError as error:
            raise UserError(f"train.{setting} = {uri}: {error}") from None
        run.journal.write(checkpoints=found)
    return replace(run, checkpoints=found)


def _warm_start(run: Run, uri: str, events: Events) -> Target | None:
    """The named checkpoint, or else its newest ancestor that learnt from no corrected file."""
    if uri == f"models:/{run.recipe.name}@champion":
        if run.champion is None:
            events.info("There is no champion to start from yet, so training starts from scratch.")
            return None
        uri = f"models:/{run.recipe.name}/{run.champion}"
    target = references.resolve(run.client, uri)
    if not (corrected := _corrected(run, target)):
        return target
    news = f"{corrected[0]} has been corrected since {uri} learnt from it"
    visited, tag = {target.run_id}, runs.STARTED_FROM["warm_start"]
    while (parent := target.run.data.tags.get(tag)) and parent not in visited:
        visited.add(parent)
        try:
            target = references.resolve(run.client, parent)
            if not _corrected(run, target):
                events.warn(f"{news}, so training starts from its ancestor, run {parent}.")
                return target
        except UserError:
            # Its checkpoint was freed, but an older one may have been kept.
            continue
    events.warn(f"{news}, and no unaffected ancestor is left, so training starts from scratch.")
    return None


def _corrected(run: Run, target: Target) -> list[str]:
    from clickmill.checkpoints.index import corrected_files

    held_by, path = references.checkpoint_place(run.client, target)
    with tempfile.TemporaryDirectory() as folder:
        artifacts.download(run.client, held_by, f"{path}/{INDEX_FILE}", Path(folder, INDEX_FILE))
        return corrected_files(read_index(folder), run.sources)


def _fetch(run: Run, target: Target, setting: str) -> str:
    folder = run.journal.folder / "downloads" / setting
    shared = storage.join(run.journal.shared_downloads, setting)
    storage.remove(str(folder))
    references.download_checkpoint(run.client, target, folder)
    if not (folder / INDEX_FILE).is_file():
        raise UserError("that is no whole checkpoint. `clickmill show` lists a run's artifacts.")
    if shared != str(folder):
        for name in index_last(str(folder)):
            storage.copy(str(folder / name), storage.join(shared, name))
        storage.remove(str(folder))
    return shared
