"""Running the flow from a command, and saying what came of it."""

import os
import shlex
from pathlib import Path
from typing import Any

from clickmill.imports import importing
from clickmill.recipe import Recipe
from flows.cli.progress import showing_progress
from flows.cli.terminal import Terminal
from flows.prefect_access import prefect_for_one_run
from tasks.results import highlights


def run_flow(terminal: Terminal, recipe: Recipe, as_json: bool, **choices: Any) -> None:
    workspace = terminal.workspace
    with showing_progress(terminal) as listener, prefect_for_one_run(workspace) as wait_for_prefect:
        with importing():
            from clickmill.tracking.client import connect
            from flows.pipeline import pipeline
            from tasks.watching import viewer

            connect(workspace).get_experiment_by_name(recipe.name)
        wait_for_prefect()
        viewer.set(listener)
        result = pipeline(recipe=recipe, **choices)
    assert isinstance(result, dict)
    if as_json:
        terminal.print_json(result)
    else:
        _summarize(terminal, recipe, result)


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


def _short(path: Any) -> str:
    inside = Path(path).is_relative_to(Path.cwd())
    return os.path.relpath(path) if inside else str(path)
