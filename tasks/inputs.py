"""The tasks that find and check a run's inputs: its files, the champion, and checkpoints."""

import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial

from clickmill import storage
from clickmill.config.recipe import Recipe
from clickmill.core.errors import UserError
from clickmill.core.findings import Effect, Finding
from clickmill.data.quality.data_checks import enforced, review
from clickmill.data.shards.days import RunDays
from clickmill.data.sources.digests import is_unchanged
from clickmill.data.sources.discovery import find_sources
from clickmill.formats.manifests import Source, from_record
from clickmill.operations.promotion.other_versions import measure_version
from clickmill.operations.registry import artifacts, references, runs, series, versions
from clickmill.operations.registry.client import connect, tag_equals
from clickmill.operations.registry.lineage import LINEAGE, PROFILE
from clickmill.operations.registry.locating import is_in_mlflow
from clickmill.operations.registry.versions import CHAMPION
from clickmill.operations.run import Run, champion_profile, fetch_checkpoint, known_fingerprints
from clickmill.scorer.integrity import encode_record
from clickmill.storage.store import Manifests, Output
from clickmill.storage.workspace import Journal, Workspace
from tasks.base import events_for, notify, retrying_task


@retrying_task
def find_data(journal: Journal, recipe: Recipe, only_ready: bool) -> tuple[Source, ...]:
    """Find the run's files. A retry keeps the first try's files, if checked and unchanged."""
    record = journal.read()
    known = from_record(tuple[Source, ...], record.get("sources", ()))
    if "features" in record.get("outputs", {}) and all(map(is_unchanged, known)):
        return known
    events = events_for("preprocess")
    schedule = recipe.schedule if only_ready and recipe.data.paths else None
    root, repaired = journal.workspace.store.root, {source.path for source in known}
    return find_sources(recipe.data, root, schedule, events, repaired, recipe.columns.past)


@retrying_task
def why_nothing_new(workspace: Workspace, recipe: Recipe, sources: Sequence[Source]) -> str | None:
    """The reason to skip a scheduled run, or None if these files and settings need a run."""
    if not sources:
        sides = ", or its side tables are not" if recipe.data.joins else ""
        return f"No file is ready in {', '.join(recipe.data.paths)}{sides}."
    client = connect(workspace)
    conditions = [tag_equals(runs.SETTLED, each) for each in known_fingerprints(recipe)]
    settled = (run for each in conditions for run in runs.search(client, recipe.name, each))
    if last := next(settled, None):
        try:
            files = artifacts.read_record(client, last.info.run_id, LINEAGE)["files"]
        except UserError:  # Run anyway: the stage store has whatever is finished.
            return None
        if {source.digest for source in sources} <= {file["digest"] for file in files}:
            return f"No file is new since MLflow run {last.info.run_id}."
    return None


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
        if runs.SERIES in tags:  # A retry: its first try has added the point, and sent the event.
            if standing := series.standing(client, run.recipe, series.read(client, name)):
                events.note("degraded", " ".join(standing))
            return
        if same_rows:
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
        clicks=metrics["clicks"],
        logloss=metrics["logloss"],
    )
    events.info(f"The champion, {point.describe()}.")
    points = series.add(client, name, run.mlflow_run_id, point, partial(events.note, "damage"))
    is_newest = series.last_judged(points, run.recipe) == point
    if is_newest and (breaches := " ".join(series.breaches(point, run.recipe))):
        events.note("degraded", breaches)
        notify("model.degraded", name, breaches, **asdict(point))


@retrying_task
def check_data(run: Run, preprocess: Output) -> set[str]:
    """Compare the days with each other and with the champion's. Returns ``Review.judged``."""
    events, champion, unreadable = events_for("checks"), None, None
    try:
        champion = champion_profile(run)
    except UserError as error:
        unreadable = f"The data cannot be compared with the champion's. {error}"
    name, limits, data = run.recipe.name, run.recipe.checks, run.recipe.data
    champion_uris = f"models:/{name}@champion", f"models:/{name}/{run.champion}"
    continued = run.sources if run.recipe.train.warm_start in champion_uris else ()
    scheduled = run.trigger == "schedule"
    found = review(run.journal.store, preprocess.path, limits, champion, scheduled, data, continued)
    run.attach(PROFILE, encode_record(found.record).decode())
    if unreadable:
        # If the run has earlier days, its newest day has still been checked against them.
        effect: Effect = "note" if len(found.record["days"]) > 1 else "hold"
        events.report(enforced(Finding("unchecked data", effect, unreadable), limits))
    events.report_all(found.findings)
    return found.judged


@retrying_task
def find_checkpoints(run: Run) -> Run:
    """Download the recipe's checkpoints from MLflow, and return the run with their folders."""
    events = events_for("checkpoints")
    found = run.journal.read().get("checkpoints", {})
    for setting in runs.STARTED_FROM:
        uri = getattr(run.recipe.train, setting)
        if uri is None or not is_in_mlflow(uri):
            continue
        if setting in found and (found[setting] is None or storage.exists(found[setting])):
            continue
        try:
            found[setting] = fetch_checkpoint(run, setting, uri, events)
        except UserError as error:
            raise UserError(f"train.{setting} = {uri}: {error}") from None
        run.journal.write(checkpoints=found)
    return replace(run, checkpoints=found)
