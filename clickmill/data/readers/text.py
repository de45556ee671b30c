"""Reading delimited text: decoding it, cutting it into pieces of rows, and splitting fields."""

import codecs
import csv
import io
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions, read_csv

from clickmill.config.file_form import FileForm
from clickmill.core.errors import UserError
from clickmill.data.files.unpacking import head_of, stream_of
from clickmill.data.readers.escapes import (
    SPARK_QUOTES,
    UNQUOTED_SEPARATORS,
    escapes_a_boundary,
    for_csv_module,
)
from clickmill.data.readers.layout import Layout, blank_characters, is_quoted, split_line
from clickmill.data.readers.rejects import Reject
from clickmill.schema.columns import CRITEO, Schema

PIECE_BYTES = 16 * 2**20
MAX_LINE_BYTES = 2**20
_SAMPLE_LINES = 1100
_UNDECODED = re.compile("[\udc80-\udcff]")
_LAST_ROWS = 50


@dataclass(frozen=True)
class Span:
    """A byte range of a plain file: a piece that the parsing worker reads by itself."""

    path: str
    start: int
    stop: int

    def read(self) -> bytes:
        with open(self.path, "rb") as file:
            file.seek(self.start)
            return file.read(self.stop - self.start)


@dataclass
class Fields:
    """A piece's wanted columns, split into fields but not yet converted."""

    table: pa.Table
    #: The line of each row, counted from 0 at the start of the piece.
    lines: np.ndarray
    rejects: list[Reject] = field(default_factory=list)
    #: How many rows lacked their trailing empty fields.
    padded: int = 0
    #: How many lines of nothing but separators were passed over.
    empty: int = 0


def as_utf8(stream: io.BufferedReader, encoding: str | None, name: str) -> io.BufferedReader:
    """Decode a stream to UTF-8 without a byte-order mark, with lines that end in LF or CRLF."""
    head = stream.peek()
    found = json.detect_encoding(head)
    if encoding is None and found == "utf-8" and b"\0" in head[:256]:
        raise UserError(
            f"{name} is not text, Parquet, ORC or Arrow, plain or in gzip, zstd, bzip2, xz, zip "
            "or tar. Convert it to one of those; if it is text, set data.encoding."
        )
    if found == "utf-8-sig":
        stream.read(len(codecs.BOM_UTF8))
        encoding = "utf-8"
    elif encoding is None or found in ("utf-16", "utf-32"):  # A BOM overrules the setting.
        encoding = found
    # UTF-8 stays as it is, so that a plain file can be cut into spans.
    if encoding == "utf-8" and (b"\n" in head or b"\r" not in head[:-1]):
        return stream
    decoded = io.TextIOWrapper(stream, encoding)

    def read(count: int) -> bytes:
        try:
            return decoded.read(count).encode()
        except UnicodeError:
            advice = "Copy it again, or set data.encoding."
            raise UserError(f"{name} is cut off, or is not {encoding} text. {advice}") from None

    return stream_of(read)


def first_lines(stream: io.BufferedReader, name: str) -> list[str]:
    """Peek at the stream's first whole lines, without consuming them."""
    head = head_of(stream)
    lines = [*islice(io.BytesIO(head), _SAMPLE_LINES)]
    lines[:1] = [line.removeprefix(codecs.BOM_UTF8) for line in lines[:1]]
    _check_line_length(max(map(len, lines), default=0), name)
    if len(head) > MAX_LINE_BYTES and not lines[-1].endswith(b"\n"):
        lines.pop()
    return [line.removesuffix(b"\n").decode(errors="replace") for line in lines]


def spans(path: str, start: int, name: str) -> Iterator[Span]:
    """Cut a plain file from ``start`` into spans of whole lines, reading only at the cuts."""
    with open(path, "rb") as file:
        end = os.fstat(file.fileno()).st_size
        while start < end:
            file.seek(start + PIECE_BYTES)
            stop = min(start + PIECE_BYTES + len(_read_line(file, name)), end)
            yield Span(path, start, stop)
            start = stop


