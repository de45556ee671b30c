"""The ``clickmill`` command. Its modules import nothing slow until a command runs."""

import gc
import os
from typing import Annotated

import typer

from clickmill import __version__
from clickmill_cli.commands import (
    Workdir,
    freeing,
    lookup,
    operating,
    predicting,
    preparing,
    running,
)

app = typer.Typer(
    help="Raw click logs in; a registered, quantized click-through-rate model out.",
    epilog="Start with: clickmill demo",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

for _command in (
    *(running.demo, running.run, running.backfill, running.plan, preparing.doctor),
    *(predicting.predict, predicting.serve, predicting.evaluate, predicting.export),
    *(predicting.compare, running.sweep, preparing.init, preparing.download),
    *(lookup.runs, lookup.show, lookup.fetch),
    *(operating.up, operating.deploy),
    *(operating.status, operating.promote, operating.rollback, freeing.gc),
):
    # `run` takes extra arguments, to explain a common mistake: a glob that the shell expanded.
    app.command(context_settings={"allow_extra_args": _command is running.run})(_command)
app.command(context_settings=running.DLRM_CONTEXT)(running.dlrm)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"clickmill {__version__}")
        raise typer.Exit


@app.callback()
def _common(
    workdir: Workdir = None,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    if workdir is not None:
        os.environ["CLICKMILL_WORKDIR"] = str(workdir)


def main() -> None:
    """The entry point of the installed program."""
    try:
        app(prog_name="clickmill")
    finally:
        gc.freeze()  # Saves seconds of needless collection at the exit.
