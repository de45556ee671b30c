"""The commands between nightly runs: compare and sweep."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer

from clickmill.core.events import Events
from clickmill_cli.commands import Data, Json, RecipeName, Settings, Workdir
from clickmill_cli.terminal import Terminal, session, showing_progress

_MODEL = "NAME/VERSION, NAME@ALIAS, a run's id, or an export's folder."


def compare(
    first: Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL)],
    second: Annotated[str, typer.Argument(metavar="MODEL", help="The model to judge against it.")],
    files: Annotated[
        list[str] | None,
        typer.Argument(metavar="[FILE]...", help="Labelled rows. Else the models' test rows."),
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Describe the files, as for `evaluate`."),
    ] = None,
    as_json: Json = False,
    workdir: Workdir = None,
) -> None:
    """Set two models side by side, on rows that neither has learnt."""
    with session(workdir, logged=True) as terminal:
        found = compared(terminal, first, second, files or [], settings or [])
        if as_json:
            terminal.print_json(found)
        else:
            print_comparison(terminal, found)


def compared(
    terminal: Terminal, first: str, second: str, files: list[str], settings: list[str]
) -> dict[str, Any]:
    with showing_progress(terminal, "comparing") as listener:
        from clickmill.operations.experiments.compare import compare

        return compare(
            terminal.workspace, first, second, files, Events(listener=listener), settings
        )


def print_comparison(terminal: Terminal, found: Mapping[str, Any]) -> None:
    from clickmill.metrics.differences import in_words
    from clickmill.operations.experiments.changes import describe_changes

    first, second = found["models"]
    where = "test rows" if found["split"] == "test" else "rows of the files"
    rows = f"{found['rows']:,} {where}, which neither has learnt"
    if earlier := found["before_catch_up"]:
        rows += f"; {' and '.join(earlier)} as before catching up"
    terminal.print_fields(
        {"First": first, "Second": second, **describe_changes(found), "Rows": rows}
    )
    table = [
        [
            line["title"],
            f"{line['first']:.4f}",
            f"{line['second']:.4f}",
            f"{line['difference']:+.4f}",
            "{:+.4f} to {:+.4f}".format(*line["interval"]),
            in_words(line),
        ]
        for line in found["differences"]
    ]
    table.append(
        ["calibration", *(f"{m['calibration']:.4f}" for m in found["metrics"]), "", "", ""]
    )
    terminal.print()
    terminal.print_table(
        ["", "First", "Second", "Difference", "95% interval", "The second is"], table
    )


def sweep(
    recipe: RecipeName = None,
    data: Data = None,
    settings: Settings = None,
    trials: Annotated[
        int,
        typer.Option(min=1, metavar="N", help="Trials in all, with those of an earlier search."),
    ] = 20,
    parallel: Annotated[int, typer.Option(min=1, metavar="N", help="Trials at a time.")] = 1,
    as_json: Json = False,
    workdir: Workdir = None,
) -> None:
    """Search for the settings with the best validation AUC. Nothing is registered."""
    from clickmill.data.sources.discovery import expand
    from clickmill.operations.recipes import load_recipe
    from clickmill_cli.flow_calls import refuse_hopeless, run_sweep

    with session(workdir, logged=True) as terminal:
        loaded = load_recipe(recipe, data or [], settings or [])
        refuse_hopeless(terminal, loaded, "train")
        expand(loaded.data.paths)
        run_sweep(terminal, loaded, as_json, trials=trials, parallel=parallel)
