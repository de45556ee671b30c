"""A look at the first rows of a file for which there is no recipe yet."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from clickmill.data import delimited, names, text
from clickmill.data.array_files import is_array
from clickmill.data.columnar import kind_of, open_columnar
from clickmill.data.config import DataConfig
from clickmill.data.layout import SEPARATORS, Layout, split_line
from clickmill.data.reader import open_log
from clickmill.data.unpacking import Enough, look, unpacked
from clickmill.data.values import parse_number
from clickmill.errors import UserError

_SAMPLE_BYTES = 8 * 2**20


@dataclass(frozen=True)
class Sample:
    table: pa.Table
    #: What ``[data]`` must say for the file to be read like this.
    settings: dict[str, Any]
    is_criteo: bool = False


def take_sample(path: str, name: str, config: DataConfig) -> Sample:
    if is_array(name):
        raise UserError(f"{name} needs no recipe. Give its folder to `clickmill run --data`.")
    sample = _as_criteo(path, name, config, True) or _as_criteo(path, name, config, False)
    with suppress(Enough), unpacked(path, name, config.member, training=True) as content:
        head, stream = look(content.stream, 8)
        if sample is None and (kind := kind_of(head)):
            with open_columnar(kind, path if content.plain else None, stream, name) as table:
                first = next(table.batches([*_usable(table.names, name)]), None)
                sample = first and Sample(pa.table(first[0]), {})
        elif sample is None:
            sample = _of_text(stream, name, config)
        raise Enough
    if sample is None or not sample.table.num_rows:
        raise UserError(f"{name} has no rows. Give a file with some.")
    return sample


def _as_criteo(path: str, name: str, config: DataConfig, training: bool) -> Sample | None:
    sample = None
    # Any true fault of the file shows again when it is read as other columns.
    with suppress(Enough, UserError), open_log(path, name, config, training) as log:
        for piece, _ in log.pieces:
            parsed = log.parser.parse(piece)
            unknown_header = any(reject.line == 0 for reject in parsed.rejects[:1])
            if not unknown_header and len(parsed.rejects) < parsed.batch.num_rows / 10:
                sample = Sample(pa.table(parsed.batch), {}, is_criteo=True)
            raise Enough
    return sample


def _of_text(stream: Any, name: str, config: DataConfig) -> Sample | None:
    lines, stream = text.first_lines(text.as_utf8(stream, config.encoding, name), name)
    filled = [(n, line) for n, line in enumerate(lines) if n >= config.skip_lines and line.strip()]
    if not filled:
        return None
    tables = {
        mark: [split_line(line, mark, config.quoted) for _, line in filled]
        for mark in config.separator or SEPARATORS
    }
    shapes = Counter((mark, len(row)) for mark in tables for row in tables[mark] if len(row) > 1)
    if not shapes:
        raise UserError(f"{name} has only one column. Name its separator: --set data.separator=…")
    separator, width = max(shapes, key=lambda shape: (shapes[shape], shape[1]))
    top, header = next(
        (
            (number, [field.strip() for field in row])
            for (number, _), row in zip(filled, tables[separator], strict=True)
            if len(row) == width and sum(map(bool, row)) > 1
        ),
        (0, [""] * width),
    )
    settings = {}
    if config.column_names or (any(map(_is_number, header)) and not names.are_numbered(header)):
        header = config.column_names or [f"column_{place + 1}" for place in range(width)]
        settings = {"column_names": header, "skip_lines": top}
    else:
        top += 1
    if "\ufffd" in "".join(lines):
        raise UserError(f"{name} is not UTF-8. Name its encoding, as in --set data.encoding=cp1252")
    for _ in range(top):
        stream.readline()
    piece = next(text.pieces(stream, name, _SAMPLE_BYTES, config.quoted), b"")
    layout = Layout(_usable(header, name), len(header), separator)
    return Sample(delimited.split_any(piece + b"\n", layout, config).table, settings)


def _usable(header: list[str], file: str) -> dict[str, int]:
    names.check_width(len(header), file)
    if twice := [name for name, count in Counter(header).items() if name and count > 1]:
        raise UserError(f"{file} has two columns named {twice[0]!r}. Rename one of them.")
    return {name: place for place, name in enumerate(header) if name}


def _is_number(field: str) -> bool:
    try:
        return parse_number(field) == parse_number(field)
    except ValueError:
        return False
