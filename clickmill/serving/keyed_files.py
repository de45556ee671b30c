"""Reading files for an export with lookup tables, which give the columns that a file lacks."""

import io
import json
import threading
from collections.abc import Collection
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from clickmill.config.data import DataConfig
from clickmill.core.errors import UserError
from clickmill.data.files.unpacking import Enough
from clickmill.data.readers.layout import find_columns
from clickmill.data.readers.parsing import Parsed, Parser, Piece
from clickmill.data.readers.reader import Log, open_log
from clickmill.data.readers.text import Span
from clickmill.data.shards.blocks import to_rows
from clickmill.data.shards.days import local_time
from clickmill.schema.columns import Clock, Column, Role, Schema
from clickmill.schema.rows import Rows
from clickmill.scorer.lookups import (
    ALL_ROWS,
    LOOKUPS,
    GivenRows,
    KeyNeeds,
    LookupCounts,
    Picks,
    absent_key,
)
from clickmill.scorer.row_keys import PAIRS, misspellings, shown
from clickmill.scorer.scorer import Scorer
from clickmill.serving.streaming import RowReader


@dataclass
class StoredUse:
    """What scored rows took from the lookup tables."""

    counts: LookupCounts = field(default_factory=LookupCounts)
    columns: frozenset[str] = frozenset()
    #: The labelled rows that cannot be measured: those older than a table, and those of no time.
    too_early: int = 0
    undated: int = 0
    #: The time up to which those tables hold events.
    until: int = 0

    def merge(self, other: "StoredUse") -> None:
        self.counts.merge(other.counts)
        self.columns |= other.columns
        self.too_early += other.too_early
        self.undated += other.undated
        self.until = max(self.until, other.until)

    def warnings(self, timezone: str) -> list[str]:
        found = [*filter(None, [self.counts.fallback_warning()])]
        for rows, why in ((self.too_early, "are older"), (self.undated, "have no time")):
            if rows:
                found.append(
                    f"{rows:,} labelled rows are in no metric: the model's stored values know the "
                    f"events up to {local_time(self.until, timezone):%Y-%m-%d %H:%M}, and "
                    f"these rows {why}, so their own labels may be among those. `clickmill "
                    "evaluate` measures each row with its own past."
                )
        return found


def event_clock(scorer: Scorer) -> Clock | None:
    """How the logs wrote their times, if the export needs that to tell rows from its own past."""
    is_timed = any(table.until is not None for table in scorer.lookups.entries)
    record = scorer.inputs[LOOKUPS].get("clock") if is_timed else None
    return record and Clock.from_json(record)


