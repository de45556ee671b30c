"""The ``dlrm`` command."""

from pathlib import Path
from typing import TYPE_CHECKING

import typer

from clickmill.errors import UserError

if TYPE_CHECKING:
    from clickmill.recipe import Recipe
    from flows.cli.terminal import Terminal

#: Every word goes to argparse, which also takes the abbreviations that dlrm_main.py does.
CONTEXT = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}


def dlrm(context: typer.Context) -> None:
    """Run with the flags of torchrec_dlrm's dlrm_main.py."""
    from clickmill.dlrm.flags import parse_flags

    try:
        flags = parse_flags(context.args)
    except UserError as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2) from None

    from clickmill.dlrm.rows import generate
    from clickmill.dlrm.translate import translate
    from flows.cli import launches
    from flows.cli.flow import run_flow
    from flows.cli.terminal import session

    with session(flags.workdir and Path(flags.workdir), logged=not flags.dry_run) as terminal:
        scratch = terminal.workspace.root / "demo"
        translation = translate(flags, scratch)
        recipe = translation.recipe
        show = terminal.say if flags.json else terminal.print
        show(translation.to_toml())
        for remark in translation.remarks:
            terminal.say(remark, "yellow")
        # A cluster's memory is known only if the recipe describes it.
        if flags.print_sharding_plan or (recipe.launch.scheduler == "local" and not flags.dry_run):
            _plan(terminal, recipe, flags.print_sharding_plan)
        if not flags.dry_run:
            launches.refuse_hopeless(terminal, recipe, "register")
        if flags.random_data:  # Also in a dry run, whose recipe names these files.
            generate(flags, scratch, recipe.launch.world_size)
        if not flags.dry_run:
            run_flow(terminal, recipe, flags.json)
        elif flags.json:
            terminal.print_json({"recipe": recipe.model_dump(mode="json", exclude_none=True)})


def _plan(terminal: "Terminal", recipe: "Recipe", shown: bool) -> None:
    """Hashed tables have known sizes, so ones that do not fit need not wait for preprocessing."""
    if recipe.features.ids != "hash":
        if shown:
            terminal.say("A vocabulary's plan depends on the data; `clickmill plan` shows it.")
        return
    from clickmill.features.fitting import hashed_tables
    from clickmill.resources import describe_bytes, total_memory
    from flows.cli.running import count_gpus

    schema, launch = recipe.data.columns, recipe.launch
    tables = hashed_tables(recipe.features, schema)
    # The planner would say so too, but only after seconds of imports.
    needed, memory = 4 * recipe.model.embedding_dim * sum(tables.values()), total_memory()
    described = launch.memory_gb or launch.gpu_memory_gb
    if needed > memory and launch.scheduler == "local" and not (described or count_gpus()):
        raise UserError(
            f"The tables need {describe_bytes(needed)}, and this machine has "
            f"{describe_bytes(memory)} of memory. Cap --num_embeddings_per_feature, at 100000 for "
            "a start, lower --embedding_dim, or use a larger machine."
        )
    from clickmill.training.plan import describe_plan

    report = describe_plan(recipe, tables, len(schema.numbers), None)
    if shown:
        terminal.say(report.text())
