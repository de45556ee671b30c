"""The tasks that apply a recipe's ``[retention]``, to its outputs and to its history."""

import sqlite3
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import date

import httpx
from prefect import get_run_logger

from clickmill.config.recipe import Recipe
from clickmill.core.resources import describe_bytes
from clickmill.operations.history import Expiry, free_files, spent_journals
from clickmill.operations.registry.client import Denied
from clickmill.operations.registry.gc import SHARED_STORE, Freed, collect, collect_nights
from clickmill.operations.registry.references import alias_of
from clickmill.operations.run import Run
from clickmill.storage.workspace import Journal, Workspace, journals
from tasks.base import events_for, retrying_task
from tasks.prefect_history import free_flow_runs, free_task_runs


def free_history(expiry: Expiry, warn: Callable[[str], None], gone: Container[str]) -> list[Freed]:
    """Free old flow runs, journals and logs. ``gone`` has the outputs that a dry run would free."""
    flow_runs: list[Freed] = []
    spent: list[Journal] = []
    with _warning_for_prefect(warn):
        flow_runs, spent = free_flow_runs(expiry, spent_journals(expiry, gone))
    return flow_runs + free_files(expiry, spent)


@retrying_task
def apply_retention(run: Run) -> None:
    """Free the outputs and the history that this recipe's runs are done with."""
    recipe, freed = run.recipe, []
    if not run.workspace.owns_store:
        _note(SHARED_STORE)
    if run.trigger == "backfill":
        freed = _free_past_nights(run)
    else:
        try:
            freed = collect(run.client, run.workspace, recipe.retention, recipe.name)
        except Denied as error:
            _note(str(error))
        freed += free_history(_expiry(run.workspace, recipe), _note, ())
    _log(freed)


def tidy_history(workspace: Workspace, recipe: Recipe) -> None:
    """Free only old history, if retention is set. It is for a run that has nothing else to do."""
    if recipe.retention.days is not None:
        _log(free_history(_expiry(workspace, recipe), _note, ()))


def tidy_after_failure(run: Run) -> None:
    """Apply retention, if it is set, so that nights that keep failing do not fill the disk.

    The run may have failed before it claimed what it needs. So the last day's work stays, and
    nothing goes if it starts from a checkpoint that no alias protects.
    """
    starts = filter(None, (run.recipe.train.warm_start, run.recipe.train.resume_from))
    if (days := run.recipe.retention.days) is not None and all(map(alias_of, starts)):
        recipe = run.recipe.changed("retention", days=max(days, 1))
        with suppress(Exception):  # The run's own error is the one to report.
            apply_retention.fn(replace(run, recipe=recipe))


def _free_past_nights(run: Run) -> list[Freed]:
    """Apply retention within a backfill, where each night counts as a day."""
    retention, tonight = run.recipe.retention, date.fromisoformat(run.journal.day)
    assert retention.days is not None
    nights = [
        night
        for night in journals(run.workspace)
        if replace(night, day=run.journal.day) == run.journal
        and night.day
        and (tonight - date.fromisoformat(night.day)).days > retention.days
    ]
    if not nights:
        return []
    freed = collect_nights(run.client, retention, run.recipe.name, nights)
    with _warning_for_prefect(_note):
        free_task_runs(run.journal, max(night.read().get("written", 0) for night in nights))
    expiry = _expiry(run.workspace, run.recipe)
    return freed + free_files(expiry, spent_journals(expiry, nights=nights))


def _expiry(workspace: Workspace, recipe: Recipe) -> Expiry:
    return Expiry(workspace, recipe.name, recipe.retention.cutoff())


@contextmanager
def _warning_for_prefect(warn: Callable[[str], None]) -> Iterator[None]:
    try:
        yield
    except (httpx.HTTPError, sqlite3.Error) as error:
        cause = str(error) if isinstance(error, sqlite3.Error) else "the server did not answer"
        if isinstance(error, httpx.HTTPStatusError):
            cause = f"the server answered {error.response.status_code}"
        warn(f"Old runs stay in Prefect, and so do their journals: {cause}.")


def _note(message: str) -> None:
    events_for("retention").note("services", message)


def _log(freed: list[Freed]) -> None:
    size = describe_bytes(sum(item.bytes for item in freed))
    get_run_logger().info("Retention freed %s in %d items.", size, len(freed))
