"""Turning one piece of a file into rows as shards hold them."""

import io
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from clickmill.config.data import DataConfig
from clickmill.core.errors import UserError
from clickmill.data.readers import json_lines
from clickmill.data.readers.layout import Layout
from clickmill.data.readers.rejects import Reject
from clickmill.data.readers.text import (
    Fields,
    Span,
    count_lines,
    how_cut_off,
    split_any,
    split_regular,
)
from clickmill.labels.binary import negative_label, to_labels, to_other_labels
from clickmill.schema.columns import CRITEO, Clock, Column, Role, Schema
from clickmill.scorer.id_lists import check_separator, other_separator, to_id_lists
from clickmill.scorer.id_rules import ID_RULES, to_hashed_ids
from clickmill.scorer.times import to_calendar, to_times
from clickmill.scorer.values import BadValues, to_numbers, to_text, to_weights

Piece: TypeAlias = bytes | Span | pa.RecordBatch
#: So many rows at a file's start tell how it writes its labels and lists.
OPENING_ROWS = 1000
_SHOWN_CHARACTERS = 500
#: So far past ``data.max_bad_rows``, the rest of a piece is not looked at.
_SPARE_REJECTS = 1000


@dataclass(frozen=True)
class Parsed:
    """The good rows of a piece, and an account of its other lines."""

    batch: pa.RecordBatch
    #: The id column as text, when scoring a file that has it.
    carried: pa.Array | None = None
    lines: int = 0
    rejects: list[Reject] = field(default_factory=list)
    padded: int = 0


