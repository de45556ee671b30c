"""The commands that need only MLflow: runs, show and fetch."""

from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from clickmill.errors import UserError
from flows.cli.options import Json, Workdir, new_place
from flows.cli.wording import lineage_fields, run_line

Reference = Annotated[
    str,
    typer.Argument(
        metavar="WHAT", help="A run's id, NAME (its champion), NAME/VERSION or NAME@ALIAS."
    ),
]
At = Annotated[
    str | None,
    typer.Option(metavar="TIME", help='Take the alias as it was then, such as "2030-01-31 14:00".'),
]


def runs(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="Only this recipe's.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, max=50_000, metavar="N", help="How many.")] = 20,
    as_json: Json = False,
    workdir: Workdir = None,
) -> None:
    """List runs, the newest first."""
    from flows.cli.terminal import session

    with session(workdir) as terminal:
        from clickmill.tracking.client import connect_existing
        from tasks.publishing.lineage import list_runs

        found = list_runs(connect_existing(terminal.workspace), name, limit)
        if as_json:
            terminal.print_json({"runs": found})
            return
        titles = ["Run", "Name", "Started", "Trigger", "Status", "Test AUC", "Version"]
        terminal.print_table(titles, [run_line(run) for run in found])


def show(
    reference: Reference, at: At = None, as_json: Json = False, workdir: Workdir = None
) -> None:
    """Show a run's or a version's lineage."""
    from flows.cli.terminal import session

    with session(workdir) as terminal:
        from clickmill.tracking.client import connect_existing
        from tasks.publishing.lineage import describe

        client = connect_existing(terminal.workspace)
        record = describe(client, _target(client, reference, at))
        if as_json:
            terminal.print_json(record)
        else:
            terminal.print_fields(lineage_fields(record))


def fetch(
    reference: Reference,
    artifact: Annotated[
        Literal["export", "checkpoint", "recipe", "report"], typer.Argument(help="What to get.")
    ] = "export",
    out: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Where to put it. Else ./ARTIFACT.")
    ] = None,
    at: At = None,
    as_json: Json = False,
    workdir: Workdir = None,
) -> None:
    """Download a run's or a version's export, checkpoint, recipe or report."""
    from flows.cli.terminal import session

    with session(workdir) as terminal:
        from clickmill.tracking import artifacts, references
        from clickmill.tracking.client import connect_existing
        from tasks.publishing import lineage

        file = {"recipe": lineage.RECIPE, "report": lineage.REPORT}.get(artifact)
        path = out or Path(file or artifact)
        path = new_place(path / file if file and path.is_dir() else path)
        client = connect_existing(terminal.workspace)
        target = _target(client, reference, at)
        if file:
            artifacts.download(client, target.run_id, file, path)
        elif artifact == "export":
            references.download_export(client, target, path)
        else:
            references.download_checkpoint(client, target, path)
        if as_json:
            terminal.print_json({"path": str(path), "mlflow_run_id": target.run_id})
        else:
            terminal.print(f"Fetched the {artifact} of run {target.run_id} to {path}")


def parse_time(text: str) -> float:
    """Without an offset, the time is local. A date alone is the end of that day."""
    try:
        when = datetime.fromisoformat(text)
    except ValueError:
        raise UserError(
            f"--at {text}: write a date or a time, such as 2030-01-31, "
            '"2030-01-31 14:00" or 2030-01-31T14:00Z.'
        ) from None
    if len(text) <= len("2030-01-31"):
        when = datetime.combine(when.date(), datetime.max.time())
    return when.timestamp()


def _target(client: Any, reference: str, at: str | None) -> Any:
    from clickmill.tracking.references import resolve
    from tasks.publishing.lineage import serving_at

    return (
        resolve(client, reference) if at is None else serving_at(client, reference, parse_time(at))
    )
