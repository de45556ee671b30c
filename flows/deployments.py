"""A recipe as Prefect deployments: one each for its runs, its backfills and its sweeps."""

import os
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import WorkPool
from prefect.client.schemas.schedules import CronSchedule
from prefect.client.schemas.sorting import FlowRunSort
from prefect.deployments.runner import RunnerDeployment
from prefect.settings import get_current_settings
from prefect.states import Cancelled, State
from prefect.types.entrypoint import EntrypointType
from pydantic import ValidationError

from clickmill import __version__
from clickmill.config.recipe import Recipe
from clickmill.core.errors import ClickmillError, UserError
from clickmill.operations import environment
from clickmill.storage.workspace import Workspace, without_password
from flows.backfill import backfill
from flows.pipeline import pipeline
from flows.sweep import sweep
from tasks.recording import ui_address


def deploy_recipe(
    recipe: Recipe, register: Callable[[RunnerDeployment], Any], **options: Any
) -> list[UUID]:
    """Register the recipe's pipeline, backfill and sweep deployments, and return their ids."""
    name, values, schedule = recipe.name, recipe.model_dump(mode="json"), schedule_of(recipe)
    deploy = partial(
        RunnerDeployment.from_flow,
        version=__version__,
        # Flows are imported from the installed package, never from a user's folder.
        entrypoint_type=EntrypointType.MODULE_PATH,
        **options,
    )
    deployments = [
        deploy(
            flow=pipeline,
            name=name,
            description=f"Turns click logs into a new version of the model `{name}`.",
            parameters=_pipeline_parameters(recipe),
            schedules=[] if schedule is None else [schedule],
        ),
        deploy(
            flow=backfill,
            name=f"{name}-backfill",
            description=f"Trains `{name}` on a range of past days, one after another.",
            parameters={"recipe": values, "promote": False},
        ),
        deploy(
            flow=sweep,
            name=f"{name}-sweep",
            description=f"Searches for better settings of `{name}`, and registers nothing.",
            parameters={"recipe": values, "trials": 20, "parallel": 1},
        ),
    ]
    ids = [register(each) for each in deployments]
    if schedule is None:  # Redeploying without a schedule keeps the old one.
        with get_client(sync_client=True) as client:
            for old in client.read_deployment_schedules(ids[0]):
                client.delete_deployment_schedule(ids[0], old.id)
    return ids


def _pipeline_parameters(recipe: Recipe) -> dict[str, Any]:
    values = recipe.model_dump(mode="json")
    return {"recipe": values, "promote": False, "redo": "nothing", "until": "register"}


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
    workspace: Workspace, recipe: Recipe, pool: str, image: str | None = None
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
    runs, backfills, sweeps = deploy_recipe(recipe, lambda each: each.apply(), **options)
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


def collapse_missed_runs(deployment_id: UUID, recipe: Recipe) -> int:
    """Cancel all overdue scheduled runs but the newest. Returns how many were overdue."""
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
            if index == 0 and recipe.schedule.cron:
                client.update_flow_run(run.id, parameters=_pipeline_parameters(recipe))
            else:
                state: State = Cancelled(name="Collapsed", message="A later run replaces this one.")
                client.set_flow_run_state(run.id, state, force=True)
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
