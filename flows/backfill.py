"""The flow that runs a range of past days, one night after another."""

from dataclasses import replace
from datetime import date
from typing import Any

from prefect import flow, get_run_logger

from clickmill.config.recipe import Recipe
from clickmill.core.errors import ClickmillError
from clickmill.core.events import Events
from clickmill.operations.backfill import Night, Outcome, check_backfill
from clickmill.operations.run import Run
from flows import admission, parse_day
from flows.pipeline import make_model
from tasks.backfill import check_last_day, find_first_night, find_outcome, score_next_day, sum_up
from tasks.base import Watcher
from tasks.findings import collecting
from tasks.inputs import find_data
from tasks.recording import close_record, failure_announced, failure_recorded, open_record


@flow(name="clickmill-backfill", **admission.flow_options("backfill"))
def backfill(
    *, from_day: date, to_day: date, promote: bool = False, recipe: Recipe
) -> dict[str, Any]:
    """Train on a range of days in order, each model going on from the last that passed.

    Args:
        from_day: The newest day that the first model may learn from.
        to_day: The same for the last model.
        promote: Let each new version replace the champion, if it is no worse.
        recipe: Every setting of the runs. Paths must be absolute here.
    """
    recipe = admission.read_form(recipe)
    from_day, to_day = (parse_day(*each) for each in (("from_day", from_day), ("to_day", to_day)))
    with failure_announced(recipe.name):
        ticket = admission.admit(recipe)
        check_backfill(from_day, to_day, recipe)
        with ticket.journal.running():
            whole = open_record(ticket.journal, recipe, (), "backfill", ticket.link)
            get_run_logger().info("MLflow run: %s", whole.link())
            with failure_recorded(whole):
                check_last_day(whole, to_day)
                outcomes: list[Outcome] = []
                night = find_first_night(whole, from_day, promote)
                while night.day <= to_day:
                    with collecting():
                        outcome = _run_night(whole, ticket, night)
                    night = night.followed(outcome.passed)
                    newest = outcome.version or night.previous
                    measured = score_next_day(whole, newest, night.day, len(outcomes))
                    outcomes.append(replace(outcome, next_day=measured))
                result = sum_up(whole, outcomes)
                close_record(whole, None)
        return result


def _run_night(whole: Run, ticket: admission.Ticket, night: Night) -> Outcome:
    events = Events(listener=Watcher("backfill"))
    journal = replace(ticket.journal, day=night.day.isoformat())
    try:
        sources = find_data(journal, night.recipe, only_ready=False)
        tags = night.tags(sources) | {"mlflow.parentRunId": whole.mlflow_run_id}
        if outcome := find_outcome(whole, night.keys(sources), reused=True):
            events.info(f"{night.day} was done by run {outcome.mlflow_run_id}.")
            return outcome
        start = night.recipe.train.warm_start
        events.info(f"{night.day}, {f'going on from {start}' if start else 'from scratch'}:")
        # The turn is held for one night at a time, so that the schedule's runs get theirs.
        with admission.turn(ticket, night.recipe), journal.running():
            run = open_record(
                journal, night.recipe, sources, "backfill", ticket.link, tags, night.previous
            )
            with failure_recorded(run):
                make_model(run, night.promote, "nothing", "register")
                close_record(run, None)
    except ClickmillError as error:
        error.args = (f"The backfill stopped at {night.day}. {error}",)
        raise
    outcome = find_outcome(whole, night.keys(sources), reused=False)
    assert outcome is not None
    return outcome
