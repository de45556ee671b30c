"""Finding the recipe's columns in a file, by their names or from its first lines."""

import csv
import difflib
import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from clickmill.config.data import DataConfig
from clickmill.core.errors import UserError
from clickmill.core.schema import CRITEO, Schema

MAX_COLUMNS = 10_000
# Criteo's columns as its Parquet files and TorchRec name them.
_ALIASES = {
    **{f"I{i}": (f"integer_feature_{i}", f"int_{i - 1}") for i in range(1, 14)},
    **{f"C{i}": (f"categorical_feature_{i}", f"cat_{i - 1}") for i in range(1, 27)},
}

SEPARATORS = "\t,;|"
_HEADER_WITHIN = 30


def find_columns(names: Sequence[str], config: DataConfig) -> dict[str, list[int]]:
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


def locate_columns(names: Sequence[str], config: DataConfig, file: str) -> dict[str, int]:
    """The place of every column. Only the label and the id column may be absent."""
    check_width(len(names), file)
    found = find_columns(names, config)
    if absent := [name for name in config.columns.features if name not in found]:
        near = difflib.get_close_matches(absent[0], names, n=1)
        advice = "Correct the recipe's columns, or the file."
        if any("\ufffd" in name for name in names):
            advice = "Its header is not UTF-8: set data.encoding."
        elif config.columns == CRITEO:
            advice = "For columns other than Criteo's, `clickmill init FILE` writes a recipe."
        elif near and near[0] not in config.columns.names:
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
        names = [config.label, *CRITEO.features]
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
    wanted = dict.fromkeys([*schema.names, *filter(None, [id_column])])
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


@dataclass(frozen=True)
class Layout:
    #: The place of each of the recipe's columns that the file has.
    places: dict[str, int]
    width: int
    separator: str = ""
    #: Lines before the first row.
    top: int = 0
    #: Whether an editor has dropped the tabs at line ends.
    stripped: bool = False
    notices: tuple[str, ...] = ()

    def describe(self, padded: int) -> list[str]:
        """What the user should hear of how the file was read."""
        short = f"{padded:,} short rows were padded, because the tabs at line ends are gone"
        return [*self.notices, short] if padded else [*self.notices]


def split_line(line: str, separator: str, quoted: bool = True) -> list[str]:
    line = line.rstrip("\r")
    if quoted and '"' in line:
        try:
            return next(csv.reader([line], delimiter=separator, skipinitialspace=separator != " "))
        except csv.Error:
            pass
    return line.split(separator)


def find_layout(lines: Sequence[str], config: DataConfig, file: str) -> Layout:
    layout = _with_header(lines, config, file) or _without_header(lines, config, file)
    rows = [line for line in lines[layout.top :] if line.strip()]
    if layout.separator != "\t" or any(row.rstrip("\r").endswith("\t") for row in rows):
        return layout
    # One short row is more likely damage than an editor's work.
    short = sum(row.count("\t") + 1 < layout.width for row in rows)
    return replace(layout, stripped=short >= max(2, len(rows) / 100))


def _with_header(lines: Sequence[str], config: DataConfig, file: str) -> Layout | None:
    features = config.columns.features
    best: tuple[int, int, str, list[str]] = (0, 0, "", [])
    for number, line in enumerate(lines[: config.skip_lines + _HEADER_WITHIN]):
        for separator in config.separator or SEPARATORS if number >= config.skip_lines else "":
            fields = [field.strip() for field in split_line(line, separator, config.quoted)]
            check_width(len(fields), file)
            found = len(find_columns(fields, config))
            if found < len(features) and are_numbered(fields):
                fields = by_position(config).get(len(fields), fields)
                found = len(find_columns(fields, config))
            if found > best[0]:
                best = found, number, separator, fields
        if best[0] > len(features):
            break
    found, number, separator, fields = best
    if not found or (by_position(config) and found <= len(features) // 2):
        return None
    layout = Layout(locate_columns(fields, config, file), len(fields), separator, number + 1)
    titles = [line for line in lines[config.skip_lines : number] if line.strip(f" \r{separator}")]
    for title in titles:
        if sum(map(bool, split_line(title, separator))) > max(2, len(fields) // 2):
            raise UserError(
                f"{file} has its header on line {number + 1}, below what look like rows. Move it "
                f"up, or set data.skip_lines = {number} to leave them out."
            )
    notice = f"the text above the header on line {number + 1} was passed over"
    return replace(layout, notices=(notice,) if titles else ())


def _without_header(lines: Sequence[str], config: DataConfig, file: str) -> Layout:
    choices = by_position(config)
    filled = [line for line in lines[config.skip_lines :] if line.strip()]
    if not choices:
        raise UserError(
            f"{file} has no header that names the recipe's columns; it begins "
            f"{''.join(filled[:1])[:60]!r}. Set data.column_names if it has none, or else check "
            "data.separator and data.encoding."
        )
    full = max(choices)
    widths = {
        separator: _widths(filled, separator, config.quoted)
        for separator in config.separator or SEPARATORS
    }
    fits = Counter(
        {
            (separator, width): count
            for separator, each in widths.items()
            for width, count in Counter(each).items()
            if width in (*choices, full + 1) and (width > 1 or separator == next(iter(widths)))
        }
    ).most_common()
    if not fits:
        width = max(width for each in widths.values() for width in each[:1] or [0])
        raise UserError(
            f"{file}, line {config.skip_lines + 1}: expected a header or {full} columns, found "
            f"{width}. For columns other than Criteo's, `clickmill init FILE` writes a recipe; "
            "for an unusual separator, set data.separator."
        )
    (separator, width), count = fits[0]
    if rivals := [other for (other, _), n in fits if n == count and other != separator]:
        raise UserError(
            f"In {file}, both {separator!r} and {rivals[0]!r} could separate the columns. "
            "Set data.separator."
        )
    if width in choices:
        places = locate_columns(choices[width], config, file)
        return Layout(places, width, separator, config.skip_lines)
    rows = [split_line(line, separator, config.quoted) for line in filled]
    rows = [row for row in rows if len(row) == width]
    notices: tuple[str, ...] = ()
    if config.columns == CRITEO and _are_labels(rows, 1) and not _are_labels(rows, 0):
        fields = [config.id_column or "", *choices[full]]
        notices = (f"the first of its {width} columns was taken as a row id",)
    elif not any(row[-1].strip() for row in rows):
        fields = [*choices[full], ""]
    else:
        raise UserError(
            f"{file} has {width} columns and no header, and {full} are expected. Name all of "
            "them in data.column_names."
        )
    places = locate_columns(fields, config, file)
    return Layout(places, width, separator, config.skip_lines, notices=notices)


def _widths(lines: Sequence[str], separator: str, quoted: bool) -> list[int]:
    return [
        len(split_line(line, separator, quoted))
        if '"' in line
        else (line.count(separator) + 1 if separator in line else 1)
        for line in lines
    ]


def _are_labels(rows: list[list[str]], place: int) -> bool:
    return sum(row[place].strip() in ("0", "1", "0.0", "1.0") for row in rows) > 0.9 * len(rows)
