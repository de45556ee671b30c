"""A file's layout: its separator, its header, and the place of each of a schema's columns."""

import csv
import difflib
import functools
import math
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from clickmill.config.file_form import FileForm
from clickmill.core.errors import UserError
from clickmill.data.files.partitions import partition_values
from clickmill.schema.columns import CRITEO, Schema
from clickmill.scorer.names import fold_name
from clickmill.scorer.values import parse_number

MAX_COLUMNS = 10_000
_SEPARATORS = "\t,;|"
_HEADER_WITHIN = 30
# Criteo's columns as its Parquet files and TorchRec name them.
_ALIASES = {
    **{f"I{i}": (f"integer_feature_{i}", f"int_{i - 1}") for i in range(1, 14)},
    **{f"C{i}": (f"categorical_feature_{i}", f"cat_{i - 1}") for i in range(1, 27)},
}


@dataclass(frozen=True)
class Layout:
    """How one file is laid out, as its first lines show."""

    #: The place of each of the schema's columns that the file has.
    places: dict[str, int]
    width: int
    separator: str = ""
    #: Lines before the first row.
    top: int = 0
    #: Whether an editor has dropped the tabs at line ends.
    stripped: bool = False
    notices: tuple[str, ...] = ()
    #: The one value of each column that the file lacks: that in its path, or None for missing.
    constants: dict[str, str | None] = field(default_factory=dict)
    #: In JSON Lines, the key at each place.
    keys: tuple[str, ...] = ()

    def has(self, column: str) -> bool:
        return column in self.places or column in self.constants

    def with_notices(self, *notices: str) -> "Layout":
        return replace(self, notices=(*self.notices, *notices))

    def describe(self, padded: int) -> list[str]:
        """The notices for the user on how the file was read."""
        short = f"{padded:,} short rows were padded, because the tabs at line ends are gone"
        return [*self.notices, short] if padded else [*self.notices]


def find_layout(lines: list[str], config: FileForm, schema: Schema, file: str) -> Layout:
    """The layout of a text file that begins with these lines."""
    layout = _with_header(lines, config, schema, file)
    layout = layout or _without_header(lines, config, schema, file)
    rows = [line for line in lines[layout.top :] if line.strip()]
    if layout.separator != "\t" or any(row.rstrip("\r").endswith("\t") for row in rows):
        return layout
    # One short row is more likely damage than an editor's work.
    short = sum(row.count("\t") + 1 < layout.width for row in rows)
    return replace(layout, stripped=short >= max(2, len(rows) / 100))


def locate_columns(names: Sequence[str], config: FileForm, schema: Schema, file: str) -> Layout:
    """The layout of a file with these columns.

    One that it lacks is taken from its Hive partitions, or is missing if it is optional. Else only
    columns that are no input of the model may be absent.
    """
    _check_width(len(names), file)
    names = _unnumbered(names, config, schema)
    found = find_columns(names, config, schema)
    partitions = partition_values(file)
    in_path, values = find_columns([*partitions], config, schema), [*partitions.values()]
    constants = {name: values[places[-1]] for name, places in in_path.items() if name not in found}
    absent = [name for name in schema.names if name not in found and name not in constants]
    optional = [name for name in absent if name in config.optional_columns]
    if absent := [name for name in absent if name in schema.inputs and name not in optional]:
        near = difflib.get_close_matches(absent[0], names, n=1)
        advice = "Correct the recipe's columns or the file, or list it in data.optional_columns."
        if any("\ufffd" in name for name in names):
            advice = "Its header is not UTF-8: set data.encoding."
        elif _has_criteo_features(schema):
            advice = "For columns other than Criteo's, `clickmill init FILE` writes a recipe."
        elif near and near[0] not in schema.names:
            advice = f"Did you mean {near[0]!r}?"
        problem = f"{file} has no column {_listed(absent)}; it has {_listed(names)}"
        raise UserError(f"{problem}. {advice}")
    for name, places in found.items():
        if len(places) > 1:
            numbers = " and ".join(str(place + 1) for place in places[:2])
            raise UserError(f"In {file}, columns {numbers} are both {name!r}. Rename one of them.")
    first = {name: places[0] for name, places in found.items()}
    layout = Layout(first, len(names), constants=constants | dict.fromkeys(optional))
    notice = f"it has no column {_listed(optional)}, so that is read as missing"
    return layout.with_notices(notice) if optional else layout


