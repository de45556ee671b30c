"""Working out from a text file's first lines how it is laid out."""

import csv
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from clickmill.data import names
from clickmill.data.config import DataConfig
from clickmill.data.schema import CRITEO
from clickmill.errors import UserError

SEPARATORS = "\t,;|"
_HEADER_WITHIN = 30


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
    features = config.columns.columns[1:]
    best: tuple[int, int, str, list[str]] = (0, 0, "", [])
    for number, line in enumerate(lines[: config.skip_lines + _HEADER_WITHIN]):
        for separator in config.separator or SEPARATORS if number >= config.skip_lines else "":
            fields = [field.strip() for field in split_line(line, separator, config.quoted)]
            names.check_width(len(fields), file)
            found = len(names.find(fields, config))
            if found < len(features) and names.are_numbered(fields):
                fields = names.by_position(config).get(len(fields), fields)
                found = len(names.find(fields, config))
            if found > best[0]:
                best = found, number, separator, fields
        if best[0] > len(features):
            break
    found, number, separator, fields = best
    if not found or (names.by_position(config) and found <= len(features) // 2):
        return None
    layout = Layout(names.locate(fields, config, file), len(fields), separator, number + 1)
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
    choices = names.by_position(config)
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
        places = names.locate(choices[width], config, file)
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
    places = names.locate(fields, config, file)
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
