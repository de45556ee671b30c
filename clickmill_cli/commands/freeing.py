"""The command ``gc``, which frees old outputs and history."""

from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from clickmill.core.errors import ClickmillError
from clickmill.core.resources import describe_bytes
from clickmill_cli.commands import Json, Workdir, recipe_from
from clickmill_cli.terminal import Terminal, session

if TYPE_CHECKING:
    from clickmill.operations.history import Expiry
    from clickmill.operations.registry.gc import Freed

_DAYS = 14


def gc(
    recipe: Annotated[
        str | None,
        Argument(metavar="[RECIPE]", help="Only this recipe's runs, by its [retention]."),
    ] = None,
    days: Annotated[
        float | None,
        Option(min=0, metavar="N", help=f"Keep what was used this recently. Else {_DAYS}."),
    ] = None,
    champions: Annotated[
        int | None, Option(min=1, metavar="N", help="Recent champions to keep. Else 3.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List only; free nothing.")] = False,
    as_json: Json = False,
    workdir: Workdir = None,
) -> None:
    """Free old stage outputs, MLflow's copies of them, journals, logs and Prefect's runs."""
    with session(workdir, as_json) as terminal:
        given = {"days": days, "champions": champions}
        settings = [f"retention.{key}={value}" for key, value in given.items() if value is not None]
        loaded = recipe_from(recipe, [], settings)
        if loaded.retention.days is None:
            loaded = loaded.changed("retention", days=_DAYS)
        from clickmill.operations.history import Expiry, journal_sizes
        from clickmill.operations.registry.client import connect_to_change
        from clickmill.operations.registry.gc import SHARED_STORE, collect

        workspace, name = terminal.workspace, loaded.name if recipe else None
        # Freeing a version rewrites its report, and a dry run must give the same sizes.
        sizes = journal_sizes(workspace)
        freed = collect(connect_to_change(workspace), workspace, loaded.retention, name, dry_run)
        if not workspace.owns_store:
            terminal.say(SHARED_STORE, "yellow")
        expiry = Expiry(workspace, name, loaded.retention.cutoff(), dry_run)
        freed += _free_history(terminal, expiry, {item.location for item in freed})
        freed = [replace(item, bytes=sizes.get(item.location, item.bytes)) for item in freed]
        total = sum(item.bytes for item in freed)
        terminal.print_json({"dry_run": dry_run, "bytes": total, "freed": [*map(asdict, freed)]})
        if freed:
            terminal.print_table(["What", "Size", "Where"], [*map(_row, freed)])
        terminal.print(
            f"{'Would free' if dry_run else 'Freed'} {describe_bytes(total)} that no run has used "
            f"for {loaded.retention.days:g} days."
        )


def _free_history(terminal: Terminal, expiry: "Expiry", gone: set[str]) -> list["Freed"]:
    """Free history through the Prefect server that a run would use, or else only the logs."""
    from clickmill.operations.history import free_files
    from clickmill.storage.workspace import journals
    from clickmill_cli.servers import prefect_for_one_run

    if journals(expiry.workspace):
        expiry.workspace.logs.mkdir(exist_ok=True)
        try:
            with prefect_for_one_run(expiry.workspace) as wait_for_prefect:
                from tasks.retention import free_history

                wait_for_prefect()
                return free_history(expiry, terminal.warn, gone)
        except ClickmillError as error:
            terminal.warn(f"Old runs stay in Prefect, and so do their journals. {error}")
    return free_files(expiry, [])


def _row(item: "Freed") -> list[str]:
    return [item.what, describe_bytes(item.bytes) if item.bytes else "", item.location]