@dataclass(frozen=True)
class Parser:
    """All that it takes to parse any piece of one file, in any process."""

    name: str
    layout: Layout
    #: The file's form. The columns and the id rule are the schema's, whatever this says.
    config: DataConfig
    schema: Schema
    #: Training needs every label. Scoring needs none, and carries the id column.
    training: bool
    #: Whether the file writes a non-click as 0 or as -1, if its first rows show that.
    negative: int | None = None
    #: As in ``Source``.
    times: tuple[int, int] | None = None

    def parse(self, piece: Piece) -> Parsed:
        """Bad rows are left out and listed; a fault of the whole file is an error.

        A piece with more bad rows than are allowed may lack its later rows.
        """
        if isinstance(piece, Span):
            piece = piece.read()
        if isinstance(piece, bytes):
            return self._parse_text(piece)
        parsed = self._convert(self.fields(piece))
        rejects = [replace(reject, unit="row") for reject in parsed.rejects]
        return replace(parsed, lines=piece.num_rows, rejects=rejects)

    def fields(self, piece: Piece) -> Fields:
        """A piece's columns before they are converted."""
        if isinstance(piece, pa.RecordBatch):
            return self._with_constants(Fields(pa.table(piece), np.arange(piece.num_rows)))
        text = piece.read() if isinstance(piece, Span) else piece
        text += b"" if text.endswith(b"\n") else b"\n"
        regular = self._split_regular(text, count_lines(text, self.name))
        return regular or self._split_any(text)

    def after_opening(self, opening: bytes | pa.RecordBatch) -> "Parser":
        """The parser that holds the rest of a file to its first rows, which it checks."""
        schema, layout = self.schema, self.layout
        first_released = schema.id_rule == "fnv1a-63"
        wanted = (schema.label, *(schema.slots if first_released else dict(schema.multi_hot)))
        places = {name: place for name, place in layout.places.items() if name in wanted}
        if not places:
            return self
        narrow = replace(self, layout=replace(layout, places=places))
        table = narrow.fields(opening).table.slice(0, OPENING_ROWS)
        negative, notices = None, []
        for name in places:
            if name == schema.label:
                with suppress(ValueError, pa.ArrowException):  # Parsing reports it.
                    negative = negative_label(table[name])
            elif first_released:
                notices += self._doubts_of_first_rule(name, table[name])
            else:
                self._check_separator(name, table[name], self.config.list_separator)
        return replace(self, negative=negative, layout=layout.with_notices(*notices))

    @property
    def _most_rejects(self) -> int:
        return self.config.max_bad_rows + _SPARE_REJECTS

    def _check_separator(self, name: str, column: pa.Array, separator: str | None) -> None:
        try:
            check_separator(column, separator)
        except (ValueError, pa.ArrowException) as error:
            raise UserError(f"{self.name}, column {name}: {error}.") from None

    def _doubts_of_first_rule(self, name: str, column: pa.Array) -> list[str]:
        """Models of release 0.1.0 keep their scores, so what it took is only remarked on."""
        given, is_list = self.config.list_separator, name not in self.schema.sparse
        if is_list and self.layout.separator and self.config.quoted and not given:
            self._check_separator(name, column, None)
            if any(re.fullmatch(r"\{[^|]*,[^|]*\}", cell) for cell in column.to_pylist()):
                raise UserError(
                    f"{self.name}, column {name}: the id rule fnv1a-63, of release 0.1.0, cannot "
                    "read PostgreSQL's arrays. Export them with array_to_json, or train anew."
                )

        def ids(rule: str) -> list:
            to_ids = ID_RULES[rule]
            if is_list:
                return to_id_lists(column, given or "|", to_ids).to_pylist()
            return to_ids(column).tolist()

        try:
            then = ids("fnv1a-63")
        except (ValueError, pa.ArrowException):
            return []  # Parsing reports it.
        with suppress(ValueError):
            if then == ids("fnv1a-63-v2") and not (is_list and other_separator(column, given)):
                return []
        return [
            f"the id rule fnv1a-63, of release 0.1.0, takes the values of column {name} as they "
            "are written, so they must be written as in training; a model that is trained anew "
            "reads every spelling"
        ]

    def _parse_text(self, text: bytes) -> Parsed:
        if not text.endswith(b"\n"):
            if how := self._how_cut_off(text):
                raise UserError(
                    f"{self.name}, last line: the file ends {how}, so it was cut off. Copy it "
                    "again; if it is whole, end it with a newline."
                )
            text += b"\n"
        if (batch := self._parse_clean_criteo(text)) is not None:
            return Parsed(batch, lines=batch.num_rows)
        lines = count_lines(text, self.name)
        if regular := self._split_regular(text, lines):
            parsed = _with_text(self._convert(regular), text)
        # A line of nothing but separators is no bad row, and only the slow way passes over it.
        blank = f' \t\r"\x1a{self.layout.separator}'
        if not regular or not all(reject.text.strip(blank) for reject in parsed.rejects):
            parsed = _with_text(self._convert(self._split_any(text)), text)
        return replace(parsed, lines=lines)

    def _how_cut_off(self, text: bytes) -> str | None:
        if self.layout.keys:
            return "inside an object" if json_lines.is_cut_off(text) else None
        return how_cut_off(text, self.layout, self.config, self.schema)

    def _split_regular(self, text: bytes, lines: int) -> Fields | None:
        if self.layout.keys:
            fields = json_lines.split_typed(text, lines, self.layout, self.schema)
        else:
            fields = split_regular(text, lines, self.layout, self.config)
        return fields and self._with_constants(fields)

    def _split_any(self, text: bytes) -> Fields:
        layout, config, most = self.layout, self.config, self._most_rejects
        if layout.keys:
            fields = json_lines.split_untyped(text, layout, self.schema, config.decimal, most)
        else:
            fields = split_any(text, layout, config, self.schema.label in layout.places, most)
        return self._with_constants(fields)

    def _with_constants(self, fields: Fields) -> Fields:
        table, rows = fields.table, len(fields.lines)
        found = dict(zip(table.column_names, table.columns, strict=True))
        for name, value in self.layout.constants.items():
            found[name] = pa.repeat(pa.scalar(value, pa.large_string()), rows)
        return replace(fields, table=pa.table(found))

    def _parse_clean_criteo(self, text: bytes) -> pa.RecordBatch | None:
        labelled = CRITEO.label in self.layout.places
        order = {name: place for place, name in enumerate(CRITEO.names[not labelled :])}
        form = (self.schema, self.config.decimal, self.layout.places, self.layout.width)
        if form != (CRITEO, ".", order, len(order)) or self.layout.keys or self.layout.constants:
            return None
        if self.config.positive or self.negative == -1:
            return None
        # Imported here because loading the compiled parser takes a moment.
        from clickmill.data.readers.criteo import parse_clean

        return parse_clean(text, self.layout.separator, labelled)

    def _convert(self, fields: Fields) -> Parsed:
        table, schema = fields.table, self.schema
        rejects: dict[int, Reject] = {}
        arrays: dict[str, pa.Array] = {}
        for column in schema.columns:
            name = column.name
            try:
                if schema.clock and column.role == Role.TIME:
                    arrays |= self._times(table, schema.clock)
                elif column in schema.for_metrics:
                    arrays |= self._for_metrics(table, column)
                elif name not in schema.calendar:
                    arrays[name] = self._column(table, name)
            except BadValues as bad:
                for row, reason in islice(bad.reasons.items(), self._most_rejects):
                    rejects.setdefault(row, Reject(int(fields.lines[row]), name, reason))
                if len(bad.reasons) > self._most_rejects:
                    table = table.slice(0, row)
            except (ValueError, pa.ArrowException) as error:
                raise UserError(f"{self.name}, column {name}: {error}.") from None
        if rejects:
            good = np.setdiff1d(np.arange(table.num_rows), [*rejects], assume_unique=True)
            found = sorted([*fields.rejects, *rejects.values()], key=lambda reject: reject.line)
            rest = Fields(table.take(good), fields.lines[good], found, fields.padded)
            return self._convert(rest)
        if self.training and self.config.positive and schema.label in table.column_names:
            # The data checks look for values that earlier days lacked.
            text = to_text(table[schema.label])
            arrays[schema.columns[0].stored_text] = text.cast(pa.string())
        carried = None
        if not self.training and self.config.id_column in table.column_names:
            try:
                carried = to_text(table[self.config.id_column])
            except (ValueError, pa.ArrowException) as error:
                raise UserError(f"{self.name}, column {self.config.id_column}: {error}.") from None
        names = [*dict.fromkeys([*(column.stored for column in schema.columns), *arrays])]
        batch = pa.record_batch([arrays[name] for name in names], names=names)
        return Parsed(batch, carried, rejects=fields.rejects, padded=fields.padded)

    def _times(self, table: pa.Table, clock: Clock) -> dict[str, pa.Array]:
        """The time column and the calendar features. Scoring reads times only for those."""
        if not (self.training or clock.calendar):
            return {clock.column: pa.nulls(table.num_rows, pa.int64())}
        if clock.column not in table.column_names:
            raise ValueError("the file has no such column. Correct data.time, or the file")
        times = to_times(table[clock.column], clock.format, clock.timezone, self.training)
        if self.times:
            self._refuse_strays(times, *self.times)
        found = {clock.column: _nullable(times, times >= 0)}
        for name, part in self.schema.calendar.items():
            found[name] = _nullable(to_calendar(times, part, clock.timezone), times >= 0)
        return found

    def _refuse_strays(self, times: np.ndarray, since: int, until: int) -> None:
        reasons = {}
        for row in np.flatnonzero((times < since) | (times >= until))[: self._most_rejects + 1]:
            moment = np.datetime_as_string(times[row].astype("datetime64[us]"), "m", "UTC")
            side = "before" if times[row] < since else "after"
            reasons[int(row)] = f"the time {moment} lies far {side} the days of the other rows"
        if reasons:
            raise BadValues(reasons)

    def _for_metrics(self, table: pa.Table, column: Column) -> dict[str, pa.Array]:
        """Another label, the weight, the group or a segment. Scoring needs none of them."""
        name, rows = column.name, table.num_rows
        if self.training and name not in table.column_names:
            raise ValueError(
                "the file has no such column. Correct the recipe or the file, or list it in "
                "data.optional_columns"
            )
        absent = name not in self.layout.places and self.layout.constants.get(name) is None
        values = pa.nulls(rows, pa.string()) if absent else table[name]
        if column.role == Role.OTHER_LABEL:
            return {column.stored: pa.array(to_other_labels(values))}
        if column.role == Role.WEIGHT:
            values = pa.array(np.ones(rows)) if absent else values
            weights = to_weights(values, self.training, self.config.decimal)
            return {column.stored: pa.array(weights)}
        ids = to_hashed_ids(values)
        found = {column.stored: _nullable(ids, ids >= 0)}
        if column.role == Role.SEGMENT and self.training:
            found[column.stored_text] = to_text(values).cast(pa.string())
        return found

    def _column(self, table: pa.Table, name: str) -> pa.Array:
        schema, config = self.schema, self.config
        if name == schema.label:
            if name not in table.column_names:
                return pa.array(np.full(table.num_rows, -1, np.int8))
            form = config.positive, config.decimal, self.negative
            return pa.array(to_labels(table[name], self.training, *form))
        if name in schema.dense:
            values = to_numbers(table[name], config.decimal)
            return _nullable(values, values == values)
        to_ids = ID_RULES[schema.id_rule]
        stored = np.uint32 if schema.id_rule in ("criteo", "torchrec") else np.int64
        if name not in schema.sparse:
            separator = config.list_separator or "|"
            # The file's first rows may have had no lists. A few last ones are no evidence.
            if schema.id_rule != "fnv1a-63" and table.num_rows >= OPENING_ROWS:
                check_separator(table[name], separator)
            lists = to_id_lists(table[name], separator, to_ids, name in schema.keep_last)
            return lists.cast(pa.list_(pa.from_numpy_dtype(stored)))
        ids = to_ids(table[name])
        return _nullable(ids.astype(stored, copy=False), ids >= 0)


def _with_text(parsed: Parsed, text: bytes) -> Parsed:
    """Each reject with the start of its line."""
    lines, rejects, following = io.BytesIO(text), [], 0
    for reject in parsed.rejects:
        line = next(islice(lines, reject.line - following, None))
        shown = line.removesuffix(b"\n")[:_SHOWN_CHARACTERS].decode(errors="replace")
        rejects.append(replace(reject, text=shown))
        following = reject.line + 1
    return replace(parsed, rejects=rejects)


def _nullable(values: np.ndarray, valid: np.ndarray) -> pa.Array:
    """A column that shares the values' memory."""
    buffers = [pa.py_buffer(np.packbits(valid, bitorder="little")), pa.py_buffer(values)]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)
