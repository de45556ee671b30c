"""A recipe as Prefect deployments: one each for its runs, its backfills and its sweeps."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any
from uuid import UUID

import httpx
from prefect import Flow, get_client
from prefect.client.schemas.actions import DeploymentUpdate
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import WorkPool
from prefect.client.schemas.schedules import CronSchedule
from prefect.client.schemas.sorting import FlowRunSort
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.settings import get_current_settings
from prefect.states import Cancelled, State
from prefect.types.entrypoint import EntrypointType
from pydantic import ValidationError

from clickmill.config.recipe import Recipe
from clickmill.core.errors import ClickmillError, UserError
from clickmill.operations import environment
from clickmill.storage.workspace import Workspace, without_password
from flows.backfill import backfill
from flows.edits import undone_edits, version_of
from flows.form import form_schema
from flows.pipeline import pipeline
from flows.sweep import sweep
from tasks.recording import ui_address

#: The settings with a field in every form, and those that a sweep searches instead.
_SHARED_FIELDS = ("data.last_days", "train.epochs")
_RATES = ("train.table_lr", "train.dense_lr")


def deploy_recipe(
    recipe: Recipe,
    register: Callable[[RunnerDeployment], Any],
    warn: Callable[[str], None],
    **options: Any,
) -> list[UUID]:
    """Register the recipe's pipeline, backfill and sweep deployments, and return their ids.

    ``warn`` is told of each edit in Prefect that this undoes.
    """
    name, schedule = recipe.name, schedule_of(recipe)

    def deploy(flow: Flow, suffix: str, fields: Sequence[str], **own: Any) -> UUID:
        deployment = RunnerDeployment.from_flow(
            flow,
            name + suffix,
            version=version_of(recipe),
            parameters=_parameters(flow, recipe),
            # The flow checks its form. A refusal by Prefect would leave no run and no event.
            enforce_parameter_schema=False,
            # Flows are imported from the installed package, never from a user's folder.
            entrypoint_type=EntrypointType.MODULE_PATH,
            **own,
            **options,
        )
        with get_client(sync_client=True) as client:
            before = None
            with suppress(ObjectNotFound):
                before = client.read_deployment_by_name(deployment.full_name)
                # Prefect would keep these, or refuse to replace them.
                for old in before.schedules:
                    if old.slug or not deployment.schedules:
                        client.delete_deployment_schedule(before.id, old.id)
            deployment_id = register(deployment)
            form = form_schema(flow, recipe, fields).model_dump_for_openapi()
            client.update_deployment(deployment_id, DeploymentUpdate(parameter_openapi_schema=form))
            after = client.read_deployment(deployment_id)
        if before and (edits := undone_edits(before, after, has_schedule=flow is pipeline)):
            warn(
                f"the recipe file undoes what was edited in Prefect's deployment {after.name}: "
                f"{'; '.join(edits)}. To keep a change, make it in the file."
            )
        return deployment_id

    return [
        deploy(
            pipeline,
            "",
            ("data.as_of", *_SHARED_FIELDS, *_RATES),
            description=f"Turns click logs into a new version of the model `{name}`.",
            schedules=[] if schedule is None else [schedule],
        ),
        deploy(
            backfill,
            "-backfill",
            (*_SHARED_FIELDS, *_RATES),
            description=f"Trains `{name}` on a range of past days, one after another.",
        ),
        deploy(
            sweep,
            "-sweep",
            ("data.as_of", *_SHARED_FIELDS),
            description=f"Searches for better settings of `{name}`, and registers nothing.",
        ),
    ]


def _parameters(flow: Flow, recipe: Recipe) -> dict[str, Any]:
    """The flow's defaults, and the recipe. A required parameter is None, which is refused."""
    defaults = {name: each.get("default") for name, each in flow.parameters.properties.items()}
    return defaults | {"recipe": recipe.model_dump(mode="json"), "settings": {}}


def schedule_of(recipe: Recipe) -> CronSchedule | None:
    """The recipe's cron schedule, if it has one. Raises ``UserError`` if it cannot work."""
    if (cron := recipe.schedule.cron) is None:
        return None
    if not recipe.data.paths:
        raise UserError(f"The recipe {recipe.name} has a schedule but no data. Set data.paths.")
    try:
        return CronSchedule(cron=cron, timezone=recipe.schedule.timezone)
    except ValidationError:
        raise UserError(
            f"In the recipe {recipe.name}: schedule.cron: {cron!r} is no cron expression. Write "
            'minute, hour, day, month and weekday, such as "30 2 * * *" for 02:30 each day.'
        ) from None


