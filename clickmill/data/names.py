"""Finding the recipe's columns among a file's column names."""

import difflib
import functools
import re
import unicodedata
from collections.abc import Sequence

from clickmill.data.config import DataConfig
from clickmill.data.schema import CRITEO, Schema
from clickmill.errors import UserError

MAX_COLUMNS = 10_000
# Criteo's columns as its Parquet files and TorchRec name them.
_ALIASES = {
    **{f"I{i}": (f"integer_feature_{i}", f"int_{i - 1}") for i in range(1, 14)},
    **{f"C{i}": (f"categorical_feature_{i}", f"cat_{i - 1}") for i in range(1, 27)},
}


def find(names: Sequence[str], config: DataConfig) -> dict[str, list[int]]:
    """Where each of the recipe's columns could be. An exact name beats one in another case."""
    wanted, spellings = _spellings(config.columns, config.label, config.id_column)
    matches: dict[str, list[int]] = {}
    for place, name in enumerate(names):
        for column in spellings.get(_fold(name), ()):
            matches.setdefault(column, []).append(place)
    found = {}
    for column in sorted(matches, key=wanted.__getitem__):
        name = config.label if column == config.columns.label else column
        places = [place for place in matches[column] if names[place] == name] or [
            place for place in matches[column] if names[place] not in wanted
        ]
        if places:
            found[column] = places
    return found


def locate(names: Sequence[str], config: DataConfig, file: str) -> dict[str, int]:
    """The place of every column. Only the label and the id column may be absent."""
    check_width(len(names), file)
    found = find(names, config)
    if absent := [name for name in config.columns.columns[1:] if name not in found]:
        near = difflib.get_close_matches(absent[0], names, n=1)
        advice = "Correct the recipe's columns, or the file."
        if any("\ufffd" in name for name in names):
            advice = "Its header is not UTF-8: set data.encoding."
        elif config.columns == CRITEO:
            advice = "For columns other than Criteo's, `clickmill init FILE` writes a recipe."
        elif near and near[0] not in config.columns.columns:
            advice = f"Did you mean {near[0]!r}?"
        raise UserError(
            f"{file} has no column {_listed(absent)}; it has {_listed(names)}. {advice}"
        )
    for name, places in found.items():
        if len(places) > 1:
            numbers = " and ".join(str(place + 1) for place in places[:2])
            raise UserError(f"In {file}, columns {numbers} are both {name!r}. Rename one of them.")
    return {name: places[0] for name, places in found.items()}


def are_numbered(names: Sequence[str]) -> bool:
    """Whether these are the names that Spark, pandas or Polars give to unnamed columns."""
    first = re.fullmatch(r"([^0-9]*)([01])", names[0].strip()) if len(names) > 3 else None
    return first is not None and all(
        name.strip() == f"{first[1]}{number}" for number, name in enumerate(names, int(first[2]))
    )


def by_position(config: DataConfig) -> dict[int, list[str]]:
    """The names of unnamed columns, by how many there are: with a label and without."""
    names = config.column_names
    if not names and config.columns == CRITEO:
        names = [config.label, *CRITEO.columns[1:]]
    choices = (names, [name for name in names if name != config.label])
    return {len(choice): choice for choice in choices if choice}


def check_width(width: int, file: str) -> None:
    if width > MAX_COLUMNS:
        raise UserError(
            f"{file} has {width:,} columns, and the limit is {MAX_COLUMNS:,}. Give a file with "
            "one row to a line, and without the columns that are not needed."
        )


@functools.lru_cache(maxsize=16)  # Each of a file's first lines is tried as its header.
def _spellings(
    schema: Schema, label: str, id_column: str | None
) -> tuple[dict[str, int], dict[str, list[str]]]:
    """The wanted columns, numbered, and those that each folded name could mean."""
    wanted = dict.fromkeys([*schema.columns, *filter(None, [id_column])])
    spellings: dict[str, list[str]] = {}
    for column in wanted:
        aliases = _ALIASES.get(column, ()) if schema == CRITEO else ()
        for name in (label if column == schema.label else column, *aliases):
            spellings.setdefault(_fold(name), []).append(column)
    return {column: number for number, column in enumerate(wanted)}, spellings


def _fold(name: str) -> str:
    if not name or (name.isascii() and name.isalnum()):
        return name.lower()
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def _listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:6]) + ", …" * (len(names) > 6)