def pieces(
    stream: Any, name: str, size: int, quoted: bool, escapes: bool = False
) -> Iterator[bytes]:
    """Cut the rest of a stream into pieces of whole rows. Only the last can lack a newline."""

    def quotes_in(part: bytes) -> int:
        if not quoted or b'"' not in part:
            return 0
        return (re.sub(rb"\\.", b"", part) if escapes else part).count(b'"')

    while start := stream.read(size):
        parts = [start + _read_line(stream, name)]
        quotes, extra = quotes_in(parts[0]), 0
        # A field may hold line breaks. The limit is for a stray quote that never closes.
        while quotes % 2 or (escapes and parts[-1].endswith(b"\\\n")):
            if extra >= MAX_LINE_BYTES or not (line := _read_line(stream, name)):
                break
            parts.append(line)
            quotes, extra = quotes + quotes_in(line), extra + len(line)
        yield b"".join(parts)


def count_lines(text: bytes, name: str) -> int:
    ends = np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n"))
    _check_line_length(int(np.diff(ends, prepend=-1).max()) - 1, name)
    return len(ends)


def split_regular(text: bytes, lines: int, layout: Layout, config: FileForm) -> Fields | None:
    """The fast path, in Arrow. Returns None unless every line is one row of the right width."""
    quoted = is_quoted(config, layout.separator)
    if config.escapes and (escapes_a_boundary(text, layout.separator) or b'\\"' in text):
        return None
    # Arrow accepts a quote that is never closed, and would take later rows into its field.
    if quoted and b'"' in text:
        mark = f"\\x{ord(layout.separator):02x}"
        pattern = rf'\A(?:(?:"(?:[^"\n]|"")*"|[^"\n{mark}]*)(?:{mark}|\r?\n))*\z'
        if not pc.match_substring_regex(pa.scalar(text, pa.large_binary()), pattern).as_py():
            return None
    used = sorted({str(place) for place in layout.places.values()})
    names, types = [*map(str, range(layout.width))], dict.fromkeys(used, pa.large_string())
    reading = ReadOptions(column_names=names, use_threads=False, block_size=len(text) + 1)
    parsing = ParseOptions(delimiter=layout.separator, quote_char='"' if quoted else False)
    converting = ConvertOptions(include_columns=used, column_types=types)
    try:
        table = read_csv(pa.BufferReader(text), reading, parsing, converting)
    except pa.ArrowInvalid:
        return None
    if table.num_rows != lines or _has_blank_line(text, table, layout.separator):
        return None
    columns = {name: table[str(place)] for name, place in layout.places.items()}
    return Fields(pa.table(columns), np.arange(lines))


