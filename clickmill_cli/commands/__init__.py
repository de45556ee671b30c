"""The commands, and the arguments that they share. Nothing slow is imported until one runs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from clickmill.core.errors import UserError

if TYPE_CHECKING:
    from clickmill.config.recipe import Recipe

RecipeName = Annotated[
    str | None,
    Argument(metavar="[RECIPE]", help="A TOML file or a built-in's name.", show_default=False),
]
Data = Annotated[
    list[str] | None,
    Option("--data", metavar="PATH", help="A file, folder or quoted glob. Repeat for more."),
]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change a setting, such as train.epochs=2."),
]
Json = Annotated[bool, Option("--json", help="Print one JSON object on standard output.")]
Workdir = Annotated[
    Path | None,
    Option(metavar="FOLDER", help="The work folder. Else CLICKMILL_WORKDIR, or .clickmill."),
]


def recipe_from(name: str | None, data: list[str] | None, settings: list[str] | None) -> "Recipe":
    """Load the recipe that RECIPE, ``--data`` and ``--set`` describe."""
    from clickmill.operations.recipes import load_recipe

    return load_recipe(name, data or [], settings or [])


def unused_path(out: Path) -> Path:
    """Resolve ``--out``, and refuse a path where anything would be overwritten."""
    if out.parts[:1] and out.parts[0].endswith(":"):
        raise UserError("--out must be a path on this machine.")
    path = out.expanduser().resolve()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path} exists already. Remove it, or choose another with --out.")
    return path