class KeyedReader(RowReader):
    """Reads each file's own columns, and fills the others in. ``use`` adds up what it took.

    The rows that the stored values may know of lose their labels, so that no metric reads them.
    """

    def __init__(self, config: DataConfig, schema: Schema, scorer: Scorer, use: StoredUse) -> None:
        super().__init__(config, schema, labelled=False)
        self._use, self._lock = use, threading.Lock()
        self._tables, self._needs = scorer.lookups, KeyNeeds(scorer.inputs, schema.layout)
        clock = schema.clock or event_clock(scorer)
        self._clock = clock and replace(clock, format=config.time_format)
        keys = (Column(name, Role.KEY) for name in self._needs.apart)
        self._widest = replace(schema, columns=(*schema.columns, *keys))
        #: The stored columns that the user has said a file may lack, beside a name like theirs.
        self._excused = [name for name in self._needs.stored if name in config.optional_columns]
        #: The columns that a file may lack.
        self._spare = {*self._needs.stored} | self._needs.keys.keys() - schema.inputs

    def open(self, path: str, file: str) -> AbstractContextManager[Log]:
        """Open a file twice: to see which columns it has, and then to read only those."""
        optional = sorted({*self.config.optional_columns, *self._spare})
        lenient = self.config.model_copy(update={"optional_columns": optional})
        schema = self._widest.with_clock(self._clock)
        with suppress(Enough), open_log(path, file, lenient, schema, training=False) as log:
            layout = log.parser.layout
            raise Enough
        found = find_columns(layout.names, lenient, schema)
        had = {*found, *(name for name, value in layout.constants.items() if value is not None)}
        if layout.places:
            taken = {places[0] for places in found.values()}
            self._check(file, had, [n for at, n in enumerate(layout.names) if at not in taken])
        if not (self.schema.clock or (self._clock and {schema.label, self._clock.column} <= had)):
            schema = self._widest
        if layout.keys:  # Any line of JSON may give a stored column.
            had |= self._spare
        kept = (c for c in schema.columns if c.name in had or c.name not in self._spare)
        return open_log(path, file, lenient, replace(schema, columns=(*kept,)), training=False)

    def parse(self, parser: Parser, piece: Piece) -> Parsed:
        """Parse a piece. In JSON Lines, mark the lines that leave a stored column's key out."""
        if not (layout := parser.layout).keys or isinstance(piece, pa.RecordBatch):
            return parser.parse(piece)
        text = piece.read() if isinstance(piece, Span) else piece
        excused = misspellings(self._excused, layout.names)
        usual = layout.usual_keys | self._needs.log_columns | {key for key, _ in excused}
        parsed = replace(parser, layout=replace(layout, usual_keys=usual)).parse(text)
        if parsed.rejects:
            return parsed
        keys = {n: layout.keys[at] for n, at in layout.places.items() if n in self._needs.stored}
        batch = parsed.batch
        for name, omitted in _omissions(text, keys, len(batch)).items():
            batch = batch.append_column(_omitted(name), pa.array(omitted))
        return replace(parsed, batch=batch)

    def rows(self, batch: pa.RecordBatch) -> Rows:
        names, size = {*batch.schema.names}, len(batch)
        absent = {name: kind for name, kind in self._stored_types.items() if name not in names}
        nulls = [pa.nulls(size, kind) for kind in absent.values()]
        whole = pa.record_batch([*batch.columns, *nulls], [*batch.schema.names, *absent])
        rows, gaps = to_rows(whole, self.schema), self._gaps(batch)
        keys = {n: _integers(batch, Column(n, Role.KEY).stored) for n in self._needs.apart}
        counts = self._tables.fill(GivenRows(rows.dense, rows.ids, keys, gaps))
        use = StoredUse(counts, frozenset(gaps))
        self._forget_known_labels(rows, batch, gaps, use)
        with self._lock:
            self._use.merge(use)
        return rows

    @cached_property
    def _stored_types(self) -> dict[str, pa.DataType]:
        """The type in shards of each stored feature."""
        form, null = self.config.value_form(self.schema), pa.nulls(1, pa.string())
        return {
            f.name: f.kind.store(f.kind.convert(null, f, form), form).type
            for f in self.schema.layout.features
            if f.name in self._needs.stored
        }

    def _check(self, file: str, had: set[str], others: Collection[str]) -> None:
        """Refuse a file that lacks a key, or that misspells a stored column."""
        absent = [name for name in self._needs.stored if name not in had]
        unknown = [name for name in others if name not in self._needs.log_columns]
        for key, name in misspellings(absent, unknown):
            if name not in self._excused:
                raise UserError(
                    f"{file} has no column {name!r}. If {shown(key)} is meant as that, rename it. "
                    f"Otherwise list {name} in data.optional_columns, and it gets its stored value."
                )
        for key, features in self._needs.of(absent)[1].items():
            if key not in (*had, *self._needs.stored, *self.config.optional_columns):
                raise UserError(f"{file} has no column {key!r}. {absent_key(key, features)}.")

    def _gaps(self, batch: pa.RecordBatch) -> dict[str, Picks]:
        names, gaps = {*batch.schema.names}, dict[str, Picks]()
        for name in self._needs.stored:
            if _omitted(name) in names:
                rows = np.flatnonzero(batch[_omitted(name)].to_numpy(zero_copy_only=False))
                if len(rows):
                    gaps[name] = rows if len(rows) < len(batch) else ALL_ROWS
            elif not {name, Column(name, Role.KEY).stored} & names:
                gaps[name] = ALL_ROWS
        return {name: gaps[name] for name in self._needs.of(gaps)[0]}

    def _forget_known_labels(
        self, rows: Rows, batch: pa.RecordBatch, gaps: dict[str, Picks], use: StoredUse
    ) -> None:
        until = np.full(len(rows), -1)
        for table in self._tables.entries:
            for name in gaps.keys() & table.columns if table.until is not None else ():
                until[gaps[name]] = np.maximum(until[gaps[name]], table.until or 0)
        times = _integers(batch, self._clock.column if self._clock else "")
        known = times < until
        lost = known & (rows.labels >= 0)
        use.undated = int(np.count_nonzero(lost & (times < 0)))
        use.too_early = int(np.count_nonzero(lost)) - use.undated
        use.until = int(until.max(initial=0, where=lost))
        for labels in rows.by_label(self.schema).values():
            labels[known] = -1


def _omitted(name: str) -> str:
    return f"omitted({name})"


def _omissions(text: bytes, keys: dict[str, str], rows: int) -> dict[str, np.ndarray]:
    """By column, which of these good JSON lines lack its key."""
    spellings = (json.dumps(k, ensure_ascii=a) for k in keys.values() for a in (True, False))
    if b"\\u" not in text and not any(spelt.encode() in text for spelt in spellings):
        return dict.fromkeys(keys, np.ones(rows, bool))
    lines = (line for line in io.BytesIO(text) if line.strip(b" \t\r\n\x1a"))
    present = [dict(PAIRS.decode(line.decode())).keys() for line in lines]
    return {
        name: np.array([key not in each for each in present], bool) for name, key in keys.items()
    }


def _integers(batch: pa.RecordBatch, name: str) -> np.ndarray:
    """A writable copy of a column, with -1 where it is null or absent."""
    if name not in batch.schema.names:
        return np.full(len(batch), -1)
    return batch[name].cast(pa.int64()).fill_null(-1).to_numpy().copy()
