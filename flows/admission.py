"""Admitting a flow run, before its first task: checking its form, and waiting for its turn."""

import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from datetime import date
from functools import partial
from operator import attrgetter
from typing import Any
from uuid import UUID

from mlflow import MlflowException
from prefect import Flow, get_client, get_run_logger, runtime
from prefect.client.schemas import FlowRun
from prefect.context import FlowRunContext
from prefect.exceptions import ObjectNotFound
from prefect.logging.loggers import flow_run_logger
from prefect.states import Crashed, Failed, State

from clickmill import storage
from clickmill.config.launch import LaunchConfig
from clickmill.config.recipe import Recipe, is_uri, parse_recipe
from clickmill.core.errors import ClickmillError, UserError
from clickmill.core.findings import findings_of
from clickmill.core.urls import without_secrets
from clickmill.operations import environment
from clickmill.operations.promotion.status import DEPLOYMENT
from clickmill.operations.run import Trigger, close_abandoned
from clickmill.storage.workspace import Journal, Workspace
from flows.edits import is_as_deployed
from flows.form import merged
from flows.logs import filter_logs
from tasks.base import notify
from tasks.recording import early_failure_recorded, failure_announced
from tasks.wording import as_shown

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
    #: For its MLflow run.
    tags: dict[str, str] = field(default_factory=dict)

    def failure_counted(self, recipe: Recipe) -> AbstractContextManager[None]:
        """Record a scheduled run that fails in the block, before it has an MLflow run."""
        if self.trigger != "schedule":
            return nullcontext()
        return early_failure_recorded(self.journal, recipe, self.tags)


def flow_options(kind: str = "") -> dict[str, Any]:
    """The ``@flow`` options. Prefect's validation is off, since it ends in a long traceback."""

    def name() -> str:
        flow_run = _flow_run()
        # A name that Prefect made up for a run on request cannot be told from a typed one.
        if flow_run.run_count or (flow_run.deployment_id and not flow_run.auto_scheduled):
            return flow_run.name
        given = runtime.flow_run.parameters.get("recipe")
        if not isinstance(given, Recipe):
            return f"{runtime.deployment.name or kind or 'run'} {date.today()}"
        day = (given.data.as_of or date.today().isoformat())[:10]
        return re.sub(r"[/%&><]", "", " ".join(filter(None, (given.name, kind, day))))

    filter_logs()
    options = {"persist_result": False, "validate_parameters": False}
    return options | {"flow_run_name": name, "on_crashed": [_refuse_unknown_parameters]}


@contextmanager
def reading_form(given: Any, settings: Any) -> Iterator[Recipe]:
    """Yield the run's recipe. If it is refused or the block fails, send ``clickmill.run.failed``.

    ``given`` and ``settings`` are the flow's parameters, which a deployment passes as plain JSON.
    """
    flow_run = _flow_run()
    deployed = _deployed_values(flow_run)
    if isinstance(given, Recipe) and not settings:
        recipe = given
    else:
        values = given.model_dump(mode="json") if isinstance(given, Recipe) else given
        with _refusal_announced(flow_run, deployed), _reworded():
            recipe = merged(deployed, values, settings, flow_run.auto_scheduled)
            if flow_run.deployment_id:
                # A scheduled run may hold the recipe from before the last `deploy`.
                version = flow_run.deployment_version
                own = flow_run.auto_scheduled and is_as_deployed(values, version)
                _check_changes(recipe, parse_recipe(values if own else deployed, "the deployment"))
    with failure_announced(recipe.name), _reworded():
        yield recipe


def admit(recipe: Recipe) -> Admission:
    """Admit the current flow run."""
    flow_run = _flow_run()
    journal = Journal(environment.prepare(), str(flow_run.id))
    if flow_run.deployment_id is None:
        return Admission(journal, "command")
    if not flow_run.auto_scheduled:
        return Admission(journal, "deployment")
    name = _deployed_values(flow_run).get("name", recipe.name)
    return Admission(journal, "schedule", {} if name == recipe.name else {DEPLOYMENT: name})


def _flow_run() -> FlowRun:
    context = FlowRunContext.get()
    assert context is not None
    assert context.flow_run is not None
    return context.flow_run


def _deployed_values(flow_run: FlowRun) -> dict[str, Any]:
    if flow_run.deployment_id is None:
        return {}
    with get_client(sync_client=True) as client:
        return client.read_deployment(flow_run.deployment_id).parameters.get("recipe") or {}


@contextmanager
def _reworded() -> Iterator[None]:
    try:
        yield
    except ClickmillError as error:
        error.args = tuple(as_shown(each) if isinstance(each, str) else each for each in error.args)
        raise


@contextmanager
def _refusal_announced(flow_run: FlowRun, deployed: dict[str, Any]) -> Iterator[None]:
    """Announce a refused form under the deployed name, and count it if it was a schedule's."""
    try:
        yield
    except UserError as error:
        error.args = (without_secrets(str(error)),)  # It may quote what was typed.
        name, run_id = deployed.get("name") or Recipe().name, str(flow_run.id)
        findings = [each.to_json() for each in findings_of(error)]
        notify("run.failed", name, str(error), flow_run_id=run_id, findings=findings)
        if not flow_run.auto_scheduled:
            raise
        with early_failure_recorded(Journal(environment.prepare(), run_id), Recipe(name=name)):
            raise


def _refuse_unknown_parameters(flow: Flow, flow_run: FlowRun, state: State) -> None:
    """Turn a crash into a refusal if Prefect could not call the flow with these parameters."""
    known, given = flow.parameters, flow_run.parameters
    problems = [f"there is no parameter {name!r}" for name in given if name not in known.properties]
    problems += [f"{name} is missing" for name in known.required if name not in given]
    if not problems:
        return
    message = f"In the form: {'; '.join(problems)}. The parameters: {', '.join(known.properties)}."
    flow_run_logger(flow_run, flow).error("%s", message)
    with get_client(sync_client=True) as client:
        client.set_flow_run_state(flow_run.id, Failed(message=message), force=True)
    with suppress(UserError), _refusal_announced(flow_run, _deployed_values(flow_run)):
        raise UserError(message)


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


def _check_changes(recipe: Recipe, deployed: Recipe) -> None:
    check_fixed(recipe, deployed)
    places = recipe.data.all_paths | {
        f"train.{key}": [getattr(recipe.train, key)] for key in ("resume_from", "warm_start")
    }
    for setting, paths in places.items():
        for path in filter(None, paths):
            if not (os.path.isabs(path) or is_uri(path)):
                raise UserError(
                    f"{setting}: a run from the UI has no current folder, so write {path} in full."
                )


def mark_crashed_runs(workspace: Workspace, except_for: str | None = None) -> None:
    """Mark runs that SIGKILL or a reboot ended as crashed, or they would look busy for ever."""
    with get_client(sync_client=True) as client:
        for dead in close_abandoned(workspace):
            with suppress(ObjectNotFound):
                state = client.read_flow_run(UUID(dead)).state
                if dead != except_for and state and (state.is_running() or state.is_cancelling()):
                    crashed: State = Crashed(message="The process died without reporting.")
                    client.set_flow_run_state(UUID(dead), crashed, force=True)
