"""The commands for experiments: compare and sweep."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer

from clickmill.core.events import Events
from clickmill_cli.commands import Data, Json, RecipeName, Settings, Workdir, recipe_from
from clickmill_cli.terminal import Terminal, session, showing_progress

_MODEL = "NAME/VERSION, NAME@ALIAS, a run's id, or an export's folder."


def compare(
    first: Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL)],
    second: Annotated[str, typer.Argument(metavar="MODEL", help="The model to compare with it.")],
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
    """Compare two models on rows that neither has learnt."""
    with session(workdir, logged=True) as terminal:
        result = compare_models(terminal, first, second, files or [], settings or [])
        if as_json:
            terminal.print_json(result)
        else:
            print_comparison(terminal, result)


def compare_models(
    terminal: Terminal, first: str, second: str, files: list[str], settings: list[str]
) -> dict[str, Any]:
    with showing_progress(terminal, "comparing") as listener:
        from clickmill.operations.experiments.compare import compare

        return compare(terminal.workspace, first, second, files, Events(listener), settings)


def print_comparison(terminal: Terminal, result: Mapping[str, Any]) -> None:
    from clickmill.modeling.evaluation.differences import in_words
    from clickmill.operations.experiments.changes import describe_changes

    first, second = result["models"]
    where = "test rows" if result["split"] == "test" else "rows of the files"
    rows = f"{result['rows']:,} {where}, which neither has learnt"
    if earlier := result["before_catch_up"]:
        rows += f"; {' and '.join(earlier)} as before catching up"
    terminal.print_fields(
        {"First": first, "Second": second, **describe_changes(result), "Rows": rows}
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
        for line in result["differences"]
    ]
    table.append(
        ["calibration", *(f"{m['calibration']:.4f}" for m in result["metrics"]), "", "", ""]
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
        typer.Option(min=1, metavar="N", help="Total trials, counting those of an earlier search."),
    ] = 20,
    parallel: Annotated[int, typer.Option(min=1, metavar="N", help="Trials at a time.")] = 1,
    as_json: Json = False,
    workdir: Workdir = None,
) -> None:
    """Search for the settings with the best validation AUC. Nothing is registered."""
    from clickmill.data.sources.discovery import expand
    from clickmill_cli.flow_calls import check_launch_early, run_flow

    with session(workdir, logged=True) as terminal:
        loaded = recipe_from(recipe, data, settings)
        check_launch_early(terminal, loaded, "train")
        expand(loaded.data.paths)
        run_flow(terminal, "sweep", loaded, as_json, trials=trials, parallel=parallel)
