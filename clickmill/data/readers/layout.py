"""A file's layout: its separator, its header, and the place of each of a schema's columns."""

import csv
import difflib
import functools
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from clickmill.config.file_form import FileForm
from clickmill.core.errors import UserError
from clickmill.data.files.partitions import partition_values
from clickmill.data.readers.escapes import UNQUOTED_SEPARATORS, without_escaped_separators
from clickmill.data.readers.header import are_numbered, is_header
from clickmill.data.readers.short_rows import Stripped, find_stripped
from clickmill.schema.columns import CRITEO, Schema
from clickmill.scorer.names import CRITEO_ALIASES, Names

MAX_COLUMNS = 10_000
#: The label of a file whose columns are not known. No file has this name.
NO_LABEL = "\0"
#: The label of a file that is read without one, such as a side table. It is 0 in every row.
UNLABELLED = "label(none)"
_HIVE = "\x01"
_SEPARATORS = f"\t,;|{_HIVE}"
_HEADER_WITHIN = 30


@dataclass(frozen=True)
class Layout:
    """How one file is laid out, as its first lines show."""

    #: The place of each of the schema's columns that the file has.
    places: dict[str, int]
    width: int
    separator: str = ""
    #: Lines before the first row.
    top: int = 0
    #: Set if an editor has evidently dropped the tabs at line ends.
    stripped: Stripped | None = None
    notices: tuple[str, ...] = ()
    #: The one value of each column that the file lacks: that in its path, or None for missing.
    constants: dict[str, str | None] = field(default_factory=dict)
    #: In JSON Lines, the key at each place.
    keys: tuple[str, ...] = ()
    #: In JSON Lines that are scored, the keys that are known to be no misspelling.
    usual_keys: frozenset[str] = frozenset()
    #: All the file's own names for columns. In JSON Lines, those of its first lines.
    names: tuple[str, ...] = field(default=(), compare=False)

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
    if layout.separator != "\t" or _has_trailing_tab(lines[layout.top :]):
        return layout
    rows = [split_line(line, "\t", config) for line in filled_lines(lines[layout.top :], config)]
    return replace(layout, stripped=find_stripped(rows, layout.width))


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
    constants: dict[str, str | None]
    constants = {name: values[places[-1]] for name, places in in_path.items() if name not in found}
    absent = [name for name in schema.names if name not in found and name not in constants]
    optional = [name for name in absent if name in config.optional_columns]
    if absent := [name for name in absent if name in schema.inputs and name not in optional]:
        near = difflib.get_close_matches(absent[0], names, n=1)
        advice = "Correct the recipe's columns or the file, or list it in data.optional_columns."
        if schema.clock and schema.clock.column in absent:
            advice = "Give a file that has the event time."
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
    constants |= dict.fromkeys(optional)
    layout = Layout(first, len(names), constants=constants, names=(*names,))
    notice = f"it has no column {_listed(optional)}, so that is read as missing"
    return layout.with_notices(notice) if optional else layout


def guess_names(lines: list[str], config: FileForm, file: str) -> tuple[list[str], FileForm]:
    """The column names of a text file that has no schema, and the form to read it by."""
    if "\ufffd" in "".join(lines):
        raise UserError(f"{file} is not UTF-8. Name its encoding, as in --set data.encoding=cp1252")
    shapes = _shapes(lines, config)
    separator, width = max(shapes, key=lambda s: (s[1] > 1, shapes[s], s[0] == _HIVE, s[1]))
    _check_width(width, file)
    if width == 1:
        raise UserError(f"{file} has only one column. Name its separator: --set data.separator=…")
    rows = [split_line(line, separator, config) for line in lines]
    # Where trailing tabs were stripped, most rows may be narrower than the header.
    may_be_short = separator == "\t" and not _has_trailing_tab(lines[config.skip_lines :])
    for number, row in enumerate(rows[config.skip_lines :], config.skip_lines):
        if (len(row) == width or (may_be_short and len(row) > width)) and sum(map(bool, row)) > 1:
            names = [cell.strip() for cell in row]
            if not config.column_names and is_header(names, rows[number + 1 :]):
                return names, config
            if may_be_short:
                width = max([width, *(w for (s, w), n in shapes.items() if s == "\t" and n > 1)])
            names = config.column_names or [f"column_{place + 1}" for place in range(width)]
            return names, config.model_copy(update={"column_names": names, "skip_lines": number})
    raise UserError(f"{file} has no rows. Give a file with some.")


def filled_lines(lines: Sequence[str], config: FileForm) -> list[str]:
    """The lines that hold more than separators, empty quotes and spaces."""
    blank = blank_characters(config.separator or _SEPARATORS)
    return [line for line in lines if line.strip(blank)]


def blank_characters(separator: str) -> str:
    """All that a blank line can hold. Old editors end a file with Ctrl-Z."""
    return f' \t\r\n"\x1a{separator}'