def deploy_to_pool(
    workspace: Workspace, recipe: Recipe, pool: str, image: str | None, warn: Callable[[str], None]
) -> dict[str, str]:
    """Register the recipe for a pool's workers. Returns what ``deploy --json`` prints."""
    variables = environment.ALWAYS | {"CLICKMILL_WORKDIR": str(workspace.root)}
    if links := os.environ.get("CLICKMILL_MLFLOW_UI_URL"):
        variables["CLICKMILL_MLFLOW_UI_URL"] = without_password(links)
    if not workspace.owns_store:
        variables["CLICKMILL_STORE"] = workspace.store.root
    # Everyone can see job variables, so an address with a password must be set on the worker.
    if (uri := os.environ.get("MLFLOW_TRACKING_URI")) and uri == without_password(uri):
        variables["MLFLOW_TRACKING_URI"] = uri
    schedule_of(recipe)
    check_prefect()
    with get_client(sync_client=True) as client:
        pools = {known.name: known for known in client.read_work_pools()}
    if pool not in pools:
        raise UserError(
            f"There is no work pool {pool!r} (the pools: {', '.join(pools) or 'none'}). Make one "
            "with `prefect work-pool create NAME --type process`."
        )
    container = _container_variables(pools[pool], workspace, image or recipe.launch.image)
    options = {"work_pool_name": pool, "job_variables": {"env": variables} | container}
    runs, backfills, sweeps = deploy_recipe(recipe, lambda each: each.apply(), warn, **options)
    return {
        "deployment": f"{pipeline.name}/{recipe.name}",
        "id": str(runs),
        "url": deployment_link(workspace, runs),
        "backfill_url": deployment_link(workspace, backfills),
        "sweep_url": deployment_link(workspace, sweeps),
        "workdir": str(workspace.root),
    }


def _container_variables(pool: WorkPool, workspace: Workspace, image: str | None) -> dict[str, str]:
    """The job variables of a pool that starts containers. Prefect's own image has no clickmill."""
    offered = pool.base_job_template.get("variables", {}).get("properties", {})
    if "image" not in offered:
        return {}
    if not (image := image or offered["image"].get("default")):
        raise UserError(
            f"The pool {pool.name} starts containers, and names no image. Give one that holds "
            "clickmill with --image."
        )
    job = str(pool.base_job_template.get("job_configuration"))
    mounts = offered.get("volumes", {}).get("default") or "volumeMounts" in job
    if not mounts and (workspace.owns_store or workspace.is_embedded):
        raise UserError(
            f"The containers of the pool {pool.name} mount nothing, so each run would lose its "
            f"stages and versions. Mount {workspace.root} in the pool's job template, or set both "
            "CLICKMILL_STORE and MLFLOW_TRACKING_URI."
        )
    return {"image": image}


def deployment_link(workspace: Workspace, deployment_id: UUID) -> str:
    return f"{ui_address(workspace)}/deployments/deployment/{deployment_id}"


def collapse_missed_runs(deployment_id: UUID, redeployed: Recipe | None = None) -> int:
    """Cancel all overdue scheduled runs but the newest. Returns how many were overdue.

    The newest gets the ``redeployed`` recipe, or is cancelled too if that has no schedule.
    """
    conditions = {
        "deployment_id": {"any_": [deployment_id]},
        "state": {"type": {"any_": ["SCHEDULED"]}},
        "expected_start_time": {"before_": datetime.now(UTC)},
    }
    due, order = FlowRunFilter.model_validate(conditions), FlowRunSort.EXPECTED_START_TIME_DESC
    with get_client(sync_client=True) as client:
        found = client.read_flow_runs(flow_run_filter=due, sort=order)
        missed = [run for run in found if run.auto_scheduled and run.run_count == 0]
        for index, run in enumerate(missed):
            if index or (redeployed and not redeployed.schedule.cron):
                state: State = Cancelled(name="Collapsed", message="A later run replaces this one.")
                client.set_flow_run_state(run.id, state, force=True)
            elif redeployed:
                client.update_flow_run(run.id, parameters=_parameters(pipeline, redeployed))
    return len(missed)


def check_prefect() -> None:
    """Raise an error with advice unless the configured Prefect server answers."""
    address = without_password(str(get_current_settings().api.url))
    try:
        with get_client(sync_client=True) as client:
            client.read_flows(limit=1)
    except (httpx.HTTPError, httpx.InvalidURL, RuntimeError, ValueError) as error:
        status = error.response.status_code if isinstance(error, httpx.HTTPStatusError) else None
        if status in (401, 403) and environment.is_prefect_cloud(address):
            raise UserError(
                "Prefect Cloud refuses this key. Set PREFECT_API_KEY, or run `prefect cloud login`."
            ) from None
        if status in (401, 403):
            raise UserError(
                f"The Prefect server at {address} wants a password. Set PREFECT_API_AUTH_STRING."
            ) from None
        raise ClickmillError(
            f"No Prefect server answers at {address}. Start it, or correct or unset "
            "PREFECT_API_URL, which ends in /api."
        ) from None