def guess_names(lines: list[str], config: FileForm, file: str) -> tuple[list[str], FileForm]:
    """The column names of a text file that has no schema, and the form to read it by."""
    if "\ufffd" in "".join(lines):
        raise UserError(f"{file} is not UTF-8. Name its encoding, as in --set data.encoding=cp1252")
    shapes = _shapes(lines, config)
    separator, width = max(shapes, key=lambda shape: (shape[1] > 1, shapes[shape], shape[1]))
    _check_width(width, file)
    if width == 1:
        raise UserError(f"{file} has only one column. Name its separator: --set data.separator=…")
    for number, line in enumerate(lines[config.skip_lines :], config.skip_lines):
        row = split_line(line, separator, config.quoted)
        if len(row) == width and sum(map(bool, row)) > 1:
            names = [cell.strip() for cell in row]
            if not config.column_names and _is_header(names):
                return names, config
            names = config.column_names or [f"column_{place + 1}" for place in range(width)]
            return names, config.model_copy(update={"column_names": names, "skip_lines": number})
    raise UserError(f"{file} has no rows. Give a file with some.")


def _is_header(fields: Sequence[str]) -> bool:
    """Whether a first row of unknown columns can be their names."""
    for cell in fields:
        with suppress(ValueError):
            if not math.isnan(parse_number(cell)):
                return _are_numbered(fields)
    return True


def split_line(line: str, separator: str, quoted: bool = True) -> list[str]:
    line = line.rstrip("\r")
    if quoted and '"' in line:
        with suppress(csv.Error):
            return next(csv.reader([line], delimiter=separator, skipinitialspace=separator != " "))
    return line.split(separator)


