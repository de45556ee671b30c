"""Turning one piece of a file into rows as shards hold them."""

from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from clickmill.config.data import DataConfig
from clickmill.core.errors import UserError
from clickmill.core.schema import CRITEO, Clock, Schema
from clickmill.ingest import columns
from clickmill.ingest.layout import Layout
from clickmill.ingest.rejects import Reject
from clickmill.ingest.text import Fields, Span, count_lines, how_cut_off, split_any, split_regular
from clickmill.ingest.times import to_calendar, to_times

Piece: TypeAlias = bytes | Span | pa.RecordBatch
_SHOWN_CHARACTERS = 500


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

    def parse(self, piece: Piece) -> Parsed:
        """Bad rows are left out and listed; a fault of the whole file is an error."""
        if isinstance(piece, Span):
            piece = piece.read()
        if isinstance(piece, bytes):
            return self._parse_text(piece)
        parsed = self._convert(Fields(pa.table(piece), np.arange(piece.num_rows)))
        rejects = [replace(reject, unit="row") for reject in parsed.rejects]
        return replace(parsed, lines=piece.num_rows, rejects=rejects)

    def _parse_text(self, text: bytes) -> Parsed:
        layout, config, schema = self.layout, self.config, self.schema
        if not text.endswith(b"\n"):
            if how := how_cut_off(text, layout, config, schema):
                raise UserError(
                    f"{self.name}, last line: the file ends {how}, so it was cut off. Copy it "
                    "again; if it is whole, end it with a newline."
                )
            text += b"\n"
        if (batch := self._parse_clean_criteo(text)) is not None:
            return Parsed(batch, lines=batch.num_rows)
        lines = count_lines(text, self.name)
        regular = split_regular(text, lines, layout, config)
        if regular and not (parsed := self._convert(regular)).rejects:
            return replace(parsed, lines=lines)
        parsed = self._convert(split_any(text, layout, config, schema.label in layout.places))
        raw = text.split(b"\n") if parsed.rejects else []
        rejects = [
            replace(reject, text=raw[reject.line][:_SHOWN_CHARACTERS].decode(errors="replace"))
            for reject in parsed.rejects
        ]
        return replace(parsed, lines=lines, rejects=rejects)

    def _parse_clean_criteo(self, text: bytes) -> pa.RecordBatch | None:
        labelled = CRITEO.label in self.layout.places
        order = {name: place for place, name in enumerate(CRITEO.names[not labelled :])}
        form = (self.schema, self.config.decimal, self.layout.places, self.layout.width)
        if form != (CRITEO, ".", order, len(order)):
            return None
        # Imported here because loading the compiled parser takes a moment.
        from clickmill.ingest.criteo import parse_clean

        return parse_clean(text, self.layout.separator, labelled)

    def _convert(self, fields: Fields) -> Parsed:
        table, names, clock = fields.table, self.schema.names, self.schema.clock
        rejects: dict[int, Reject] = {}
        arrays = {}
        for name in names:
            try:
                if clock and name == clock.column:
                    arrays |= self._times(table, clock)
                elif name not in self.schema.calendar:
                    arrays[name] = self._column(table, name)
            except columns.BadValues as bad:
                for row, reason in bad.reasons.items():
                    rejects.setdefault(row, Reject(int(fields.lines[row]), name, reason))
            except (ValueError, pa.ArrowException) as error:
                raise UserError(f"{self.name}, column {name}: {error}.") from None
        if rejects:
            good = np.delete(np.arange(table.num_rows), [*rejects])
            found = sorted([*fields.rejects, *rejects.values()], key=lambda reject: reject.line)
            rest = Fields(table.take(good), fields.lines[good], found, fields.padded)
            return self._convert(rest)
        carried = None
        if not self.training and self.config.id_column in table.column_names:
            try:
                carried = columns.to_text(table[self.config.id_column])
            except (ValueError, pa.ArrowException) as error:
                raise UserError(f"{self.name}, column {self.config.id_column}: {error}.") from None
        batch = pa.record_batch([arrays[name] for name in names], names=names)
        return Parsed(batch, carried, rejects=fields.rejects, padded=fields.padded)

    def _times(self, table: pa.Table, clock: Clock) -> dict[str, pa.Array]:
        """The time column and the calendar features. Scoring reads times only for those."""
        if not (self.training or clock.calendar):
            return {clock.column: pa.nulls(table.num_rows, pa.int64())}
        if clock.column not in table.column_names:
            raise ValueError("the file has no such column. Correct data.time, or the file")
        times = to_times(table[clock.column], clock.format, clock.timezone, self.training)
        found = {clock.column: _nullable(times, times >= 0)}
        for name, part in self.schema.calendar.items():
            found[name] = _nullable(to_calendar(times, part, clock.timezone), times >= 0)
        return found

    def _column(self, table: pa.Table, name: str) -> pa.Array:
        schema = self.schema
        if name == schema.label:
            if name not in table.column_names:
                return pa.array(np.full(table.num_rows, -1, np.int8))
            return pa.array(columns.to_labels(table[name], required=self.training))
        if name in schema.dense:
            values = columns.to_numbers(table[name], self.config.decimal)
            return _nullable(values, values == values)
        to_ids = columns.ID_RULES[schema.id_rule]
        stored = np.int64 if schema.id_rule == "fnv1a-63" else np.uint32
        if name not in schema.sparse:
            lists = columns.to_id_lists(table[name], self.config.list_separator or "|", to_ids)
            return lists.cast(pa.list_(pa.from_numpy_dtype(stored)))
        ids = to_ids(table[name])
        return _nullable(ids.astype(stored, copy=False), ids >= 0)


def _nullable(values: np.ndarray, valid: np.ndarray) -> pa.Array:
    """A column that shares the values' memory."""
    buffers = [pa.py_buffer(np.packbits(valid, bitorder="little")), pa.py_buffer(values)]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)
