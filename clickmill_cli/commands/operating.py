"""The commands for unattended running: up, deploy, status, promote and rollback."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from clickmill.core.errors import ClickmillError, UserError
from clickmill_cli.commands import Data, Json, RecipeName, Settings, Workdir, recipe_from
from clickmill_cli.commands.lookup import local_time
from clickmill_cli.commands.predicting import show_comparison
from clickmill_cli.terminal import Terminal, session

if TYPE_CHECKING:
    from clickmill.operations.registry.versions import Move

_Reason = Annotated[str, Option(metavar="TEXT", help="Why, for the log of alias moves.")]


def up(
    recipes: Annotated[
        list[str] | None, Argument(metavar="[RECIPE]...", help="The recipes to serve.")
    ] = None,
    prefect_port: Annotated[int, Option(min=0, max=65535, metavar="N")] = 4200,
    mlflow_port: Annotated[int, Option(min=0, max=65535, metavar="N")] = 5000,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Beyond loopback, both servers need passwords.")
    ] = "127.0.0.1",
    workdir: Workdir = None,
) -> None:
    """Start Prefect and MLflow, and run recipes on their schedules."""
    from clickmill_cli.servers.up import serve

    with session(workdir, as_json=False, logged=True, log_name="up.log") as terminal:
        loaded = [recipe_from(recipe, [], []) for recipe in recipes or []]
        serve(terminal, loaded, host, {"prefect": prefect_port, "mlflow": mlflow_port})
        terminal.say("Stopped.")


def deploy(
    recipe: Annotated[str, Argument(metavar="RECIPE", help="A TOML file.")],
    pool: Annotated[str, Option(metavar="NAME", help="An existing Prefect work pool.")],
    image: Annotated[
        str | None,
        Option(
            metavar="NAME", help="For a pool of containers. Else launch.image, or the pool's own."
        ),
    ] = None,
    data: Data = None,
    settings: Settings = None,
    as_json: Json = False,
    workdir: Workdir = None,
) -> None:
    """Register a recipe with an existing Prefect server and work pool."""
    from clickmill_cli.servers import join_running_prefect

    with session(workdir, as_json) as terminal:
        loaded = recipe_from(recipe, data, settings)
        if not join_running_prefect(terminal.workspace):
            raise UserError(
                "There is no Prefect server to deploy to. Set PREFECT_API_URL, or use "
                "`clickmill up`."
            )
        from flows.deployments import deploy_to_pool

        result = deploy_to_pool(terminal.workspace, loaded, pool, image, terminal.warn)
        terminal.print_json(result)
        terminal.print(f"Deployed {result['deployment']} to the pool {pool}: {result['url']}")
        terminal.print(f"Backfills start from {result['backfill_url']}")
        terminal.print(f"Sweeps start from {result['sweep_url']}")
        terminal.print(f"Its runs will use the work folder {result['workdir']}.")


def status(
    recipe: RecipeName = None,
    data: Data = None,
    settings: Settings = None,
    as_json: Json = False,
    workdir: Workdir = None,
) -> None:
    """Fail if the champion is stale or degraded, the data is stale, or nightly runs go wrong."""
    with session(workdir, as_json) as terminal:
        loaded = recipe_from(recipe, data, settings)
        from clickmill.operations.promotion.status import status_of
        from clickmill.operations.registry.client import connect
        from clickmill.operations.registry.series import Point

        workspace = terminal.workspace
        found = status_of(connect(workspace) if workspace.has_records else None, loaded)
        terminal.print_json(found)
        fields = {"Name": found["name"]}
        aged = [("Champion", "version", "version "), ("Data", "newest_file", "")]
        for title, key, subject in aged:
            if age := found[title.lower()]:
                limit = f"at most {age['limit_hours']:g}" if age["limit_hours"] else "no limit set"
                fields[title] = f"{subject}{age[key]}, {age['age_hours']:.1f} hours old ({limit})"
        if point := found["newest_day"]:
            fields["Newest day"] = Point(**point).describe()
        if last := found["last_run"]:
            fields["Last run"] = f"{local_time(last['started'])}, {last['status'].lower()}"
        terminal.print_fields(fields)
        terminal.print_findings(last["findings"] if last else [])
        for problem in found["problems"]:
            terminal.print(f"Problem: {problem}", "red")
        raise Exit(0 if found["ok"] else 1)


def promote(
    reference: Annotated[
        str, Argument(metavar="WHAT", help="NAME (its challenger), NAME/VERSION or a run's id.")
    ],
    reason: _Reason = "promoted by hand",
    as_json: Json = False,
    workdir: Workdir = None,
) -> None:
    """Make a version the champion regardless of its metrics, and compare it with the old one."""
    with session(workdir, as_json) as terminal:
        from clickmill.operations.registry.aliases import promote
        from clickmill.operations.registry.client import connect_to_change

        name, move = promote(
            connect_to_change(terminal.workspace), reference, reason, terminal.warn
        )
        record = _report_move(terminal, "promoted", name, move)
        # Compare only after the alias has moved: an urgent promotion must not wait for scoring.
        if move and move.previous:
            models = f"{name}/{move.previous}", f"{name}/{move.version}"
            terminal.print()
            try:
                record["comparison"] = show_comparison(terminal, *models, [], [])
            except ClickmillError as error:
                terminal.say(f"The two versions cannot be compared: {error}", "yellow")
        terminal.print_json(record)


def rollback(
    name: Annotated[str, Argument(metavar="NAME", help="The registered model.")],
    reason: _Reason = "rolled back by hand",
    as_json: Json = False,
    workdir: Workdir = None,
) -> None:
    """Restore the previous champion."""
    with session(workdir, as_json) as terminal:
        from clickmill.operations.registry.aliases import rollback
        from clickmill.operations.registry.client import connect_to_change

        move = rollback(connect_to_change(terminal.workspace), name, reason, terminal.warn)
        terminal.print_json(_report_move(terminal, "rolled-back", name, move))


def _report_move(terminal: Terminal, event: str, name: str, move: "Move | None") -> dict[str, Any]:
    """Back up the registry, tell Prefect and the user, and return the record for ``--json``."""
    from clickmill.operations.registry.database import try_to_back_up
    from clickmill.operations.registry.lineage import describe_move
    from clickmill_cli.servers import announce

    try_to_back_up(terminal.workspace, terminal.warn)
    message = f"That version is the champion of {name} already."
    if move:
        message = f"The champion of {name} is now version {move.version}"
        message += f", in place of version {move.previous}." if move.previous else "."
        details = {"version": move.version, "previous": move.previous}
        text = f"{message} Reason: {move.reason}"
        if problem := announce(terminal.workspace, f"model.{event}", name, text, details):
            terminal.warn(f"no Prefect event was sent. {problem}")
    terminal.print(message)
    return {"name": name, "move": describe_move(move) if move else None}
