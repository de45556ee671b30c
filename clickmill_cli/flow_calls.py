"""Runs a flow for a command and prints its result, or shows what the flow would do."""

import os
import shlex
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from clickmill.config.recipe import Recipe
from clickmill.core.errors import UserError
from clickmill.core.events import Listener
from clickmill.core.process import lasting_imports
from clickmill.data.sources.discovery import expand, find_sources
from clickmill.operations.result import backfill_table, describe_best, highlights, sweep_table
from clickmill.storage.store import Manifests, Output, Store
from clickmill.storage.workspace import Workspace
from clickmill_cli.servers import prefect_for_one_run
from clickmill_cli.terminal import Terminal, showing_progress
from components.execution import execute
from components.preflight import check_launch, check_secrets, remarks

if TYPE_CHECKING:
    from clickmill.modeling.training.placement.sharding import ShardingReport

_BEFORE_ANY_JOB = ("preprocess", "features")


def run_flow(
    terminal: Terminal,
    name: Literal["pipeline", "backfill", "sweep"],
    recipe: Recipe,
    **parameters: Any,
) -> None:
    """Run the named flow and print its result. It is imported while the Prefect server starts."""
    workspace = terminal.workspace
    # Refuse mistakes now, and not once the servers have started or preprocessing is over.
    if parameters.get("until") not in _BEFORE_ANY_JOB:
        check_launch(recipe, workspace.store.root)
        check_secrets(recipe.launch)
    if name != "backfill":
        for paths in (recipe.data.paths, *(join.paths for join in recipe.data.joins)):
            expand(paths)
    with showing_progress(terminal) as listener, prefect_for_one_run(workspace) as wait_for_prefect:
        with lasting_imports():
            from clickmill.operations.registry.client import connect
            from tasks.base import viewer

            flow = getattr(import_module(f"flows.{name}"), name)
        connect(workspace).get_experiment_by_name(recipe.name)
        wait_for_prefect()
        viewer.set(listener)
        result = flow(recipe=recipe, **parameters)
    assert isinstance(result, dict)
    terminal.print_json(result)
    terminal.print()
    if name == "pipeline":
        _print_run(terminal, recipe, result)
        return
    titles, *rows = backfill_table(result) if name == "backfill" else sweep_table(result)
    terminal.print_table(titles, rows)
    terminal.print()
    fields = _backfill_fields(result, terminal.log) if name == "backfill" else _sweep_fields(result)
    terminal.print_fields(fields)


def _backfill_fields(result: dict[str, Any], log: Path | None) -> dict[str, str]:
    fields = {"Run": result["mlflow_run_id"], "Log": _relative(log)}
    if result["chart"]:
        mean = f"{result['mean_next_day_auc']:.4f} on average"
        fields = {"Next day's AUC": mean, "Chart": _relative(result["chart"])} | fields
    return fields


def _sweep_fields(result: dict[str, Any]) -> dict[str, str]:
    file = _relative(result["recipe"])
    return {
        "Best": describe_best(result["best"]),
        "Recipe": file,
        "Chart": _relative(result["chart"]),
        "Run": result["mlflow_run_id"],
        "Next": shlex.join(["clickmill", "run", file]),
    }


def _print_run(terminal: Terminal, recipe: Recipe, result: dict[str, Any]) -> None:
    root = terminal.workspace.root
    where = [] if root == Path(".clickmill").resolve() else ["--workdir", _relative(root)]
    last = [stage for stage in result["stages"] if stage != "register"][-1]
    fields = highlights(result) | {last.capitalize(): _relative(result["stages"][last]["path"])}
    if "report" in result:
        fields["Report"] = _relative(result["report"])
    fields["Log"] = _relative(terminal.log)
    commands = [] if os.environ.get("MLFLOW_TRACKING_URI") else [["up"]]
    if result["model_uri"]:
        rows = _relative(recipe.data.paths[-1])
        commands.insert(0, ["predict", result["model_uri"], rows, "--out", "scores.csv"])
    commands.append(["show", result["mlflow_run_id"]])
    fields["Next"] = "\n".join(shlex.join(["clickmill", *words, *where]) for words in commands)
    terminal.print_fields(fields)
    if result["findings"]:
        terminal.print()
        terminal.print_findings(result["findings"])


def _relative(path: Any) -> str:
    inside = Path(path).is_relative_to(Path.cwd())
    return os.path.relpath(path) if inside else str(path)


def print_jobs(terminal: Terminal, recipe: Recipe, until: str) -> None:
    """Print the scripts or manifests of the jobs that a run would launch, for ``--dry-run``."""
    from components.app import preview_jobs

    if until in _BEFORE_ANY_JOB:
        raise UserError(f"A run that stops after {until} launches no job to show. Drop --until.")
    jobs = preview_jobs(recipe, terminal.workspace.store.root, until)
    for remark in remarks(recipe.launch):
        terminal.say(f"Note: {remark}", "yellow")
    terminal.print_json({"scheduler": recipe.launch.scheduler, "jobs": jobs})
    for stage, text in jobs.items():
        terminal.say(f"The {stage} job. KEY and ATTEMPT stand for folders that a run chooses.")
        terminal.print(text)


def plan_for(workspace: Workspace, recipe: Recipe, listener: Listener) -> "ShardingReport":
    """The sharding plan. With data it runs preprocess and features, which later runs reuse."""
    outputs: dict[str, Output] = {}
    if recipe.data.paths:
        store = Store(workspace.store.root)  # There is no run to claim these outputs for.
        sources = find_sources(recipe.data, store.root, past=recipe.columns.past)
        for stage in ("preprocess", "features"):
            outputs[stage] = execute(store, stage, recipe, sources, outputs, listener)

    from clickmill.modeling.features.fitting import largest_tables
    from clickmill.modeling.training.placement.sharding import describe_sharding

    if not outputs:
        tables = largest_tables(recipe.features, recipe.columns)
        return describe_sharding(recipe, recipe.columns, tables)
    fitted = Manifests.of(outputs).features
    return describe_sharding(recipe, fitted.schema, fitted.tables, fitted.rows["train"])
