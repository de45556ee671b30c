"""The commands that need only MLflow: runs, show and fetch."""

import json
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from clickmill.core.errors import DamagedError, UserError
from clickmill_cli.commands import Json, Workdir, unused_path
from clickmill_cli.terminal import session

Reference = Annotated[
    str,
    Argument(metavar="WHAT", help="A run's id, NAME (its champion), NAME/VERSION or NAME@ALIAS."),
]
At = Annotated[
    str | None,
    Option(metavar="TIME", help='Take the alias as it was then, such as "2030-01-31 14:00".'),
]

_MAX_FILES = 10


def runs(
    name: Annotated[str | None, Argument(metavar="[NAME]", help="Only this recipe's runs.")] = None,
    limit: Annotated[int, Option(min=1, max=50_000, metavar="N", help="How many runs.")] = 20,
    as_json: Json = False,
    workdir: Workdir = None,
) -> None:
    """List runs, the newest first."""
    with session(workdir, as_json) as terminal:
        from clickmill.operations.registry.client import connect_existing
        from clickmill.operations.registry.lineage import list_runs

        found = list_runs(connect_existing(terminal.workspace), name, limit)
        terminal.print_json({"runs": found})
        titles = ["Run", "Name", "Started", "Trigger", "Status", "Test AUC", "Version"]
        terminal.print_table(titles, [_run_row(run) for run in found])


def show(
    reference: Reference, at: At = None, as_json: Json = False, workdir: Workdir = None
) -> None:
    """Show a run's or a version's lineage."""
    with session(workdir, as_json) as terminal:
        from clickmill.operations.registry.client import connect_existing
        from clickmill.operations.registry.lineage import describe
        from clickmill.operations.registry.pages.states import Registry

        client = connect_existing(terminal.workspace)
        record = describe(client, _resolve(client, reference, at))
        number = record["version"]
        record["state"] = number and Registry.read(client, record["name"]).state(number)
        terminal.print_json(record)
        terminal.print_fields(_lineage_fields(record))
        terminal.print_findings(record["findings"])


def fetch(
    reference: Reference,
    artifact: Annotated[
        Literal["export", "checkpoint", "recipe", "report"], Argument(help="What to get.")
    ] = "export",
    out: Annotated[
        Path | None, Option(metavar="PATH", help="Where to put it. Else ./ARTIFACT.")
    ] = None,
    at: At = None,
    as_json: Json = False,
    workdir: Workdir = None,
) -> None:
    """Download a run's or a version's export, checkpoint, recipe or report."""
    with session(workdir, as_json) as terminal:
        from clickmill import storage
        from clickmill.modeling.checkpoints.index import verify_checkpoint
        from clickmill.operations.registry import artifacts, lineage, references
        from clickmill.operations.registry.client import connect_existing
        from clickmill.serving.loading import verify_stored

        file = {"recipe": lineage.RECIPE, "report": lineage.REPORT}.get(artifact)
        path = out or Path(file or artifact)
        path = unused_path(path / file if file and path.is_dir() else path)
        client = connect_existing(terminal.workspace)
        target = _resolve(client, reference, at)
        place = references.export_place if artifact == "export" else references.checkpoint_place
        run_id, source = (target.run_id, file) if file else place(client, target)
        if artifact == "recipe":
            lineage.read_recipe(client, target.run)
        artifacts.download(client, run_id, source, path)
        try:
            if not file:
                (verify_stored if artifact == "export" else verify_checkpoint)(str(path))
        except DamagedError as error:
            storage.remove(str(path))
            raise artifacts.damaged_copy(error, path, f"run {run_id}") from None
        terminal.print_json({"path": str(path), "mlflow_run_id": target.run_id})
        terminal.print(f"Fetched the {artifact} of run {target.run_id} to {path}")


def parse_time(text: str) -> float:
    """Parse ``--at`` to Unix time. Without an offset it is local; a date means the day's end."""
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


def _resolve(client: Any, reference: str, at: str | None) -> Any:
    from clickmill.operations.registry.lineage import serving_at
    from clickmill.operations.registry.references import resolve

    if at is None:
        return resolve(client, reference)
    return serving_at(client, reference, parse_time(at))


