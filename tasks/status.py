"""Whether a recipe's champion and data are as fresh as it demands."""

import time
from typing import Any

from mlflow import MlflowClient

from clickmill.errors import UserError
from clickmill.operations.readiness import survey
from clickmill.recipe import Recipe
from clickmill.tracking import registry, runs
from clickmill.tracking.aliases import CHAMPION
from tasks.publishing.lineage import iso


def status_of(client: MlflowClient | None, recipe: Recipe) -> dict[str, Any]:
    """``client`` is None before the first run has made a store."""
    limits, problems = recipe.schedule, []
    champion = data = last_run = None

    number = registry.aliases(client, recipe.name).get(CHAMPION) if client else None
    if client and number:
        # The version's own age: rolling back to an old model does not make it fresh.
        made = registry.get_version(client, recipe.name, number).creation_timestamp / 1000
        champion = {"version": number, **_age(made, limits.max_champion_age_hours)}
    else:
        problems.append(f"{recipe.name} has no champion.")

    try:
        if ready := survey(recipe.data.paths, limits).ready:
            newest = max(ready, key=ready.__getitem__)
            data = {"newest_file": newest, **_age(ready[newest], limits.max_data_age_hours)}
        elif recipe.data.paths or limits.max_data_age_hours:
            problems.append(f"No file is ready in {', '.join(recipe.data.paths) or 'data.paths'}.")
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
        }
    found = {"champion": champion, "data": data, "last_run": last_run}
    return {"name": recipe.name, "ok": not problems, "problems": problems, **found}


def _age(since: float, limit_hours: float | None) -> dict[str, Any]:
    return {
        "time": iso(since),
        "age_hours": (time.time() - since) / 3600,
        "limit_hours": limit_hours,
    }