def _with_header(lines: list[str], config: FileForm, schema: Schema, file: str) -> Layout | None:
    best: tuple[int, int, str, list[str]] = (0, 0, "", [])
    candidates = lines[config.skip_lines : config.skip_lines + _HEADER_WITHIN]
    for number, line in enumerate(candidates, config.skip_lines):
        for separator in _separators(line, config):
            fields = [cell.strip() for cell in split_line(line, separator, config.quoted)]
            _check_width(len(fields), file)
            found = len(find_columns(_unnumbered(fields, config, schema), config, schema))
            if found > best[0]:
                best = found, number, separator, fields
        if best[0] > len(schema.features):
            break
    found, number, separator, fields = best
    if not found or (_by_position(config, schema) and found <= len(schema.features) // 2):
        return None
    layout = locate_columns(fields, config, schema, file)
    titles = [line for line in lines[config.skip_lines : number] if line.strip(f" \r{separator}")]
    for title in titles:
        if sum(map(bool, split_line(title, separator))) > max(2, len(fields) // 2):
            raise UserError(
                f"{file} has its header on line {number + 1}, below what look like rows. Move it "
                f"up, or set data.skip_lines = {number} to leave them out."
            )
    notice = f"the text above the header on line {number + 1} was passed over"
    layout = replace(layout, separator=separator, top=number + 1)
    return layout.with_notices(notice) if titles else layout


def _without_header(lines: list[str], config: FileForm, schema: Schema, file: str) -> Layout:
    choices = _by_position(config, schema)
    filled = [line for line in lines[config.skip_lines :] if line.strip()]
    first = filled[0] if filled else ""
    if not choices:
        raise UserError(
            f"{file} has no header that names the recipe's columns; it begins {first[:60]!r}. "
            "Set data.column_names if it has none, or else check data.separator and data.encoding."
        )
    full = max(choices)
    shapes = _shapes(lines, config).most_common()
    if not (fits := [(shape, n) for shape, n in shapes if shape[1] in (*choices, full + 1)]):
        width = max(len(split_line(first, s, config.quoted)) for s in _separators(first, config))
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
    notices: tuple[str, ...] = ()
    if (fields := choices.get(width)) is None:
        rows = [split_line(line, separator, config.quoted) for line in filled]
        rows = [row for row in rows if len(row) == width]
        if _has_criteo_features(schema) and _are_labels(rows, 1) and not _are_labels(rows, 0):
            fields = [config.id_column or "", *choices[full]]
            notices = (f"the first of its {width} columns was taken as a row id",)
        elif not any(row[-1].strip() for row in rows):
            fields = [*choices[full], ""]
        else:
            raise UserError(
                f"{file} has {width} columns and no header, and {full} are expected. Name all of "
                "them in data.column_names."
            )
    layout = locate_columns(fields, config, schema, file)
    return replace(layout, separator=separator, top=config.skip_lines).with_notices(*notices)


def _shapes(lines: list[str], config: FileForm) -> Counter[tuple[str, int]]:
    """How many lines have each width, under each separator that the file could have."""
    filled = [line for line in lines[config.skip_lines :] if line.strip()]
    return Counter(
        (mark, len(split_line(line, mark, config.quoted)) if '"' in line else line.count(mark) + 1)
        for mark in _separators("".join(filled), config)
        for line in filled
        if mark in line or mark == (config.separator or "\t")  # A lone column is counted once.
    )


def _separators(text: str, config: FileForm) -> list[str]:
    """The separators to try: the likeliest, and any others that the text holds."""
    first, *others = list(config.separator or _SEPARATORS)
    return [first, *(mark for mark in others if mark in text)]


def find_columns(names: Sequence[str], config: FileForm, schema: Schema) -> dict[str, list[int]]:
    """Where each of the schema's columns could be. An exact name beats one in another case."""
    wanted, spellings = _spellings(schema, config.label, config.id_column)
    matches: dict[str, list[int]] = {}
    for place, name in enumerate(names):
        for column in spellings.get(fold_name(name), ()):
            matches.setdefault(column, []).append(place)
    found = {}
    for column in sorted(matches, key=wanted.__getitem__):
        name = config.label if column == schema.label else column
        exact = [place for place in matches[column] if names[place] == name]
        if places := exact or [place for place in matches[column] if names[place] not in wanted]:
            found[column] = places
    return found


@functools.lru_cache(maxsize=16)  # Each of a file's first lines is tried as its header.
def _spellings(
    schema: Schema, label: str, id_column: str | None
) -> tuple[dict[str, int], dict[str, list[str]]]:
    """The wanted columns, numbered, and those that each folded name could mean."""
    wanted = dict.fromkeys([*schema.names, *filter(None, [id_column])])
    aliases = _ALIASES if _has_criteo_features(schema) else {}
    spellings: dict[str, list[str]] = {}
    for column in wanted:
        for name in (label if column == schema.label else column, *aliases.get(column, ())):
            spellings.setdefault(fold_name(name), []).append(column)
    return {column: number for number, column in enumerate(wanted)}, spellings


def _unnumbered(names: Sequence[str], config: FileForm, schema: Schema) -> Sequence[str]:
    """The names by position in place of mere numbers, unless the schema itself uses those."""
    if _are_numbered(names) and len(find_columns(names, config, schema)) < len(schema.inputs):
        return _by_position(config, schema).get(len(names), names)
    return names


def _are_numbered(names: Sequence[str]) -> bool:
    """Whether these are the names that Spark, pandas or Polars give to unnamed columns."""
    first = re.fullmatch(r"([^0-9]*)([01])", names[0].strip()) if len(names) > 3 else None
    return first is not None and all(
        name.strip() == f"{first[1]}{number}" for number, name in enumerate(names, int(first[2]))
    )


def _by_position(config: FileForm, schema: Schema) -> dict[int, list[str]]:
    """The names of unnamed columns, by how many there are: with a label and without."""
    names = config.column_names
    if not names and _has_criteo_features(schema):
        names = [config.label, *CRITEO.features]
    choices = (names, [name for name in names if name != config.label])
    return {len(choice): choice for choice in choices if choice}


def _has_criteo_features(schema: Schema) -> bool:
    """Whether the features are Criteo's, whatever the label's name and the id rule."""
    return (schema.dense, schema.with_clock(None).features) == (CRITEO.dense, CRITEO.features)


def _are_labels(rows: list[list[str]], place: int) -> bool:
    return sum(row[place].strip() in ("0", "1", "0.0", "1.0") for row in rows) > 0.9 * len(rows)


def _check_width(width: int, file: str) -> None:
    if width > MAX_COLUMNS:
        raise UserError(
            f"{file} has {width:,} columns, and the limit is {MAX_COLUMNS:,}. Give a file with "
            "one row to a line, and without the columns that are not needed."
        )


def _listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:6]) + (", …" if names[6:] else "")