def local_time(iso: str) -> str:
    return datetime.fromisoformat(iso).astimezone().strftime("%Y-%m-%d %H:%M:%S")


def _version(run: dict[str, Any]) -> str:
    return " ".join([str(run["version"] or ""), *(f"@{alias}" for alias in run["aliases"])])


def _run_row(run: dict[str, Any]) -> list[str]:
    auc = "" if run["test_auc"] is None else f"{run['test_auc']:.4f}"
    when, status = local_time(run["started"]), run["status"].lower()
    trigger = run["trigger"] or ""
    return [run["mlflow_run_id"], run["name"], when, trigger, status, auc, _version(run)]


def _file_line(file: dict[str, Any], is_trained: bool) -> str:
    line = f"{file['path']}  {file['digest'][:12]}"
    if file["rows"]:
        line += f"  {file['rows']:,} rows"
    if not file["read"]:
        return f"{line}  (learnt by an ancestor)"
    if role := file.get("role"):
        return f"{line}  (read for histories)" if role == "past" else line
    return f"{line}  (not learnt)" if is_trained and file["learnt"] is False else line


def _file_lines(files: list[dict[str, Any]], is_trained: bool) -> str:
    lines = [_file_line(file, is_trained) for file in files]
    if len(lines) > _MAX_FILES:
        lines[1 : 2 - _MAX_FILES] = [f"… {len(lines) - _MAX_FILES + 1} more; --json lists all"]
    return "\n".join(lines)


def _lineage_fields(record: dict[str, Any]) -> dict[str, str]:
    from clickmill.operations.registry.lineage import describe_parent

    is_trained = any(file["learnt"] for file in record["files"])
    # The files that only histories read are the oldest.
    files = sorted(record["files"], key=lambda file: file.get("role") != "past")
    moves = [
        f"{local_time(move['time'])}  @{move['alias']} {move['previous'] or 'none'} → "
        f"{move['version'] or 'none'} by {move['user'] or 'unknown'}: {move['reason']}"
        for move in record["moves"]
    ]
    metrics = [
        f"{key} {value:.4f}"
        for key, value in record["metrics"].items()
        if key.endswith(("test_auc", "test_logloss", "test_calibration", "_auc_loss"))
    ]
    fields = {
        "Name": record["name"],
        "Version": _version(record),
        "Today": record["state"],
        "Decision": record["decision"],
        "Run": f"{record['mlflow_run_id']} ({record['run_name']}), {record['status'].lower()}",
        "Error": record["error"],
        "Started": f"{local_time(record['started'])} by {record['user']} ({record['trigger']})",
        "Prefect": record["flow_run_url"],
        "Parent": record["parent"] and describe_parent(record["parent"]),
        "Files": _file_lines([f for f in files if f.get("role") != "join"], is_trained),
        "Side tables": _file_lines([f for f in files if f.get("role") == "join"], is_trained),
        "Recipe": "\n".join(_changed_settings(record["recipe"])) or "the defaults",
        "Packages": ", ".join(f"{name} {version}" for name, version in record["packages"].items()),
        "Metrics": "\n".join(metrics),
        "Artifacts": "\n".join(record["artifacts"].values()),
        "Aliases": "\n".join(moves),
    }
    return {title: value for title, value in fields.items() if value}


def _changed_settings(recipe: dict[str, Any]) -> list[str]:
    from clickmill.config import shown_settings
    from clickmill.config.features import HistoryConfig
    from clickmill.config.joins import JoinConfig
    from clickmill.config.recipe import Recipe

    defaults = dict(shown_settings(Recipe().model_dump(mode="json")))
    tables = {
        "data.joins.": JoinConfig.model_fields,
        "features.histories.": HistoryConfig.model_fields,
    }
    lines = []
    for key, value in shown_settings(recipe):
        default = defaults.get(key)
        for prefix, fields in tables.items():
            if key.startswith(prefix) and (field := fields.get(key.rpartition(".")[2])):
                default = field.default
        if value != default and key not in ("name", "version"):
            lines.append(f"{key} = {json.dumps(value, ensure_ascii=False)}")
    return lines
