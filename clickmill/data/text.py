"""Text in any encoding as UTF-8, cut into pieces of whole rows."""

import codecs
import io
import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from clickmill.data.unpacking import look, stream_of
from clickmill.errors import UserError

PIECE_BYTES = 16 * 2**20
MAX_LINE_BYTES = 2**20
_SAMPLE_LINES = 1100
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


@dataclass(frozen=True)
class Span:
    """A piece that whoever parses it reads from the file."""

    path: str
    start: int
    stop: int

    def read(self) -> bytes:
        with open(self.path, "rb") as file:
            file.seek(self.start)
            return file.read(self.stop - self.start)


def as_utf8(stream: Any, encoding: str | None, name: str) -> Any:
    """The text without a byte-order mark, its lines ending in LF or CRLF."""
    head, stream = look(stream, 2**16)
    marked = [known for mark, known in _MARKS.items() if head.startswith(mark)]
    if marked or encoding is None:
        encoding = marked[0] if marked else _unmarked_encoding(head, name)
    if head.startswith(codecs.BOM_UTF8):
        stream.read(3)
    if encoding == "utf-8" and (b"\n" in head or b"\r" not in head[:-1]):
        return stream
    decoded, ready = io.TextIOWrapper(stream, encoding), io.BytesIO()

    def fill(buffer: memoryview) -> int:
        nonlocal ready
        if count := ready.readinto(buffer):
            return count
        try:
            ready = io.BytesIO(decoded.read(2**18).encode())
        except UnicodeError:
            raise UserError(
                f"{name} is cut off, or is not {encoding} text. Copy it again, or set "
                "data.encoding."
            ) from None
        return ready.readinto(buffer)

    return stream_of(fill)


def first_lines(stream: Any, name: str) -> tuple[list[str], Any]:
    """Whole lines from the start, and a stream that still begins with them."""
    head, stream = look(stream, 2 * MAX_LINE_BYTES)
    lines = [*islice(io.BytesIO(head), _SAMPLE_LINES)]
    check_line(max(map(len, lines), default=0), name)
    if len(head) == 2 * MAX_LINE_BYTES and not lines[-1].endswith(b"\n"):
        lines.pop()
    return [line.removesuffix(b"\n").decode(errors="replace") for line in lines], stream


def spans(file: Any, path: str, name: str, size: int) -> Iterator[Span]:
    """The rest of a plain file, found without reading it."""
    start, end = file.tell(), os.fstat(file.fileno()).st_size
    while start < end:
        file.seek(start + size)
        stop = min(start + size + len(_line(file, name)), end)
        yield Span(path, start, stop)
        start = stop


def pieces(stream: Any, name: str, size: int, quoted: bool) -> Iterator[bytes]:
    """The rest of a stream. Only the last piece can end without a newline."""
    while start := stream.read(size):
        parts, extra = [start, _line(stream, name)], 0
        quotes = sum(part.count(b'"') for part in parts if quoted and b'"' in part)
        # A quoted field may hold line breaks. The limit is for a stray quote that never closes.
        while quotes % 2 and extra < MAX_LINE_BYTES and (line := _line(stream, name)):
            parts.append(line)
            quotes, extra = quotes + line.count(b'"'), extra + len(line)
        yield b"".join(parts)


def check_line(length: int, name: str) -> None:
    if length > MAX_LINE_BYTES:
        raise UserError(
            f"{name} has a line of over {MAX_LINE_BYTES:,} bytes. Give a text file with one row "
            "to a line."
        )


def _line(stream: Any, name: str) -> bytes:
    line = stream.readline(MAX_LINE_BYTES + 1)
    check_line(len(line), name)
    return line


def _unmarked_encoding(head: bytes, name: str) -> str:
    first = head[:256]
    even, odd = first[0::2].count(0), first[1::2].count(0)
    if max(even, odd) > len(first) / 4 and min(even, odd) < len(first) / 50:
        return "utf-16-le" if odd > even else "utf-16-be"
    if even or odd:
        raise UserError(
            f"{name} is not text, Parquet or Arrow, plain or in gzip, zstd, bzip2, xz, zip or "
            "tar. Convert it to one of those; if it is text, set data.encoding."
        )
    return "utf-8"
