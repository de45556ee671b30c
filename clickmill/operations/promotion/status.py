"""Whether a nightly model is in good health: its champion, its data and its last runs."""

import heapq
import time
from collections.abc import Iterator
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Run

from clickmill.config.recipe import Recipe
from clickmill.core.errors import UserError
from clickmill.data.sources.discovery import survey
from clickmill.operations.registry import aliases, runs, series, versions
from clickmill.operations.registry.client import every, tag_equals
from clickmill.operations.registry.lineage import iso, read_findings
from clickmill.operations.registry.versions import CHAMPION

#: The tag of a scheduled run whose schedule gave it another name: the name that was deployed.
DEPLOYMENT = "clickmill.deployment"
_BAD_NIGHTS = 3


def status_of(client: MlflowClient | None, recipe: Recipe) -> dict[str, Any]:
    """What ``status --json`` prints. ``client`` is None before the first run has made a store."""
    limits, problems = recipe.schedule, []
    champion = data = last_run = newest_day = None

    number = versions.aliases(client, recipe.name).get(CHAMPION) if client else None
    if client and number:
        # The version's own age: rolling back to an old model does not make it fresh.
        made = versions.get_version(client, recipe.name, number).creation_timestamp / 1000
        champion = {"version": number, **_age(made, limits.max_champion_age_hours)}
    else:
        problems.append(f"{recipe.name} has no champion.")

    try:
        if ready := survey(recipe.data.paths, limits).ready:
            newest = max(ready, key=ready.__getitem__)
            data = {"newest_file": newest, **_age(ready[newest], limits.max_data_age_hours)}
        elif recipe.data.paths or limits.max_data_age_hours:
            problems.append(f"No file is ready in {', '.join(recipe.data.paths) or 'data.paths'}.")
        for join in recipe.data.joins:
            if not survey(join.paths, limits).ready:
                problems.append(f"No file is ready in the side table {', '.join(join.paths)}.")
    except UserError as error:
        problems.append(str(error))

    for what, age in (("champion", champion), ("data", data)):
        if age and age["limit_hours"] and age["age_hours"] > age["limit_hours"]:
            problems.append(
                f"The {what} is {age['age_hours']:.1f} hours old, and "
                f"schedule.max_{what}_age_hours is {age['limit_hours']:g}."
            )
    if client and (last := next(runs.search(client, recipe.name), None)):
        last_run = {
            "mlflow_run_id": last.info.run_id,
            "status": last.info.status,
            "started": iso(last.info.start_time / 1000),
            "findings": [],
        }
        try:
            last_run["findings"] = read_findings(client, last)
        except UserError as error:
            problems.append(str(error))
    if client:
        points = series.read(client, recipe.name)
        problems += series.standing(client, recipe, points) + _bad_nights(client, recipe.name)
        newest_day = vars(points[-1]) | {"time": iso(points[-1].time)} if points else None
    found = {"champion": champion, "newest_day": newest_day, "data": data, "last_run": last_run}
    return {"name": recipe.name, "ok": not problems, "problems": problems, **found}


def _bad_nights(client: MlflowClient, name: str) -> list[str]:
    """A problem if the last scheduled runs since a promotion all failed or were held back."""
    moves = aliases.history(client, name, CHAMPION)
    promoted = max((move.time for move in moves if not move.rollback), default=0)
    nights: dict[str, Run] = {}
    for run in _scheduled_runs(client, name):
        decision = run.data.tags.get(runs.DECISION, "")
        if run.info.status == "RUNNING" or decision.startswith("nothing new"):
            continue
        is_bad = run.info.status != "FINISHED" or decision.startswith("held back")
        if not is_bad or run.info.start_time / 1000 < promoted:
            break
        nights.setdefault(run.data.tags[runs.FLOW_RUN], run)  # A retry may have a run of its own.
        if len(nights) == _BAD_NIGHTS:
            tags = next(iter(nights.values())).data.tags
            cause = tags.get(runs.ERROR) or tags.get(runs.DECISION) or "it was killed"
            return [
                f"{_BAD_NIGHTS} scheduled runs in a row failed or were held back. The last: {cause}"
            ]
    return []


def _scheduled_runs(client: MlflowClient, name: str) -> Iterator[Run]:
    """The scheduled runs of this name, and of its deployment under other names, newest first."""
    others = [each.experiment_id for each in every(client.search_experiments) if each.name != name]
    renamed = every(client.search_runs, others, tag_equals(DEPLOYMENT, name)) if others else ()
    own = runs.search(client, name, tag_equals(runs.TRIGGER, "schedule"))
    return heapq.merge(own, renamed, key=lambda run: -run.info.start_time)


def _age(since: float, limit_hours: float | None) -> dict[str, Any]:
    hours = (time.time() - since) / 3600
    return {"time": iso(since), "age_hours": hours, "limit_hours": limit_hours}