def split_any(text: bytes, layout: Layout, config: FileForm, schema: Schema, most: int) -> Fields:
    """The slow path, in Python. Handles blank lines, quoted line breaks and ``most`` bad rows."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    lines, separator = io.BytesIO(text), layout.separator
    stripped = None if re.search(rb"\t\r?\n", text) else layout.stripped
    name_at = {place: name for name, place in layout.places.items()}
    rows, numbers = [], []
    rejects: list[Reject] = []
    next_number = padded = empty = 0
    while len(rejects) < most and (line := lines.readline()):
        number, next_number = next_number, next_number + 1
        try:
            row, more = _read_row(line, lines, separator, config)
            next_number += more
        except csv.Error:
            advice = "if quotes are ordinary text, set data.quoted = false"
            if b'\\"' in line:
                advice = SPARK_QUOTES
                if separator not in UNQUOTED_SEPARATORS:
                    advice += ", or for a database's backslash escapes set data.escapes = true"
            reason = f"a quote is not closed where its field ends ({advice})"
            rejects.append(Reject(number, None, reason))
            continue
        # A writer gives the missing value of a lone column its quotes, so that it is no blank line.
        is_lone_value = len(row) == layout.width == 1 and b'"' in line
        if not (is_lone_value or any(each.strip(" \t\x1a") for each in row)):
            empty += len(row) > 1
            continue
        is_short = stripped and layout.width / 2 < len(row) < layout.width
        if stripped and is_short and not stripped.lost_a_field(row):
            row += [""] * (layout.width - len(row))
            padded += 1
        if len(row) != layout.width:
            reason = f"expected {layout.width} columns, found {len(row)}"
            column = name_at.get(len(row)) if len(row) > 1 and not is_short else None
            start = lines.tell() - len(line)
            if is_short:
                reason += ", and its values show that a field before the last is lost"
            elif config.escapes is None and escapes_a_boundary(
                text[max(start - 2, 0) : lines.tell()], separator
            ):
                reason += " (if it has backslash escapes, set data.escapes = true)"
            rejects.append(Reject(number, column, reason))
        elif not (line.isascii() and next_number == number + 1) and (
            wrong := [name for place, name in name_at.items() if _UNDECODED.search(row[place])]
        ):
            rejects.append(Reject(number, wrong[0], "the text is not UTF-8 (set data.encoding)"))
        else:
            rows.append(row)
            numbers.append(number)
    columns = {
        name: pa.array([row[place] for row in rows], pa.large_string())
        for name, place in layout.places.items()
    }
    return Fields(pa.table(columns), np.array(numbers, np.int64), rejects, padded, empty)


def empty_values(text: bytes, layout: Layout, fields: Fields) -> list[Reject]:
    """The first empty line of a file with one column. Left out, it would shift later scores."""
    if layout.width > 1 or len(fields.lines) == text.count(b"\n"):
        return []
    in_quotes = False
    for number, line in enumerate(io.BytesIO(text)):
        if not (in_quotes or line.strip()):
            return [Reject(number, None, 'the line is empty; write a missing value as ""')]
        in_quotes ^= (in_quotes or line.startswith(b'"')) and line.count(b'"') % 2 == 1
    return []


def how_cut_off(text: bytes, layout: Layout, config: FileForm, schema: Schema) -> str | None:
    """Say where a piece without a final newline was truncated, or None if it looks complete."""
    lines = [line.decode(errors="replace") for line in text.rsplit(b"\n", _LAST_ROWS)[-_LAST_ROWS:]]
    *earlier, last = (split_line(line, layout.separator, config) for line in lines)
    is_blank = not lines[-1].strip(blank_characters(layout.separator))
    if is_blank or (is_quoted(config, layout.separator) and '"' in lines[-1]):
        return None
    place = len(last) - 1
    if place in (layout.places.get(name) for name in schema.sparse):
        lengths = {len(row[place]) for row in earlier if len(row) > place} - {0}
        if schema.with_extras(()) == CRITEO:
            if lengths <= {8} and re.fullmatch("[0-9a-fA-F]{1,7}", last[-1]):
                return "inside an id"
        elif len(earlier) > 20 and len(lengths) == 1 and 0 < len(last[-1]) < min(lengths):
            return "inside an id"
    whole = len(last) >= layout.width or (layout.stripped and last[-1])
    return None if whole else "in the middle of a row"


def _has_blank_line(text: bytes, table: pa.Table, separator: str) -> bool:
    """Whether a line has nothing but separators. The text is searched only if a row is empty."""
    empty = pa.array(np.ones(table.num_rows, bool))
    for column in table.columns:
        blank = pc.equal(pc.ascii_trim(column, " \t\x1a"), "")
        if not pc.any(empty := pc.and_(empty, blank)).as_py():
            return False
    marks = "".join(f"\\x{ord(mark):02x}" for mark in blank_characters(separator) if mark != "\n")
    return pc.match_substring_regex(
        pa.scalar(text, pa.large_binary()), rf"(?m)^[{marks}]+$"
    ).as_py()


def _check_line_length(length: int, name: str) -> None:
    if length > MAX_LINE_BYTES:
        advice = "Give a text file with one row to a line."
        raise UserError(f"{name} has a line of over {MAX_LINE_BYTES:,} bytes. {advice}")


def _read_line(stream: Any, name: str) -> bytes:
    line = stream.readline(MAX_LINE_BYTES + 1)
    _check_line_length(len(line), name)
    return line


def _read_row(
    line: bytes, rest: io.BytesIO, separator: str, config: FileForm
) -> tuple[list[str], int]:
    """Parse the row that starts on ``line``, and count its extra lines. Errors consume none."""
    quoted = b'"' in line and is_quoted(config, separator)
    if not (quoted or (config.escapes and b"\\" in line)):
        return _decoded(line).split(separator), 0
    start = rest.tell()
    lines = (_decoded(each) + "\n" for each in chain([line], rest))
    reader = csv.reader(
        (for_csv_module(each, separator) for each in lines) if config.escapes else lines,
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if is_quoted(config, separator) else csv.QUOTE_NONE,
        escapechar="\\" if config.escapes else None,
        skipinitialspace=quoted and separator != " ",
        strict=True,
    )
    try:
        return next(reader), reader.line_num - 1
    except csv.Error:
        rest.seek(start)
        raise


def _decoded(line: bytes) -> str:
    return line.rstrip(b"\r\n").decode(errors="surrogateescape")
