"""The commands around a run: demo, run, backfill, sweep, plan and dlrm."""

import os
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Exit, Option, echo

from clickmill.core.errors import UserError
from clickmill.core.resources import describe_bytes, total_memory
from clickmill.core.stage_names import StageName
from clickmill_cli.commands import Data, Json, RecipeName, Settings, Workdir, recipe_from
from clickmill_cli.terminal import Terminal, session, showing_progress
from flows import Until, check_choices, parse_day

if TYPE_CHECKING:
    from clickmill.config.recipe import Recipe

_DEMO_ROWS = 100_000

#: Typer passes every argument on to argparse, which takes abbreviated flags as dlrm_main.py does.
DLRM_CONTEXT = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}


def demo(settings: Settings = None, as_json: Json = False, workdir: Workdir = None) -> None:
    """Run the whole pipeline on generated rows."""
    from clickmill.config.recipe import BUILT_IN
    from clickmill_cli.flow_calls import run_flow

    with session(workdir, as_json, logged=True) as terminal:
        data = terminal.workspace.root / "demo" / "synthetic_clicks.tsv"
        recipe = recipe_from(str(BUILT_IN / "demo.toml"), [str(data)], settings)
        terminal.say(
            f"The demo's {_DEMO_ROWS:,} rows are synthetic: its scores say nothing about real data."
        )
        if not data.exists():
            from clickmill.data.sources.synthetic import write_criteo

            data.parent.mkdir(exist_ok=True)
            write_criteo(data, _DEMO_ROWS)
        launch = recipe.launch
        if launch.device == "auto" and (gpus := _count_gpus()) < launch.world_size:
            terminal.say(f"It trains on the CPU (ranks: {launch.world_size}, GPUs here: {gpus}).")
            recipe = recipe.changed("launch", device="cpu")
        run_flow(terminal, "pipeline", recipe)


def run(
    context: Context,
    recipe: RecipeName = None,
    data: Data = None,
    settings: Settings = None,
    until: Annotated[Until, Option(help="Stop after this stage.")] = "register",
    redo: Annotated[StageName | None, Option(help="Redo this stage and those after it.")] = None,
    promote: Annotated[
        bool, Option("--promote", help="Replace the champion if this model is no worse.")
    ] = False,
    as_of: Annotated[
        str | None, Option(metavar="TIME", help="Run as if it were then. A date means its start.")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the jobs' scripts or manifests; run nothing.")
    ] = False,
    as_json: Json = False,
    workdir: Workdir = None,
) -> None:
    """Turn click logs into a registered model, reusing finished stages."""
    from clickmill_cli.flow_calls import print_jobs, run_flow

    with session(workdir, as_json, logged=not dry_run) as terminal:
        if context.args:
            raise UserError(
                f"{context.args[0]} is one argument too many. Each file takes its own --data, and "
                "a glob needs quotes: --data 'logs/day_*'."
            )
        choices: dict[str, Any] = {"promote": promote, "redo": redo or "nothing", "until": until}
        check_choices(**choices)
        moment = [] if as_of is None else [f"data.as_of={as_of}"]
        loaded = recipe_from(recipe, data, [*(settings or []), *moment])
        if dry_run:
            print_jobs(terminal, loaded, until)
        else:
            run_flow(terminal, "pipeline", loaded, **choices)


def backfill(
    from_day: Annotated[
        str, Option("--from", metavar="DAY", help="The first model learns up to this day.")
    ],
    to_day: Annotated[
        str, Option("--to", metavar="DAY", help="The last model learns up to this day.")
    ],
    recipe: RecipeName = None,
    data: Data = None,
    settings: Settings = None,
    promote: Annotated[
        bool, Option("--promote", help="Let each model that is no worse become champion.")
    ] = False,
    as_json: Json = False,
    workdir: Workdir = None,
) -> None:
    """Train on a range of past days, each warm-starting from the day before."""
    from clickmill_cli.flow_calls import run_flow

    with session(workdir, as_json, logged=True) as terminal:
        days = {"from_day": parse_day("--from", from_day), "to_day": parse_day("--to", to_day)}
        loaded = recipe_from(recipe, data, settings)
        run_flow(terminal, "backfill", loaded, promote=promote, **days)


