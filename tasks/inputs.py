"""Finding a flow run's files, once, and telling whether any of them is new."""

import json
from collections.abc import Sequence

from prefect import get_run_logger

from clickmill.data.choosing import find_sources
from clickmill.data.sources import Source
from clickmill.events import Events
from clickmill.operations.readiness import survey
from clickmill.recipe import Recipe
from clickmill.store import fingerprint
from clickmill.tracking import artifacts, runs
from clickmill.tracking.client import connect, tag_equals
from clickmill.workspace import Workspace
from tasks.journal import Journal
from tasks.publishing.lineage import LINEAGE
from tasks.retries import patient_task
from tasks.watching import Watcher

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
