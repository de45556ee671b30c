"""The task that stops a run at a broken day."""

import json
from typing import Any

from clickmill import storage
from clickmill.checks.review import FORMAT_VERSION, review
from clickmill.errors import UserError
from clickmill.events import Events
from clickmill.store import Output
from clickmill.tracking import artifacts, references
from tasks.context import Run
from tasks.retries import patient_task
from tasks.watching import Watcher

PROFILE = "data_profile.json"


@patient_task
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