def is_quoted(config: FileForm, separator: str) -> bool:
    """Whether a double quote encloses a field."""
    return config.quoted and not (config.escapes and separator in UNQUOTED_SEPARATORS)


def split_line(line: str, separator: str, config: FileForm) -> list[str]:
    """The fields of one line, for judging a file's layout."""
    line = line.rstrip("\r")
    if config.escapes:
        line = without_escaped_separators(line, separator)
    if '"' in line and is_quoted(config, separator):
        with suppress(csv.Error):
            return next(csv.reader([line], delimiter=separator, skipinitialspace=separator != " "))
    return line.split(separator)


def _with_header(lines: list[str], config: FileForm, schema: Schema, file: str) -> Layout | None:
    best: tuple[int, int, str, list[str]] = (0, 0, "", [])
    candidates = lines[config.skip_lines : config.skip_lines + _HEADER_WITHIN]
    for number, line in enumerate(candidates, config.skip_lines):
        for separator in _separators(line, config):
            fields = [cell.strip() for cell in split_line(line, separator, config)]
            _check_width(len(fields), file)
            named = find_columns(_unnumbered(fields, config, schema), config, schema)
            # In a file without a header, a row may hold the numbers that are the columns' names.
            if all(map(str.isdigit, fields)) and _by_position(config, schema):
                is_known = are_numbered(fields) or fields in _by_position(config, schema).values()
                if not is_known or filled_lines(lines[config.skip_lines : number], config):
                    continue
            elif config.column_names and all(map(str.isdigit, named)):
                continue
            if len(named) > best[0]:
                best = len(named), number, separator, fields
        if best[0] > len(schema.features):
            break
    found, number, separator, fields = best
    needed = {*schema.features} - {*config.optional_columns}
    if not found or (_by_position(config, schema) and found <= len(needed) // 2):
        return None
    layout = locate_columns(fields, config, schema, file)
    titles = filled_lines(lines[config.skip_lines : number], config)
    for title in titles:
        if sum(map(bool, split_line(title, separator, config))) > max(2, len(fields) // 2):
            raise UserError(
                f"{file} has its header on line {number + 1}, below what look like rows. Move it "
                f"up, or set data.skip_lines = {number} to leave them out."
            )
    notice = f"the text above the header on line {number + 1} was passed over"
    layout = replace(layout, separator=separator, top=number + 1)
    return layout.with_notices(notice) if titles else layout


def _without_header(lines: list[str], config: FileForm, schema: Schema, file: str) -> Layout:
    choices = _by_position(config, schema)
    filled = filled_lines(lines[config.skip_lines :], config)
    first = filled[0] if filled else ""
    if not choices:
        raise UserError(
            f"{file} has no header that names the recipe's columns; it begins {first[:60]!r}. "
            "Set data.column_names if it has none, or else check data.separator and data.encoding."
        )
    full = max(choices)
    shapes, widths = _shapes(lines, config), (*choices, full + 1)
    if not (fits := [(shape, n) for shape, n in shapes.most_common() if shape[1] in widths]):
        width = max(len(split_line(first, s, config)) for s in _separators(first, config))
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
    if separator == "\t" and width < full and shapes[separator, full] >= max(2, count / 10):
        width = full  # The shorter rows lack their last tab, and not the label.
    notices: tuple[str, ...] = ()
    if (fields := choices.get(width)) is None:
        rows = [split_line(line, separator, config) for line in filled]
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


def _has_trailing_tab(lines: Sequence[str]) -> bool:
    return any(line.endswith(("\t", "\t\r")) for line in lines)


def _shapes(lines: list[str], config: FileForm) -> Counter[tuple[str, int]]:
    """How many lines have each width, under each separator that the file could have."""
    filled = filled_lines(lines[config.skip_lines :], config)
    return Counter(
        (mark, len(split_line(line, mark, config)))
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
    return names_of(schema, config.label, config.id_column).find(names)


@functools.lru_cache(maxsize=16)  # Each of a file's first lines is tried as its header.
def names_of(schema: Schema, label: str, id_column: str | None) -> Names:
    """The names by which a file may call the schema's columns, and the id column."""
    aliases = CRITEO_ALIASES if _has_criteo_features(schema) else {}
    columns = [*schema.names, *filter(None, [id_column])]
    return Names({c: (label if c == schema.label else c, *aliases.get(c, ())) for c in columns})


def numeric_columns(schema: Schema) -> tuple[str, ...]:
    """The columns that are read as numbers."""
    return (*schema.labels, *schema.dense, *([schema.weight.name] if schema.weight else []))


def _unnumbered(names: Sequence[str], config: FileForm, schema: Schema) -> Sequence[str]:
    """The names by position in place of mere numbers, unless the schema itself uses those."""
    if are_numbered(names) and len(find_columns(names, config, schema)) < len(schema.inputs):
        return _by_position(config, schema).get(len(names), names)
    return names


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
