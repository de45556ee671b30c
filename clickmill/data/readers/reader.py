"""Opening a click log of any form as pieces that can be parsed side by side."""

import io
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, TypeVar

import pyarrow as pa

from clickmill.config.data import DataConfig
from clickmill.config.file_form import FileForm
from clickmill.core import urls
from clickmill.core.errors import UserError
from clickmill.data.files.delta import is_row_tracking
from clickmill.data.files.listing import MULTI_HOT, Lister, is_array, is_named, matches, members
from clickmill.data.files.partitions import partition_values
from clickmill.data.files.unpacking import Content, Enough, head_of, unpacked
from clickmill.data.readers import json_lines, text
from clickmill.data.readers.arrays import open_arrays
from clickmill.data.readers.columnar import Columnar, kind_of, open_columnar
from clickmill.data.readers.layout import (
    NO_LABEL,
    UNLABELLED,
    Layout,
    filled_lines,
    find_columns,
    find_layout,
    guess_names,
    is_quoted,
    locate_columns,
)
from clickmill.data.readers.parsing import OPENING_ROWS, Parser, Piece
from clickmill.schema.columns import CRITEO, Schema

T = TypeVar("T")
_SAMPLED_GROUPS = 16


@dataclass(frozen=True)
class Log:
    """An open file: its pieces, and the parser for any of them."""

    parser: Parser
    #: Each piece, with the bytes of the file read by its end. Every reading gives the same pieces.
    pieces: Iterator[tuple[Piece, int]]
    #: Whether the pieces are spans, which another machine can read for itself.
    spanned: bool = False


def open_log(
    path: str, name: str, config: FileForm, schema: Schema, training: bool
) -> AbstractContextManager[Log]:
    """Read the schema's columns, by its id rule, from a local file whose form ``config`` gives.

    ``name`` is what messages call the file. Training needs every label; scoring needs none.
    """
    if training:
        config = config.model_copy(update={"id_column": None})
    parser = Parser(name, Layout({}, 0), config, schema, training)
    if is_array(name) or schema.format == "torchrec":
        return _of_arrays(path, parser)
    return _open(path, parser, training)


def open_any(path: str, name: str, config: FileForm) -> AbstractContextManager[Log]:
    """Open a file whose columns are not known. Its parser's ``fields`` gives all of them.

    Where the file has no header, the parser's config has the ``column_names`` that were made up.
    It is opened for a sample, so of a long Parquet file only some row groups are read.
    """
    config = config.model_copy(update={"label": NO_LABEL, "optional_columns": []})
    parser = Parser(name, Layout({}, 0), config, Schema.of(NO_LABEL), training=False)
    return _open(path, parser, training=True)


def first_piece(
    path: str, name: str, config: FileForm, schema: Schema
) -> tuple[pa.RecordBatch, int] | None:
    """The training rows of a file's first piece, if it has one, and the bytes read by its end."""
    first = None
    with suppress(Enough), open_log(path, name, config, schema, training=True) as log:
        for piece, offset in log.pieces:
            first = log.parser.parse(piece).batch, offset
            raise Enough
    return first


@contextmanager
def _open(path: str, parser: Parser, training: bool) -> Iterator[Log]:
    name = parser.name
    with unpacked(path, name, parser.config.member, training) as content:
        head = content.stream.peek()
        if head.startswith(b"\x93NUMPY"):
            raise UserError(
                f"{name} is a NumPy file, but not one of X_dense.npy, X_sparse.npy and "
                "X_labels.npy, as TorchRec's converters name them. Rename it, or leave it out."
            )
        if kind := kind_of(head, name):
            most_groups = _SAMPLED_GROUPS if parser.schema.label == NO_LABEL else None
            with open_columnar(kind, content.stream, path, name, most_groups) as table:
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
    if files[0].endswith(MULTI_HOT) and not config.lists_with_slots:
        with open_arrays(files[0]) as arrays:
            implied["lists"] = arrays.lists
    return implied


def in_order(jobs: Iterable[tuple[Future[T], int]], ahead: int) -> Iterator[tuple[T, int]]:
    """The results of jobs that are submitted as they are drawn, at most ``ahead`` at a time."""
    pending: deque[tuple[Future[T], int]] = deque()
    jobs = iter(jobs)
    try:
        pending += islice(jobs, ahead)
        while pending:
            future, offset = pending.popleft()
            yield future.result(), offset
            pending += islice(jobs, 1)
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
            "ones. Give the raw logs, or train on such files alone."
        )
    with open_arrays(path) as arrays:
        if arrays.lists.keys() != lists.keys():
            found, wanted = ("one-hot", "multi-hot") if lists else ("multi-hot", "one-hot")
            problem = f"{name} is {found}, and this model or recipe is for {wanted} files"
            raise UserError(f"{problem}. Give files of one kind.")
        if parser.training and not arrays.labelled:
            raise UserError(f"{name} has no labels. Leave it out.")
        layout = Layout({name: n for n, name in enumerate(CRITEO.names)}, len(CRITEO.names))
        size = sum(map(os.path.getsize, members(path)))
        pieces = ((batch, int(share * size)) for batch, share in arrays.batches)
        yield Log(replace(parser, layout=layout), pieces)


