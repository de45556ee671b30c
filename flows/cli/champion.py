"""The commands about the model in service: status, promote and rollback."""

from typing import TYPE_CHECKING, Annotated

import typer

from flows.cli.options import Data, Json, RecipeName, Settings, Workdir
from flows.cli.wording import local_time

if TYPE_CHECKING:
    from clickmill.tracking.aliases import Move
    from flows.cli.terminal import Terminal

_Reason = Annotated[str, typer.Option(metavar="TEXT", help="Why, for the log of alias moves.")]


def status(
    recipe: RecipeName = None,
    data: Data = None,
    settings: Settings = None,
    as_json: Json = False,
    workdir: Workdir = None,
) -> None:
    """Fail if the champion or the data is older than the recipe allows."""
    from clickmill.recipe import load_recipe
    from flows.cli.terminal import session

    with session(workdir) as terminal:
        loaded = load_recipe(recipe, data or [], settings or [])
        from clickmill.tracking.client import connect
        from tasks.status import status_of

        workspace = terminal.workspace
        found = status_of(connect(workspace) if workspace.has_records else None, loaded)
        if as_json:
            terminal.print_json(found)
            raise typer.Exit(0 if found["ok"] else 1)
        fields = {"Name": found["name"]}
        for title, key, subject in (
            ("Champion", "version", "version "),
            ("Data", "newest_file", ""),
        ):
            if age := found[title.lower()]:
                limit = f"at most {age['limit_hours']:g}" if age["limit_hours"] else "no limit set"
                fields[title] = f"{subject}{age[key]}, {age['age_hours']:.1f} hours old ({limit})"
        if last := found["last_run"]:
            fields["Last run"] = f"{local_time(last['started'])}, {last['status'].lower()}"
        terminal.print_fields(fields)
        for problem in found["problems"]:
            terminal.print(f"Problem: {problem}", "red")
        raise typer.Exit(0 if found["ok"] else 1)


def promote(
    reference: Annotated[
        str,
        typer.Argument(metavar="WHAT", help="NAME (its challenger), NAME/VERSION or a run's id."),
    ],
    reason: _Reason = "promoted by hand",
    as_json: Json = False,
    workdir: Workdir = None,
) -> None:
    """Make a version the champion, without a comparison."""
    from flows.cli.terminal import session

    with session(workdir) as terminal:
        from clickmill.tracking.client import connect_existing
        from tasks import by_hand

        name, move = by_hand.promote(connect_existing(terminal.workspace), reference, reason)
        _report_move(terminal, "promoted", name, move, as_json)


def rollback(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The registered model.")],
    reason: _Reason = "rolled back by hand",
    as_json: Json = False,
    workdir: Workdir = None,
) -> None:
    """Go back to the champion before this one."""
    from flows.cli.terminal import session

    with session(workdir) as terminal:
        from clickmill.tracking.client import connect_existing
        from tasks import by_hand

        move = by_hand.rollback(connect_existing(terminal.workspace), name, reason)
        _report_move(terminal, "rolled-back", name, move, as_json)


def _report_move(
    terminal: "Terminal", event: str, name: str, move: "Move | None", as_json: bool
) -> None:
    from flows.prefect_access import announce
    from tasks.publishing.lineage import describe_move

    message = f"That version is the champion of {name} already."
    if move:
        message = f"The champion of {name} is now version {move.version}"
        message += f", in place of version {move.previous}." if move.previous else "."
        details = {"version": move.version, "previous": move.previous}
        if problem := announce(
            terminal.workspace, f"model.{event}", name, f"{message} Reason: {move.reason}", details
        ):
            terminal.say(f"Warning: no Prefect event was sent. {problem}", "yellow")
    if as_json:
        terminal.print_json({"name": name, "move": describe_move(move) if move else None})
    else:
        terminal.print(message)
