"""The backfill flow, which replays the nightly run for each of a range of past days."""

from dataclasses import replace
from datetime import date
from typing import Any

from prefect import flow

from clickmill.config.recipe import Recipe
from clickmill.core.errors import ClickmillError
from clickmill.operations.backfill import Night, Outcome, check_backfill
from clickmill.operations.registry import runs
from clickmill.operations.run import Run
from flows import admission, check_choices, parse_day
from flows.pipeline import make_model
from tasks.backfill import check_last_day, find_first_night, find_outcome, score_next_day, sum_up
from tasks.base import collecting, events_for
from tasks.inputs import find_data
from tasks.recording import close_record, recorded


@flow(name="clickmill-backfill", **admission.flow_options("backfill"))
def backfill(
    *,
    from_day: date,
    to_day: date,
    promote: bool = False,
    recipe: Recipe,
    settings: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Train on a range of days in order, each warm-starting from the last model that passed.

    Args:
        from_day: The newest day that the first model may learn from.
        to_day: The newest day that the last model may learn from.
        promote: Let each new version replace the champion, if it is no worse.
        recipe: The runs' settings. In a deployment they are laid over the deployed recipe.
        settings: Changes to the recipe, by their dotted keys.
    """
    with admission.reading_form(recipe, settings) as recipe:
        from_day, to_day = parse_day("from_day", from_day), parse_day("to_day", to_day)
        check_choices(promote, "nothing", "register")
        admitted = admission.admit(recipe)
        check_backfill(from_day, to_day, recipe)
        with admitted.journal.running(), recorded(admitted.journal, recipe, (), "backfill") as run:
            check_last_day(run, to_day)
            outcomes: list[Outcome] = []
            night = find_first_night(run, from_day, promote)
            while night.day <= to_day:
                with collecting():
                    outcome = _run_night(run, admitted, night)
                night = night.followed(outcome.passed)
                newest = outcome.version or night.previous
                measured = score_next_day(run, newest, night.day, len(outcomes))
                outcomes.append(replace(outcome, next_day=measured))
            result = sum_up(run, outcomes)
            close_record(run)
        return result


def _run_night(parent: Run, admitted: admission.Admission, night: Night) -> Outcome:
    recipe, events = night.recipe, events_for("backfill")
    journal = replace(admitted.journal, day=night.day.isoformat())
    try:
        sources = find_data(journal, recipe, only_ready=False)
        tags = night.tags(sources) | {runs.PARENT: parent.mlflow_run_id}
        if outcome := find_outcome(parent, night.keys(sources), reused=True):
            events.info(f"{night.day} was done by run {outcome.mlflow_run_id}.")
            return outcome
        start = recipe.train.warm_start
        events.info(f"{night.day}, {f'warm-starting from {start}' if start else 'from scratch'}:")
        record = recorded(journal, recipe, sources, "backfill", tags=tags, previous=night.previous)
        # The turn is held for one night at a time, so that scheduled runs can go in between.
        with admission.turn(admitted, recipe), journal.running(), record as run:
            make_model(run, night.promote, "nothing", "register")
            close_record(run)
    except ClickmillError as error:
        error.args = (f"The backfill stopped at {night.day}. {error}",)
        raise
    outcome = find_outcome(parent, night.keys(sources), reused=False)
    assert outcome is not None
    return outcome