def sweep(
    recipe: RecipeName = None,
    data: Data = None,
    settings: Settings = None,
    trials: Annotated[
        int, Option(min=1, metavar="N", help="Total trials, counting those of an earlier search.")
    ] = 20,
    parallel: Annotated[int, Option(min=1, metavar="N", help="Trials at a time.")] = 1,
    as_json: Json = False,
    workdir: Workdir = None,
) -> None:
    """Search for the settings with the best validation AUC. Nothing is registered."""
    from clickmill_cli.flow_calls import run_flow

    with session(workdir, as_json, logged=True) as terminal:
        loaded = recipe_from(recipe, data, settings)
        run_flow(terminal, "sweep", loaded, trials=trials, parallel=parallel)


def plan(
    recipe: RecipeName = None,
    data: Data = None,
    settings: Settings = None,
    as_json: Json = False,
    workdir: Workdir = None,
) -> None:
    """Show how the tables would be sharded, and each rank's memory."""
    from clickmill_cli.flow_calls import plan_for

    with session(workdir, as_json, logged=True) as terminal:
        loaded = recipe_from(recipe, data, settings)
        with showing_progress(terminal, "planning") as listener:
            report = plan_for(terminal.workspace, loaded, listener)
        terminal.print_json(report.to_json())
        terminal.print(report.text())


def _count_gpus() -> int:
    if not os.path.exists("/dev/nvidiactl") and not os.path.exists("/dev/dxg"):
        return 0
    import torch

    return torch.cuda.device_count()


def dlrm(context: Context) -> None:
    """Run with the flags of torchrec_dlrm's dlrm_main.py."""
    from clickmill.dlrm.flags import parse_flags

    try:
        flags = parse_flags(context.args)
    except UserError as error:
        echo(f"Error: {error}", err=True)
        raise Exit(2) from None

    from clickmill.dlrm.translate import translate
    from clickmill_cli.flow_calls import run_flow

    with session(flags.workdir, flags.json, logged=not flags.dry_run) as terminal:
        translation = translate(flags, terminal.workspace.root / "demo")
        recipe = translation.recipe
        show = terminal.say if flags.json else terminal.print
        show(translation.to_toml())
        for remark in translation.remarks:
            terminal.say(remark, "yellow")
        # A cluster's memory is known only if the recipe describes it.
        if flags.print_sharding_plan or (recipe.launch.scheduler == "local" and not flags.dry_run):
            _check_plan(terminal, recipe, flags.print_sharding_plan)
        translation.generate()  # Also in a dry run, whose recipe names these files.
        if not flags.dry_run:
            run_flow(terminal, "pipeline", recipe)
        else:
            terminal.print_json({"recipe": recipe.model_dump(mode="json", exclude_none=True)})


def _check_plan(terminal: Terminal, recipe: "Recipe", shown: bool) -> None:
    """Plan hashed tables, whose sizes are known, to refuse large ones before preprocessing."""
    if recipe.features.ids != "hash":
        if shown:
            terminal.say("A vocabulary's plan depends on the data; `clickmill plan` shows it.")
        return
    from clickmill.modeling.features.fitting import hashed_tables

    schema, launch = recipe.data.columns, recipe.launch
    tables = hashed_tables(recipe.features, schema)
    # The planner would say so too, but only after seconds of imports.
    needed, memory = 4 * recipe.model.embedding_dim * sum(tables.values()), total_memory()
    described = launch.memory_gb or launch.gpu_memory_gb
    if needed > memory and launch.scheduler == "local" and not (described or _count_gpus()):
        raise UserError(
            f"The tables need {describe_bytes(needed)}, and this machine has "
            f"{describe_bytes(memory)} of memory. Cap --num_embeddings_per_feature, at 100000 for "
            "a start, lower --embedding_dim, or use a larger machine."
        )
    from clickmill.modeling.training.placement.sharding import describe_sharding

    report = describe_sharding(recipe, schema, tables)
    if shown:
        terminal.say(report.text())
