"""The task that scores the champion on a run's newest day, before anything is trained."""

import time
from dataclasses import asdict
from functools import partial

from clickmill.core.errors import UserError
from clickmill.data.shards.days import RunDays
from clickmill.operations.promotion.other_versions import measure_version
from clickmill.operations.registry import references, runs, series, versions
from clickmill.operations.registry.aliases import CHAMPION
from clickmill.operations.run import Run
from clickmill.storage.store import Manifests, Output
from tasks.base import events_for, notify, retrying_task


@retrying_task
def watch_champion(run: Run, preprocess: Output) -> None:
    """Add the day's metrics to the champion's series, and report any past the recipe's limits."""
    client, name, number = run.client, run.recipe.name, run.champion
    # A replay of the past says nothing about the version that serves today.
    if number is None or number != versions.aliases(client, name).get(CHAMPION):
        return
    events, tags = events_for("champion"), client.get_run(run.mlflow_run_id).data.tags
    try:
        champion_tags = references.of_version(client, name, number).run.data.tags
        same_rows = all(tags.get(key) == champion_tags.get(key) for key in (runs.DATA, runs.AS_OF))
        if runs.SERIES in tags or same_rows:
            return
        manifests = Manifests({"preprocess": preprocess.path})
        days = RunDays.of(manifests, run.recipe.data, run.sources)
        day = max(days.data.dates, default=None)
        metrics = measure_version(run, number, days.row_set(day))
    except UserError as error:
        events.note("degraded", f"The champion cannot be scored on the newest day: {error}")
        return
    if not metrics["rows"]:
        return
    point = series.Point(
        day=day,
        version=number,
        rows=metrics["rows"],
        auc=metrics["auc"],
        auc_stderr=metrics["auc_stderr"],
        calibration=metrics["calibration"],
        time=time.time(),
        labels=metrics.get("labels", {}),
    )
    events.info(f"The champion, {point.describe()}.")
    points = series.add(client, name, run.mlflow_run_id, point, partial(events.note, "damage"))
    is_newest = series.last_judged(points, run.recipe) == point
    if is_newest and (breaches := " ".join(series.breaches(point, run.recipe))):
        events.note("degraded", breaches)
        notify("model.degraded", name, breaches, **asdict(point))
