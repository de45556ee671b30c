"""Opening a click log of any form as pieces that can be parsed side by side."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from clickmill.config.data import DataConfig
from clickmill.core import urls
from clickmill.core.errors import UserError
from clickmill.core.schema import CRITEO, Schema
from clickmill.ingest import text
from clickmill.ingest.columnar import Columnar, kind_of, open_arrays, open_columnar
from clickmill.ingest.discovery import MULTI_HOT, is_array, is_named, matches, members
from clickmill.ingest.layout import Layout, find_layout, locate_columns, split_line
from clickmill.ingest.parsing import Parser, Piece
from clickmill.ingest.unpacking import Content, unpacked

T = TypeVar("T")


@dataclass(frozen=True)
class Log:
    """An open file: its pieces, and the parser for any of them."""

    parser: Parser
    #: Each with the bytes of the file read by its end. The same on every reading.
    pieces: Iterator[tuple[Piece, int]]
    #: Whether the pieces are spans, which another machine can read for itself.
    spanned: bool = False


@contextmanager
def open_log(
    path: str, name: str, config: DataConfig, schema: Schema, training: bool
) -> Iterator[Log]:
    """Read the schema's columns, by its id rule, from a local file whose form ``config`` gives.

    ``name`` is what messages call the file. Training needs every label; scoring needs none.
    """
    if training:
        config = config.model_copy(update={"id_column": None})
    parser = Parser(name, Layout({}, 0), config, schema, training)
    if is_array(name) or schema.format == "torchrec":
        with _of_arrays(path, parser) as log:
            yield log
        return
    with unpacked(path, name, config.member, training) as content:
        head = content.stream.peek()
        if head.startswith(b"\x93NUMPY"):
            raise UserError(
                f"{name} is a NumPy file, but not one of X_dense.npy, X_sparse.npy and "
                "X_labels.npy, as TorchRec's converters name them. Rename it, or leave it out."
            )
        if kind := kind_of(head):
            with open_columnar(kind, content.stream, path, name) as table:
                yield _of_columns(table, os.path.getsize(path), parser)
        else:
            yield _of_text(content, path, parser)


def implied_settings(config: DataConfig) -> dict[str, Any]:
    """What ``[data]`` leaves unsaid about TorchRec's files, if its first path has such."""
    files: list[str] = []
    with suppress(OSError):  # Reading them reports it.
        if config.paths and not urls.is_remote(config.paths[0]):
            files = matches(config.paths[0])
    files = [file for file in files if not any(is_named(file, each) for each in config.exclude)]
    if not files or not all(map(is_array, files)):
        return {}
    implied: dict[str, Any] = {"format": "torchrec"}
    if files[0].endswith(MULTI_HOT) and not config.lists:
        with open_arrays(files[0]) as arrays:
            implied["lists"] = arrays.lists
    return implied


def in_order(jobs: Iterable[tuple[Future[T], int]], ahead: int) -> Iterator[tuple[T, int]]:
    """The results of jobs that are submitted as they are drawn, at most ``ahead`` at a time."""
    pending: deque[tuple[Future[T], int]] = deque()
    try:
        for job in jobs:
            pending.append(job)
            if len(pending) >= ahead:
                future, offset = pending.popleft()
                yield future.result(), offset
        while pending:
            future, offset = pending.popleft()
            yield future.result(), offset
    finally:
        for future, _ in pending:
            future.cancel()


@contextmanager
def _of_arrays(path: str, parser: Parser) -> Iterator[Log]:
    name, lists = parser.name, dict(parser.schema.multi_hot)
    if not is_array(name):
        raise UserError(
            f"{name} is not one of TorchRec's NumPy files, and this model or recipe takes their "
            "converted values. Convert it in the same way, or train on raw logs instead."
        )
    if parser.schema.format != "torchrec":
        raise UserError(
            f"{name} holds values that TorchRec converted, and this model or recipe takes raw "
            'ones. Give the raw logs, or train on such files alone (data.format = "torchrec").'
        )
    with open_arrays(path) as arrays:
        if arrays.lists.keys() != lists.keys():
            kinds = ("one-hot", "multi-hot")[:: 1 if lists else -1]
            raise UserError(
                f"{name} is {kinds[0]}, and this model or recipe is for {kinds[1]} files. Give "
                "files of one kind."
            )
        if parser.training and not arrays.labelled:
            raise UserError(f"{name} has no labels. Leave it out, as with data.exclude.")
        layout = Layout({name: n for n, name in enumerate(CRITEO.names)}, len(CRITEO.names))
        size = sum(map(os.path.getsize, members(path)))
        pieces = ((batch, int(share * size)) for batch, share in arrays.batches)
        yield Log(replace(parser, layout=layout), pieces)


def _of_columns(table: Columnar, size: int, parser: Parser) -> Log:
    layout = locate_columns(table.names, parser.config, parser.schema, parser.name)
    stored = [table.names[place] for place in layout.places.values()]
    pieces = (
        (batch.select(stored).rename_columns([*layout.places]), int(share * size))
        for batch, share in table.batches([*dict.fromkeys(stored)])
    )
    return Log(_with_layout(parser, layout), pieces)


def _of_text(content: Content, path: str, parser: Parser) -> Log:
    name, config = parser.name, parser.config
    stream = text.as_utf8(content.stream, config.encoding, name)
    lines = text.first_lines(stream, name)
    if not any(line.strip() for line in lines[config.skip_lines :]) and len(lines) < 1000:
        return Log(parser, iter(()))
    layout = find_layout(lines, config, parser.schema, name)
    if content.chosen:
        layout = replace(layout, notices=(f"{content.chosen} was read", *layout.notices))
    _check_lists(lines, layout, parser)
    parser = _with_layout(parser, layout)
    for _ in range(layout.top):
        stream.readline()
    # Where fields are quoted, only a reader that comes from the start knows where a row ends.
    if stream.seekable() and not (config.quoted and any('"' in line for line in lines)):
        spans = text.spans(path, stream.tell(), name, text.PIECE_BYTES)
        return Log(parser, ((span, span.stop) for span in spans), spanned=True)
    pieces = text.pieces(stream, name, text.PIECE_BYTES, config.quoted)
    return Log(parser, ((piece, content.offset()) for piece in pieces))


def _with_layout(parser: Parser, layout: Layout) -> Parser:
    if parser.training and parser.schema.label not in layout.places:
        raise UserError(
            f"{parser.name} has no label: none of its {layout.width} columns is "
            f"{parser.config.label!r}. Train on labelled rows, or set data.label; this file can "
            "be scored with `clickmill predict`."
        )
    return replace(parser, layout=layout)


def _check_lists(lines: list[str], layout: Layout, parser: Parser) -> None:
    """With the wrong separator, each whole list would pass for one id."""
    if not parser.schema.multi_hot or parser.config.list_separator or not parser.config.quoted:
        return
    rows = [split_line(line, layout.separator) for line in lines[layout.top :]]
    for column, _ in parser.schema.multi_hot:
        cells = [row[layout.places[column]].strip() for row in rows if len(row) == layout.width]
        joined = "".join(cell for cell in cells if not cell.startswith("["))
        if "|" not in joined and (marks := [mark for mark in ",;^ " if mark in joined]):
            raise UserError(
                f"{parser.name}, column {column}: the lists hold {marks[0]!r} but never '|'. "
                "Set data.list_separator to the mark between their items."
            )
