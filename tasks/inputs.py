"""Resolving whatever moves, once for each flow run: globs, and checkpoints named by URI."""

import json
from collections.abc import Sequence

from prefect import get_run_logger

from clickmill import storage
from clickmill.data.choosing import find_sources
from clickmill.data.sources import Source
from clickmill.errors import UserError
from clickmill.events import Events
from clickmill.operations.readiness import survey
from clickmill.recipe import Recipe
from clickmill.store import fingerprint
from tasks.context import Run
from tasks.journal import Journal
from tasks.retries import patient_task
from tasks.tracking import artifacts, references, runs
from tasks.tracking.client import connect, tag_equals
from tasks.tracking.lineage import LINEAGE
from tasks.tracking.relay import INDEX, index_last
from tasks.watching import Watcher
from tasks.workspace import Workspace

_MOST_NAMED = 10


@patient_task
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


@patient_task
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


def with_local_checkpoints(run: Run, watcher: Watcher) -> Recipe:
    """The recipe with folders in place of MLflow URIs. A retry finds its download in place."""
    local = {}
    for setting, tag in runs.STARTED_FROM.items():
        uri = getattr(run.recipe.train, setting)
        if uri is None or not uri.startswith(("runs:/", "models:/")):
            continue
        shared = storage.join(run.journal.shared_downloads, setting)
        if not storage.exists(storage.join(shared, INDEX)):
            try:
                target = references.resolve(run.client, uri)
                Events(listener=watcher).info(f"Fetching {uri} from run {target.run_id}.")
                run.client.set_tag(run.mlflow_run_id, tag, target.run_id)
                _fetch(run, target, setting, shared)
            except UserError as error:
                raise UserError(f"train.{setting} = {uri}: {error}") from None
        local[setting] = shared
    return run.recipe.model_copy(update={"train": run.recipe.train.model_copy(update=local)})


def _fetch(run: Run, target: references.Target, setting: str, shared: str) -> None:
    folder = run.journal.folder / "downloads" / setting
    storage.remove(str(folder))
    references.download_checkpoint(run.client, target, folder)
    if not (folder / INDEX).is_file():
        raise UserError("that is no whole checkpoint. `clickmill show` lists a run's artifacts.")
    if shared != str(folder):
        for name in index_last(str(folder)):
            storage.copy(str(folder / name), storage.join(shared, name))
        storage.remove(str(folder))