def _of_columns(table: Columnar, size: int, parser: Parser) -> Log:
    clock, is_unknown = parser.schema.clock, parser.schema.label == NO_LABEL
    if is_unknown:
        parser = _with_all_columns(parser, [n for n in table.names if not is_row_tracking(n)])
    names = [*table.names, *_added_to_table(table.names, parser)]
    layout = locate_columns(names, parser.config, parser.schema, parser.name)
    stored = {name: names[at] for name, at in layout.places.items() if at < len(table.names)}
    times = stored.keys() if is_unknown else stored.keys() & {clock and clock.column}
    instants = [name for name in times if stored[name] in table.instants]

    def renamed(batch: pa.RecordBatch) -> pa.RecordBatch:
        found = {
            name: batch[stored[name]] if name in stored else pa.nulls(len(batch), pa.string())
            for name in layout.places
        }
        for name in instants:
            found[name] = found[name].cast(pa.timestamp(found[name].type.unit, "UTC"))
        return pa.record_batch(found)

    if not stored:
        raise UserError(f"{parser.name} has none of the recipe's columns. Leave it out.")
    parser, batches = _with_layout(parser, layout), table.batches([*dict.fromkeys(stored.values())])
    pieces = ((renamed(batch), int(share * size)) for batch, share in batches)
    if first := [*islice(pieces, 1)]:
        parser = parser.after_opening(first[0][0].slice(0, OPENING_ROWS))
    return Log(parser, chain(iter(first), pieces))


def _added_to_table(names: list[str], parser: Parser) -> list[str]:
    """The wanted columns that a Delta table gained after this file was written. They are null."""
    config, schema = parser.config, parser.schema
    found = find_columns([*names, *partition_values(parser.name)], config, schema)
    needed = schema.names if parser.training else schema.inputs
    if {*needed} <= {*found, *config.optional_columns, UNLABELLED}:
        return []
    columns = Lister().table_columns(parser.name)
    places = find_columns(columns, config, schema)
    return [columns[at[0]] for name, at in places.items() if name not in found]


def _of_text(content: Content, path: str, parser: Parser) -> Log:
    name, config = parser.name, parser.config
    stream = text.as_utf8(content.stream, config.encoding, name)
    lines = text.first_lines(stream, name)
    if not filled_lines(lines[config.skip_lines :], config) and len(lines) < 1000:
        return Log(parser, iter(()))
    if json_lines.is_json_lines(lines[config.skip_lines :], name):
        # Spark and BigQuery leave out the keys of nulls, so one line does not tell the columns.
        head = [*islice(io.BytesIO(head_of(stream)), config.skip_lines, None)]
        if not (keys := json_lines.keys_of(head)):
            raise UserError(f"{name} begins as JSON Lines, but no line is a whole JSON object.")
        if parser.schema.label == NO_LABEL:
            flat = [key for key, kinds in keys.items() if dict not in kinds]
            parser = _with_all_columns(parser, flat, [key for key in flat if list in keys[key]])
        layout = json_lines.locate_keys([*keys], config, parser.schema, name)
        json_lines.check_spellings(head, layout, config, parser.schema, name)
        layout = layout if parser.training else json_lines.with_usual_keys(head, layout)
    else:
        if parser.schema.label == NO_LABEL:
            names, config = guess_names(lines, config, name)
            parser = _with_all_columns(replace(parser, config=config), names)
        layout = find_layout(lines, config, parser.schema, name)
    if content.chosen:
        layout = replace(layout, notices=(f"{content.chosen} was read", *layout.notices))
    opening = "\n".join(lines[layout.top :]).encode()
    parser = _with_layout(parser, layout).after_opening(opening)
    for _ in range(layout.top):
        stream.readline()
    quoted = not layout.keys and is_quoted(config, layout.separator)
    escapes = not layout.keys and bool(config.escapes)
    # With quotes or escapes, only a reader that comes from the start knows where a row ends.
    if stream.seekable() and not (escapes or (quoted and any('"' in line for line in lines))):
        spans = text.spans(path, stream.tell(), name)
        return Log(parser, ((span, span.stop) for span in spans), spanned=True)
    pieces = text.pieces(stream, name, text.PIECE_BYTES, quoted, escapes)
    return Log(parser, ((piece, content.offset()) for piece in pieces))


def _with_all_columns(parser: Parser, names: list[str], lists: Sequence[str] = ()) -> Parser:
    folded = {name.casefold() for name in names}
    names = [*names, *(k for k in partition_values(parser.name) if k.casefold() not in folded)]
    single = dict.fromkeys(name for name in names if name and name not in lists)
    return replace(parser, schema=Schema.of(NO_LABEL, (), single, dict.fromkeys(lists, 1)))


def _with_layout(parser: Parser, layout: Layout) -> Parser:
    label = parser.schema.label
    if parser.training and label != UNLABELLED and not layout.has(label):
        raise UserError(
            f"{parser.name} has no label: none of its {layout.width} columns is "
            f"{parser.config.label!r}. Train on labelled rows, or set data.label; this file can "
            "be scored with `clickmill predict`."
        )
    return replace(parser, layout=layout)
