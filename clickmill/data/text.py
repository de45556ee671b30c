"""Cutting a text file, plain or gzip, into pieces of whole lines."""

import codecs
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from isal import igzip, isal_zlib

from clickmill.errors import UserError

PIECE_BYTES = 16 * 2**20
MAX_LINE_BYTES = 2**20


@dataclass(frozen=True)
class Piece:
    text: memoryview
    #: How far into the file on disk the piece ends.
    file_offset: int


def pieces(path: str, size: int = PIECE_BYTES) -> Iterator[Piece]:
    """The file's text. Only the last piece can end without a newline."""
    with open(path, "rb") as file:
        stream: Any = igzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
        try:
            if stream.peek(3)[:3] == codecs.BOM_UTF8:
                stream.read(3)
            while text := _whole_lines(stream, size, path):
                yield Piece(text, file.tell())
        except (EOFError, igzip.BadGzipFile, isal_zlib.error, zlib.error) as error:
            raise UserError(
                f"{path} is a cut-off or damaged gzip file ({error}). Copy or download it again."
            ) from None


def _whole_lines(stream: Any, size: int, path: str) -> memoryview:
    text = memoryview(bytearray(size + MAX_LINE_BYTES))
    filled = stream.readinto(text[:size])
    rest = stream.readline(MAX_LINE_BYTES)
    if len(rest) == MAX_LINE_BYTES:
        raise UserError(
            f"{path} has a line of over {MAX_LINE_BYTES:,} bytes. Give a text file with one row "
            "to a line."
        )
    text[filled : filled + len(rest)] = rest
    return text[: filled + len(rest)]
