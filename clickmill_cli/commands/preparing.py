"""The commands that come before a first run: doctor, init and download."""

import os
import shlex
import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option

from clickmill.core.errors import UserError
from clickmill.core.events import Events
from clickmill_cli.commands import Json, Settings, Workdir
from clickmill_cli.terminal import session, showing_progress

_RECIPE = Path("recipe.toml")


def doctor(as_json: Json = False, workdir: Workdir = None) -> None:
    """Show versions and devices, and what is wrong with them."""
    with session(workdir, as_json) as terminal:
        from clickmill_cli.doctor import diagnose

        checks = diagnose()
        problems = [check for check in checks if check.problem]
        terminal.print_json({"ok": not problems, "findings": [*map(vars, checks)]})
        terminal.print_fields({check.name: check.value for check in checks})
        terminal.print()
        for check in problems:
            terminal.print(f"Problem with {check.name}: {check.problem}", "red")
        if not problems:
            terminal.print("No problems found.", "green")
        raise Exit(1 if problems else 0)


def init(
    file: Annotated[
        str, Argument(metavar="FILE", help="Labelled rows: a file, folder or quoted glob.")
    ],
    more: Annotated[
        list[str] | None,
        Argument(metavar="MORE", help="More of the log, and side tables to join to it."),
    ] = None,
    out: Annotated[Path, Option(metavar="FILE", help="The recipe to write.")] = _RECIPE,
    label: Annotated[
        str | None, Option(metavar="COLUMN", help="The column of clicks, if it is unclear.")
    ] = None,
    settings: Settings = None,
) -> None:
    """Write a commented recipe from a sample of the rows, and show its decisions."""
    with session(None, as_json=False) as terminal:
        from clickmill import storage
        from clickmill.data.init.draft import draft_recipe
        from clickmill.data.init.given import given_settings

        if os.path.lexists(out):
            raise UserError(f"{out} exists already. Remove it, or choose another with --out.")
        given = given_settings(settings or [], label)
        draft = draft_recipe([file, *(more or [])], str(out.absolute().parent), *given)
        storage.write_bytes(str(out.absolute()), draft.text.encode())
        terminal.print_table(("Column", "Use", "Why"), draft.decisions)
        terminal.print()
        for warning in draft.warnings:
            terminal.warn(warning)
        terminal.print(f"Wrote {out}. Check its guesses about the columns, then:")
        terminal.print("  " + shlex.join(["clickmill", "run", str(out)]))


def download(
    name: Annotated[Literal["kaggle", "kaggle-sample", "terabyte"], Argument(help="The data set.")],
    days: Annotated[
        str | None, Option(metavar="LIST", help="Which days of terabyte, such as 0-2,23.")
    ] = None,
    to: Annotated[Path, Option(metavar="FOLDER", help="Where data sets go.")] = Path("data"),
    mirrors: Annotated[
        list[str] | None,
        Option(
            "--mirror",
            metavar="URL",
            help="Use this address in place of the known ones: the archive's, or for terabyte a "
            "Hugging Face hub's. Repeat for more.",
        ),
    ] = None,
    yes: Annotated[bool, Option("--yes", help="Accept the data's terms.")] = False,
) -> None:
    """Download one of Criteo's public data sets."""
    with session(None, as_json=False) as terminal:
        from clickmill.data.sources.download import TERMS, download, parse_days

        chosen = parse_days(name, days)
        terminal.say(TERMS[name])
        if not yes and sys.stdin.isatty():
            terminal.err.print("Accept these terms? [y/N] ", end="")
            yes = sys.stdin.readline().strip().lower() in ("y", "yes")
        if not yes:
            raise UserError("Nothing was downloaded. To accept the terms, add --yes.")
        with showing_progress(terminal, "downloading") as listener:
            path = download(name, str(to), chosen, mirrors or [], Events(listener))
        recipe = name.removesuffix("-sample")
        terminal.print(f"Downloaded and verified {path}. Next:")
        terminal.print("  " + shlex.join(["clickmill", "run", recipe, "--data", path]))
