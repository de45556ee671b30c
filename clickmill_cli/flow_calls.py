"""Running a flow from a command, or showing what it would do."""

import os
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clickmill.config.recipe import Recipe
from clickmill.core.errors import UserError
from clickmill.core.events import Listener
from clickmill.core.process import lasting_imports
from clickmill.data.sources.discovery import find_sources
from clickmill.operations.result import backfill_table, highlights, sweep_table
from clickmill.storage.store import Manifests, Output
from clickmill.storage.workspace import Workspace
from clickmill_cli.servers import prefect_for_one_run
from clickmill_cli.terminal import Terminal, showing_progress
from components.execution import execute
from components.preflight import check_launch, check_secrets, remarks

if TYPE_CHECKING:
    from clickmill.modeling.training.placement.sharding_report import ShardingReport


_BEFORE_ANY_JOB = ("preprocess", "features")


def run_flow(terminal: Terminal, recipe: Recipe, as_json: bool, **choices: Any) -> None:
    with _flow_ready(terminal, recipe, "pipeline") as flow:
        result = flow(recipe=recipe, **choices)
    assert isinstance(result, dict)
    if as_json:
        terminal.print_json(result)
    else:
        _summarize(terminal, recipe, result)


def run_backfill(terminal: Terminal, recipe: Recipe, as_json: bool, **choices: Any) -> None:
    with _flow_ready(terminal, recipe, "backfill") as flow:
        result = flow(recipe=recipe, **choices)
    if as_json:
        terminal.print_json(result)
        return
    titles, *rows = backfill_table(result)
    terminal.print()
    terminal.print_table(titles, rows)
    terminal.print()
    fields = {"Run": result["mlflow_run_id"], "Log": _short(terminal.log)}
    if result["chart"]:
        mean = f"{result['mean_next_day_auc']:.4f} on average"
        fields = {"Next day's AUC": mean, "Chart": _short(result["chart"])} | fields
    terminal.print_fields(fields)


def run_sweep(terminal: Terminal, recipe: Recipe, as_json: bool, **choices: Any) -> None:
    with _flow_ready(terminal, recipe, "sweep") as flow:
        result = flow(recipe=recipe, **choices)
    if as_json:
        terminal.print_json(result)
        return
    titles, *rows = sweep_table(result)
    terminal.print()
    terminal.print_table(titles, rows)
    terminal.print()
    best, file = result["best"], _short(result["recipe"])
    terminal.print_fields(
        {
            "Best": f"trial {best['number']}, with a validation AUC of {best['val']['auc']:.4f}",
            "Recipe": file,
            "Chart": _short(result["chart"]),
            "Run": result["mlflow_run_id"],
            "Next": shlex.join(["clickmill", "run", file]),
        }
    )


@contextmanager
def _flow_ready(terminal: Terminal, recipe: Recipe, name: str) -> Iterator[Callable[..., Any]]:
    """Gives the flow of that name. It is imported while the Prefect server starts."""
    workspace = terminal.workspace
    with showing_progress(terminal) as listener, prefect_for_one_run(workspace) as wait_for_prefect:
        with lasting_imports():
            from clickmill.operations.registry.client import connect
            from tasks.base import viewer

            flow = _flow(name)
        connect(workspace).get_experiment_by_name(recipe.name)
        wait_for_prefect()
        viewer.set(listener)
        yield flow


def _flow(name: str) -> Callable[..., Any]:
    if name == "sweep":
        from flows.sweep import sweep

        return sweep
    if name == "backfill":
        from flows.backfill import backfill

        return backfill
    from flows.pipeline import pipeline

    return pipeline


def _summarize(terminal: Terminal, recipe: Recipe, result: dict[str, Any]) -> None:
    root = terminal.workspace.root
    where = [] if root == Path(".clickmill").resolve() else ["--workdir", _short(root)]
    last = [stage for stage in result["stages"] if stage != "register"][-1]
    fields = highlights(result) | {last.capitalize(): _short(result["stages"][last]["path"])}
    if "report" in result:
        fields["Report"] = _short(result["report"])
    fields["Log"] = _short(terminal.log)
    commands = [] if os.environ.get("MLFLOW_TRACKING_URI") else [["up"]]
    if result["model_uri"]:
        rows = _short(recipe.data.paths[-1])
        commands.insert(0, ["predict", result["model_uri"], rows, "--out", "scores.csv"])
    commands.append(["show", result["mlflow_run_id"]])
    fields["Next"] = "\n".join(shlex.join(["clickmill", *words, *where]) for words in commands)
    terminal.print()
    terminal.print_fields(fields)
    if result["findings"]:
        terminal.print()
        terminal.print_findings(result["findings"])


def _short(path: Any) -> str:
    inside = Path(path).is_relative_to(Path.cwd())
    return os.path.relpath(path) if inside else str(path)


def refuse_hopeless(terminal: Terminal, recipe: Recipe, until: str) -> None:
    """A mistake in ``[launch]`` should not have to wait for hours of preprocessing."""
    if until not in _BEFORE_ANY_JOB:
        check_launch(recipe, terminal.workspace.store.root)
        check_secrets(recipe.launch)


def print_jobs(terminal: Terminal, recipe: Recipe, until: str, as_json: bool) -> None:
    from components.app import preview_jobs

    if until in _BEFORE_ANY_JOB:
        raise UserError(f"A run that stops after {until} launches no job to show. Drop --until.")
    jobs = preview_jobs(recipe, terminal.workspace.store.root, until)
    for remark in remarks(recipe.launch):
        terminal.say(f"Note: {remark}", "yellow")
    if as_json:
        terminal.print_json({"scheduler": recipe.launch.scheduler, "jobs": jobs})
        return
    for stage, text in jobs.items():
        terminal.say(f"The {stage} job. KEY and ATTEMPT stand for folders that a run chooses.")
        terminal.print(text)


def plan_for(workspace: Workspace, recipe: Recipe, listener: Listener) -> "ShardingReport":
    """With data this runs preprocess and features, which a later run then reuses."""
    outputs: dict[str, Output] = {}
    if recipe.data.paths:
        sources = find_sources(recipe.data, workspace.store.root)
        for stage in ("preprocess", "features"):
            outputs[stage] = execute(workspace.store, stage, recipe, sources, outputs, listener)

    from clickmill.modeling.features.fitting import largest_tables
    from clickmill.modeling.training.placement.sharding import describe_sharding

    if not outputs:
        tables = largest_tables(recipe.features, recipe.columns)
        return describe_sharding(recipe, recipe.columns, tables)
    fitted = Manifests.of(outputs).features
    return describe_sharding(recipe, fitted.schema, fitted.tables, fitted.rows["train"])
