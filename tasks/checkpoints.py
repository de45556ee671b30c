"""Fetching the checkpoints that a recipe names by MLflow URI, once for each flow run."""

import tempfile
from dataclasses import replace
from pathlib import Path

from clickmill import storage
from clickmill.checkpoints.index import INDEX_FILE, read_index
from clickmill.errors import UserError
from clickmill.events import Events
from clickmill.locating import is_in_mlflow
from clickmill.tracking import artifacts, references, runs
from clickmill.tracking.references import Target
from tasks.context import Run
from tasks.publishing.relay import index_last
from tasks.retries import patient_task
from tasks.watching import Watcher


@patient_task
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
    from clickmill.features.history import corrected_files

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
