"""The gc command."""

from dataclasses import asdict
from typing import Annotated

import typer

from flows.cli.options import Json, Workdir

_GC_DAYS = 14


def gc(
    recipe: Annotated[
        str | None,
        typer.Argument(metavar="[RECIPE]", help="Only this recipe's runs, by its [retention]."),
    ] = None,
    days: Annotated[
        float | None,
        typer.Option(
            min=0, metavar="N", help=f"Keep what was used this recently. Else {_GC_DAYS}."
        ),
    ] = None,
    champions: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Recent champions to keep. Else 3.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would go.")] = False,
    as_json: Json = False,
    workdir: Workdir = None,
) -> None:
    """Free old stage outputs, and MLflow's copies of them."""
    from clickmill.recipe import load_recipe
    from clickmill.resources import describe_bytes
    from flows.cli.terminal import session

    with session(workdir) as terminal:
        given = {"days": days, "champions": champions}
        loaded = load_recipe(
            recipe, [], [f"retention.{k}={v}" for k, v in given.items() if v is not None]
        )
        retention = loaded.retention
        if retention.days is None:
            retention = retention.model_copy(update={"days": _GC_DAYS})
        from clickmill.tracking.client import connect_existing
        from tasks.gc.sweeping import SHARED_STORE, collect

        client = connect_existing(terminal.workspace)
        name = loaded.name if recipe else None
        freed = collect(client, terminal.workspace, retention, name, dry_run)
        if not terminal.workspace.owns_store:
            terminal.say(SHARED_STORE, "yellow")
        total = sum(item.bytes for item in freed)
        if as_json:
            terminal.print_json(
                {"dry_run": dry_run, "bytes": total, "freed": [*map(asdict, freed)]}
            )
            return
        if freed:
            lines = [[item.what, describe_bytes(item.bytes), item.location] for item in freed]
            terminal.print_table(["What", "Size", "Where"], lines)
        terminal.print(
            f"{'Would free' if dry_run else 'Freed'} {describe_bytes(total)} that no run has used "
            f"for {retention.days:g} days."
        )
