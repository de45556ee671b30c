"""The Prefect runners of ``clickmill up``, which execute the recipes' flow runs."""

import asyncio
import signal
from collections.abc import Sequence
from contextlib import suppress

import httpx
from prefect.deployments.runner import RunnerDeployment
from prefect.runner import Runner

from clickmill.config.recipe import Recipe
from clickmill.core.errors import ClickmillError
from clickmill.operations.registry.client import connect
from clickmill.operations.registry.runs import experiment_id
from clickmill.storage.workspace import Workspace
from clickmill_cli.servers import Server
from clickmill_cli.terminal import Terminal
from flows.admission import mark_crashed_runs
from flows.deployments import collapse_missed_runs, deploy_recipe, deployment_link
from flows.pipeline import pipeline
from tasks.recording import ui_address

_COLLAPSE_SECONDS = 10


def run_recipes(terminal: Terminal, recipes: Sequence[Recipe], started: Sequence[Server]) -> None:
    """Deploy the recipes, and execute their runs until a signal comes or a server dies."""
    workspace = terminal.workspace
    mark_crashed_runs(workspace)
    # For each recipe, one run works and one waits. Each is a process that takes seconds to start,
    # so without a limit a frequent schedule would starve its own training.
    limit = 2 * max(len(recipes), 1)
    # Backfills and sweeps take hours, so they have a runner of their own and delay no nightly run.
    # Schedules stay active while the runners are down, so that a missed run is made up for later.
    runners = nightly, on_request = [
        Runner(name, query_seconds=2, prefetch_seconds=0, limit=limit, pause_on_shutdown=False)
        for name in ("clickmill", "clickmill-experiments")
    ]
    links = {
        "Prefect": f"{ui_address(workspace)}/runs",
        "MLflow": workspace.mlflow_link(_runs_page(workspace, recipes)),
        "Models": workspace.mlflow_link("models"),
    }

    def register(deployment: RunnerDeployment) -> object:
        # Clearing the pool takes the deployment back from one that `clickmill deploy` gave it to.
        deployment.work_pool_name = deployment.work_queue_name = None
        runner = nightly if deployment.flow_name == pipeline.name else on_request
        return runner.add_deployment(deployment)

    served = []
    for recipe in recipes:
        deployment_id, backfills, sweeps = deploy_recipe(recipe, register, terminal.warn)
        served.append(deployment_id)
        if missed := collapse_missed_runs(deployment_id, recipe):
            terminal.say(
                f"{recipe.name} missed {missed} scheduled runs; one run makes up for them."
            )
        links[f"Recipe {recipe.name}"] = deployment_link(workspace, deployment_id)
        links[f"Backfill {recipe.name}"] = deployment_link(workspace, backfills)
        links[f"Sweep {recipe.name}"] = deployment_link(workspace, sweeps)

    async def collapse_backlog() -> None:
        while True:
            await asyncio.sleep(_COLLAPSE_SECONDS)
            for deployment_id in served if not nightly.has_slots_available() else []:
                with suppress(httpx.HTTPError):
                    await asyncio.to_thread(collapse_missed_runs, deployment_id)

    async def supervise() -> None:
        polling = []
        for runner in runners:
            polling.append(asyncio.create_task(runner.start()))
            while not polling[-1].done() and not runner.started:
                await asyncio.sleep(0.05)
        stopping = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                asyncio.get_running_loop().add_signal_handler(number, stopping.set)
        collapsing = asyncio.create_task(collapse_backlog())
        terminal.print_fields(links | {"Logs": str(workspace.root / "logs")})
        terminal.print("Ready. Ctrl-C stops everything.")
        dead: list[Server] = []
        while not (any(each.done() for each in polling) or stopping.is_set() or dead):
            await asyncio.sleep(0.2)
            dead = [server for server in started if server.process.poll() is not None]
        collapsing.cancel()
        await asyncio.gather(*(runner.astop() for runner in runners if runner.started))
        await asyncio.gather(*polling)
        if dead and not stopping.is_set():
            raise ClickmillError(f"The {dead[0].title} server stopped. See {dead[0].log}.")

    asyncio.run(supervise())


def _runs_page(workspace: Workspace, recipes: Sequence[Recipe]) -> str:
    """The runs of the first recipe, or else those of the experiment that was created last."""
    client = connect(workspace)
    if recipes:
        return f"experiments/{experiment_id(client, workspace, recipes[0].name)}/runs"
    newest = client.search_experiments(max_results=1, order_by=["creation_time DESC"])
    return f"experiments/{newest[0].experiment_id}/runs" if newest else "experiments"
