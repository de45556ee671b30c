"""Admitting a flow run, before its first task: checking its form, and waiting for its turn."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import date
from functools import partial
from operator import attrgetter
from typing import Any
from uuid import UUID

from mlflow import MlflowException
from prefect import get_client, get_run_logger, runtime
from prefect.context import FlowRunContext
from prefect.exceptions import ObjectNotFound
from prefect.states import Crashed, State

from clickmill import storage
from clickmill.config.launch import LaunchConfig
from clickmill.config.recipe import Recipe, is_uri, parse_recipe
from clickmill.core.errors import ClickmillError, UserError
from clickmill.operations import environment
from clickmill.operations.run import Trigger, close_abandoned
from clickmill.storage.workspace import Journal, Workspace

#: Settings that a run from the UI may not change, because they choose code or where it runs, delete
#: other runs' outputs, or belong to the deployment as a whole.
FIXED = (
    *(f"launch.{key}" for key in LaunchConfig.model_fields if key not in LaunchConfig.adjustable),
    "data.dask_address",
    "model.import_path",
    "model.source_code",
    "retention",
    "schedule",
)


@dataclass(frozen=True)
class Admission:
    """An admitted flow run: its journal, and what triggered it."""

    journal: Journal
    trigger: Trigger


def flow_options(kind: str = "") -> dict[str, Any]:
    """The ``@flow`` options. Prefect's validation is off, since it ends in a long traceback."""

    def name() -> str:
        given = runtime.flow_run.parameters.get("recipe")
        values = given.model_dump(mode="json") if isinstance(given, Recipe) else given or {}
        day = str(values.get("data", {}).get("as_of") or date.today())[:10]
        words = " ".join(filter(None, (str(values.get("name", Recipe().name)), kind, day)))
        return re.sub(r"[/%&><]", "", words)

    return {"flow_run_name": name, "persist_result": False, "validate_parameters": False}


def read_form(recipe: Recipe | dict[str, Any]) -> Recipe:
    """Parse the recipe, which a deployment passes as a dict, and filter logs. Call it first."""
    for logger in ("prefect.flow_runs", "prefect.task_runs"):
        logging.getLogger(logger).addFilter(_without_needless_traceback)
        logging.getLogger(logger).addFilter(_without_crash_on_cancel)
    return recipe if isinstance(recipe, Recipe) else parse_recipe(recipe, "the form")


def admit(recipe: Recipe) -> Admission:
    """Admit the current flow run. Raises ``UserError`` if its form has a forbidden value."""
    context = FlowRunContext.get()
    assert context is not None
    assert context.flow_run is not None
    flow_run, workspace = context.flow_run, environment.prepare()
    trigger: Trigger = "command"
    if flow_run.deployment_id is not None and flow_run.auto_scheduled:
        trigger = "schedule"
    elif flow_run.deployment_id is not None:
        trigger = "deployment"
        with get_client(sync_client=True) as client:
            deployed = client.read_deployment(flow_run.deployment_id).parameters
        check_fixed(recipe, parse_recipe(deployed.get("recipe", {}), "the deployment"))
        _check_absolute(recipe)
    return Admission(Journal(workspace, str(flow_run.id)), trigger)


@contextmanager
def turn(admitted: Admission, recipe: Recipe) -> Iterator[bool]:
    """Wait until no other run of the recipe is working, and hold its lock for the block.

    Yields False, without waiting, to a scheduled run if another is waiting already. Runs from the
    command line take no lock. These are the store's locks and not Prefect's concurrency limits,
    whose leases outlive a killed run and can lapse under a live one.
    """
    workspace = admitted.journal.workspace
    with ExitStack() as held:
        if admitted.trigger != "command":
            with ExitStack() as waiting:
                queue = storage.try_lock(workspace.lock(f"waiting-{recipe.name}"))
                if admitted.trigger == "schedule" and not waiting.enter_context(queue):
                    yield False
                    return
                notice = "Another run of this recipe is under way; waiting for it to end."
                announce = partial(get_run_logger().info, notice)
                held.enter_context(storage.lock(workspace.lock(f"turn-{recipe.name}"), announce))
        # If MLflow is unreachable, a later run cleans up. This run's tasks have their own retries.
        with suppress(MlflowException):
            mark_crashed_runs(workspace, except_for=admitted.journal.flow_run_id)
        yield True


def check_fixed(recipe: Recipe, deployed: Recipe) -> None:
    """Raise ``UserError`` if the recipe changes a ``FIXED`` setting of its deployment."""
    for setting in FIXED:
        if attrgetter(setting)(recipe) != attrgetter(setting)(deployed):
            raise UserError(
                f"{setting} cannot be changed for one run. Change it in the recipe file, then "
                "start `clickmill up` or `clickmill deploy` again."
            )


def _check_absolute(recipe: Recipe) -> None:
    data = [*recipe.data.paths, *recipe.data.val_paths, *recipe.data.test_paths]
    for path in filter(None, [*data, recipe.train.resume_from, recipe.train.warm_start]):
        if not (os.path.isabs(path) or is_uri(path)):
            raise UserError(f"A run from the UI has no current folder, so write {path} in full.")


def mark_crashed_runs(workspace: Workspace, except_for: str | None = None) -> None:
    """Mark runs that SIGKILL or a reboot ended as crashed, or they would look busy for ever."""
    with get_client(sync_client=True) as client:
        for dead in close_abandoned(workspace):
            with suppress(ObjectNotFound):
                state = client.read_flow_run(UUID(dead)).state
                if dead != except_for and state and (state.is_running() or state.is_cancelling()):
                    crashed: State = Crashed(message="The process died without reporting.")
                    client.set_flow_run_state(UUID(dead), crashed, force=True)


def _without_needless_traceback(record: logging.LogRecord) -> bool:
    if record.exc_info and isinstance(record.exc_info[1], ClickmillError):
        record.exc_info = None
    return True


def _without_crash_on_cancel(record: logging.LogRecord) -> bool:
    """Prefect ends a cancelled run with SIGTERM, which its engine then reports as a crash."""
    if not re.match("Crash detected|Finished in state Crashed", record.getMessage()):
        return True
    with suppress(Exception), get_client(sync_client=True) as client:
        state = client.read_flow_run(UUID(str(getattr(record, "flow_run_id", "")))).state
        return not (state and (state.is_cancelling() or state.is_cancelled()))
    return True
