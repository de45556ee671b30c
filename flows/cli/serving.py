"""The commands that run recipes unattended: up and deploy."""

from typing import Annotated

import typer

from flows.cli.options import Data, Json, Settings, Workdir


def up(
    recipes: Annotated[
        list[str] | None, typer.Argument(metavar="[RECIPE]...", help="The recipes to serve.")
    ] = None,
    prefect_port: Annotated[int, typer.Option(min=0, max=65535, metavar="N")] = 4200,
    mlflow_port: Annotated[int, typer.Option(min=0, max=65535, metavar="N")] = 5000,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Beyond loopback, both servers need passwords.")
    ] = "127.0.0.1",
    workdir: Workdir = None,
) -> None:
    """Start Prefect and MLflow, and run recipes on their schedules."""
    from clickmill.recipe import load_recipe
    from flows.cli.terminal import session
    from flows.serving import serve

    with session(workdir, logged=True) as terminal:

        def announce(links: dict[str, str]) -> None:
            terminal.print_fields(links | {"Logs": str(terminal.workspace.root / "logs")})
            terminal.print("Ready. Ctrl-C stops everything.")

        loaded = [load_recipe(recipe) for recipe in recipes or []]
        ports = {"prefect": prefect_port, "mlflow": mlflow_port}
        serve(terminal.workspace, loaded, host, ports, terminal.say, announce)
        terminal.say("Stopped.")


def deploy(
    recipe: Annotated[str, typer.Argument(metavar="RECIPE", help="A TOML file.")],
    pool: Annotated[str, typer.Option(metavar="NAME", help="An existing Prefect work pool.")],
    data: Data = None,
    settings: Settings = None,
    as_json: Json = False,
    workdir: Workdir = None,
) -> None:
    """Register a recipe with an existing Prefect server and work pool."""
    from clickmill.recipe import load_recipe
    from flows.cli.terminal import session
    from flows.prefect_access import join_running_prefect

    with session(workdir) as terminal:
        loaded = load_recipe(recipe, data or [], settings or [])
        join_running_prefect(terminal.workspace)
        from flows.deployments import deploy_to_pool

        made = deploy_to_pool(terminal.workspace, loaded, pool)
        if as_json:
            terminal.print_json(made)
        else:
            terminal.print(f"Deployed {made['deployment']} to the pool {pool}: {made['url']}")
            terminal.print(f"Its runs will use the work folder {made['workdir']}.")
