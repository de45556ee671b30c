"""The backfill's own tasks, which run before, between and after its nights."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from datetime import date
from typing import Any

from clickmill.core.errors import UserError
from clickmill.data.shards.days import RunDays
from clickmill.data.sources.discovery import find_sources
from clickmill.metrics.counts import Metrics
from clickmill.operations import backfill
from clickmill.operations.backfill import Outcome
from clickmill.operations.promotion.other_versions import measure_version
from clickmill.operations.registry import runs
from clickmill.operations.repair import with_repair
from clickmill.operations.result import backfill_table, result_header
from clickmill.operations.run import Run
from clickmill.storage.store import Manifests
from tasks.base import events_for, retrying_task
from tasks.recording import post_table
from tasks.stages import execute_stage

_CHART = "backfill.svg"
find_first_night = retrying_task(backfill.find_first_night)
find_outcome = retrying_task(backfill.find_outcome)


@retrying_task
def check_last_day(run: Run, last: date) -> None:
    """Refuse a last day that has no rows, before any night is trained."""
    past, events = _in_hindsight(run, last), events_for("store")
    days = with_repair(past, lambda: _days(past).data.dates, events)
    if not days:
        raise UserError(
            f"No row is dated {last} or earlier. Check the range; and set data.time, or put the "
            "dates into the files' paths."
        )
    if days[-1] < last.isoformat():
        raise UserError(f"There are no rows of {last}. The last day before it is {days[-1]}.")


@retrying_task
def score_next_day(run: Run, version: int | None, day: date, step: int) -> Metrics | None:
    """Measure a version on the day after its own, and add that to the backfill's series."""
    if not version or backfill.is_under_way(day, run.recipe, run.recipe.data.label_delay_hours):
        return None
    past = _in_hindsight(run, day)

    def score() -> Metrics | None:
        days = _days(past)
        if day.isoformat() not in days.data.dates:
            return None
        return measure_version(past, version, days.row_set(day.isoformat()))

    if (metrics := with_repair(past, score, events_for("store"))) is None:
        return None
    figures = {"next_day_auc": metrics["auc"], "next_day_calibration": metrics["calibration"]}
    runs.log_metrics(run.client, run.mlflow_run_id, figures, step)
    return metrics if metrics["rows"] else None


@retrying_task
def sum_up(run: Run, outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """Chart the nights, and show them in Prefect. Returns what ``backfill --json`` prints."""
    from clickmill.operations.report.charts import draw_days

    scored = {o.day: o.next_day for o in outcomes if o.next_day and o.next_day["auc"] is not None}
    aucs = [metrics["auc"] or 0 for metrics in scored.values()]
    mean = sum(aucs) / len(aucs) if aucs else None
    run.log_metrics("mean_next_day", {"auc": mean})
    decision = f"backfilled {outcomes[0].day} to {outcomes[-1].day}"
    if mean is not None:
        decision += f", with a mean next-day AUC of {mean:.4f}"
    runs.set_tags(run.client, run.mlflow_run_id, {runs.DECISION: decision})
    if scored:
        run.attach(_CHART, draw_days(scored))
    result = result_header(run) | {
        "flow_run_id": run.journal.flow_run_id,
        "days": [*map(asdict, outcomes)],
        "mean_next_day_auc": mean,
        "chart": str(run.journal.folder / _CHART) if scored else None,
    }
    links = [f"[Open the backfill in MLflow]({run.link()})"]
    if scored:
        links.append(f"[Open the chart]({run.link(f'/artifacts/{_CHART}')})")
    post_table(run, "summary", [" · ".join(links)], backfill_table(result))
    return result


def _in_hindsight(run: Run, day: date) -> Run:
    """The run with the recipe and the files of a past day."""
    recipe = backfill.in_hindsight(run.recipe, day)
    sources = find_sources(recipe.data, run.workspace.store.root, past=recipe.columns.past)
    return replace(run, recipe=recipe, sources=sources)


def _days(run: Run) -> RunDays:
    """Parse the run's files, and return their days. The next night reuses the shards."""
    output = execute_stage(run, "preprocess", {}, False, lambda event: None)
    return RunDays.of(Manifests({"preprocess": output.path}), run.recipe.data, run.sources)
