"""The commands that do the work: demo, run, plan and doctor."""

import os
from typing import Annotated

import typer

from clickmill.errors import UserError
from flows.choices import Stage, Until, check_choices
from flows.cli.options import Data, Json, RecipeName, Settings, Workdir

_DEMO_ROWS = 100_000


def demo(settings: Settings = None, as_json: Json = False, workdir: Workdir = None) -> None:
    """Run the whole pipeline on generated rows."""
    from clickmill.recipe import BUILT_IN, load_recipe
    from flows.cli.flow import run_flow
    from flows.cli.terminal import session

    with session(workdir, logged=True) as terminal:
        data = terminal.workspace.root / "demo" / "synthetic_clicks.tsv"
        recipe = load_recipe(str(BUILT_IN / "demo.toml"), [str(data)], settings or [])
        terminal.say(
            f"The demo's {_DEMO_ROWS:,} rows are synthetic: its scores say nothing about real data."
        )
        if not data.exists():
            from clickmill.data.synthetic import write_criteo

            data.parent.mkdir(exist_ok=True)
            write_criteo(data, _DEMO_ROWS)
        launch = recipe.launch
        if launch.device == "auto" and (gpus := count_gpus()) < launch.world_size:
            terminal.say(f"It trains on the CPU (ranks: {launch.world_size}, GPUs here: {gpus}).")
            on_cpu = launch.model_copy(update={"device": "cpu"})
            recipe = recipe.model_copy(update={"launch": on_cpu})
        run_flow(terminal, recipe, as_json)


def run(
    context: typer.Context,
    recipe: RecipeName = None,
    data: Data = None,
    settings: Settings = None,
    until: Annotated[Until, typer.Option(help="Stop after this stage.")] = "register",
    redo: Annotated[Stage | None, typer.Option(help="Redo this stage and those after it.")] = None,
    promote: Annotated[
        bool, typer.Option("--promote", help="Replace the champion if this model is no worse.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the jobs' scripts or manifests; run nothing.")
    ] = False,
    as_json: Json = False,
    workdir: Workdir = None,
) -> None:
    """Turn click logs into a registered model, reusing finished stages."""
    from clickmill.data.sources import expand
    from clickmill.recipe import load_recipe
    from flows.cli import launches
    from flows.cli.flow import run_flow
    from flows.cli.terminal import session

    with session(workdir, logged=not dry_run) as terminal:
        if context.args:
            raise UserError(
                f"{context.args[0]} is one argument too many. Each file takes its own --data, and "
                "a glob needs quotes: --data 'logs/day_*'."
            )
        check_choices(promote, redo or "nothing", until)
        loaded = load_recipe(recipe, data or [], settings or [])
        if dry_run:
            launches.print_jobs(terminal, loaded, until, as_json)
            return
        launches.refuse_hopeless(terminal, loaded, until)
        expand(loaded.data.paths)  # A wrong path should not have to wait for the servers.
        run_flow(terminal, loaded, as_json, promote=promote, redo=redo or "nothing", until=until)


def plan(
    recipe: RecipeName = None,
    data: Data = None,
    settings: Settings = None,
    as_json: Json = False,
    workdir: Workdir = None,
) -> None:
    """Show how the tables would be sharded, and each rank's memory."""
    from clickmill.recipe import load_recipe
    from flows.cli.progress import showing_progress
    from flows.cli.terminal import session
    from tasks.planning import plan_for

    with session(workdir, logged=True) as terminal:
        loaded = load_recipe(recipe, data or [], settings or [])
        with showing_progress(terminal, "planning") as listener:
            report = plan_for(terminal.workspace, loaded, listener)
        if as_json:
            terminal.print_json(report.to_json())
        else:
            terminal.print(report.text())


def doctor(as_json: Json = False, workdir: Workdir = None) -> None:
    """Show versions and devices, and what is wrong with them."""
    from flows.cli.terminal import session

    with session(workdir) as terminal:
        from clickmill.doctor import diagnose

        findings = diagnose()
        problems = [finding for finding in findings if finding.problem]
        if as_json:
            terminal.print_json({"ok": not problems, "findings": [vars(f) for f in findings]})
        else:
            terminal.print_fields({finding.name: finding.value for finding in findings})
            terminal.print()
            for finding in problems:
                terminal.print(f"Problem with {finding.name}: {finding.problem}", "red")
            if not problems:
                terminal.print("No problems found.", "green")
        raise typer.Exit(1 if problems else 0)


def count_gpus() -> int:
    if not os.path.exists("/dev/nvidiactl") and not os.path.exists("/dev/dxg"):
        return 0
    import torch

    return torch.cuda.device_count()
