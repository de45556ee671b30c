"""MLflow's records of runs, as the terminal shows them."""

import json
from datetime import datetime
from typing import Any

_MOST_FILES = 10


def local_time(iso: str) -> str:
    return datetime.fromisoformat(iso).astimezone().strftime("%Y-%m-%d %H:%M:%S")


def _version(run: dict[str, Any]) -> str:
    return " ".join([str(run["version"] or ""), *(f"@{alias}" for alias in run["aliases"])])


def run_line(run: dict[str, Any]) -> list[str]:
    auc = "" if run["test_auc"] is None else f"{run['test_auc']:.4f}"
    when, status = local_time(run["started"]), run["status"].lower()
    return [
        run["mlflow_run_id"],
        run["name"],
        when,
        run["trigger"] or "",
        status,
        auc,
        _version(run),
    ]


def lineage_fields(record: dict[str, Any]) -> dict[str, str]:
    files = [
        f"{file['path']}  {file['digest'][:12]}"
        + (f"  {file['rows']:,} rows" if file["rows"] else "")
        for file in record["files"]
    ]
    if len(files) > _MOST_FILES:
        files[1 : 2 - _MOST_FILES] = [f"… {len(files) - _MOST_FILES + 1} more; --json lists all"]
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
        "Decision": record["decision"],
        "Run": f"{record['mlflow_run_id']} ({record['run_name']}), {record['status'].lower()}",
        "Error": record["error"],
        "Started": f"{local_time(record['started'])} by {record['user']} ({record['trigger']})",
        "Prefect": record["flow_run_url"],
        "Files": "\n".join(files),
        "Recipe": "\n".join(_changed_settings(record["recipe"])) or "the defaults",
        "Packages": ", ".join(f"{name} {version}" for name, version in record["packages"].items()),
        "Metrics": "\n".join(metrics),
        "Artifacts": "\n".join(record["artifacts"].values()),
        "Aliases": "\n".join(moves),
    }
    return {title: value for title, value in fields.items() if value}


def _changed_settings(recipe: dict[str, Any]) -> list[str]:
    from clickmill.recipe import Recipe

    defaults = Recipe().model_dump(mode="json")
    lines = [f"seed = {recipe['seed']}"] if recipe.get("seed") else []
    for section, values in recipe.items():
        for key, value in values.items() if isinstance(values, dict) else []:
            if value != defaults.get(section, {}).get(key):
                lines.append(f"{section}.{key} = {json.dumps(value, ensure_ascii=False)}")
    return lines
