"""Reading files of any form for a trained model, and scoring their rows on all cores."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa

from clickmill.config.data import DataConfig
from clickmill.core import urls
from clickmill.core.events import Events
from clickmill.core.resources import cores
from clickmill.data.files import remote
from clickmill.data.files.listing import status
from clickmill.data.readers.parsing import Parsed, Parser, Piece
from clickmill.data.readers.reader import Log, in_order, open_log
from clickmill.data.shards.blocks import to_rows
from clickmill.modeling.evaluation.measuring import BATCH_ROWS, Score, one_thread_per_core
from clickmill.modeling.evaluation.meter import MetricSpec
from clickmill.schema.columns import Schema
from clickmill.schema.rows import Rows

#: A batch from every core of a large machine would not fit in a GPU's memory.
_BATCHES_ON_A_GPU = 4
#: A batch's rows without their features, their probabilities, and their id column as text, with
#: nulls for a file without that column.
Scored = tuple[Rows, np.ndarray, pa.Array]


class RowReader:
    """Turns a file that has all of a model's inputs into its ``Rows``."""

    def __init__(self, config: DataConfig, schema: Schema, labelled: bool) -> None:
        self.config, self.schema, self._labelled = config, schema, labelled

    def open(self, path: str, file: str) -> AbstractContextManager[Log]:
        return open_log(path, file, self.config, self.schema, training=self._labelled)

    def parse(self, parser: Parser, piece: Piece) -> Parsed:
        return parser.parse(piece)

    def rows(self, batch: pa.RecordBatch) -> Rows:
        return to_rows(batch, self.schema)


@dataclass(frozen=True)
class LogFiles:
    """Files that are read for a model with this schema. A bad row is an error."""

    files: Sequence[str]
    config: DataConfig
    schema: Schema
    #: Whether every row needs a label.
    labelled: bool
    #: What reads them, if not a plain ``RowReader``.
    own_reader: RowReader | None = None

    @classmethod
    def of(cls, files: Sequence[str], config: DataConfig, schema: Schema, labelled: bool) -> Self:
        """Files whose times are in the config's format. Only the calendar and groups use those."""
        clock = schema.clock if schema.calendar or MetricSpec(schema).by_day else None
        schema = schema.with_clock(clock and replace(clock, format=config.time_format))
        return cls(files, config, schema, labelled)

    @property
    def reader(self) -> RowReader:
        return self.own_reader or RowReader(self.config, self.schema, self.labelled)

    @property
    def metric_spec(self) -> MetricSpec:
        return MetricSpec(self.schema, 1 / self.config.logged_negatives)

    def scored(self, score: Score, events: Events, device: str = "cpu") -> Iterator[Scored]:
        """Every row's score, in order. ``device`` is where ``score`` computes."""
        turn = threading.Semaphore(cores() if device == "cpu" else _BATCHES_ON_A_GPU)

        def work(parsed: Parsed) -> Scored:
            rows, ids = self.reader.rows(parsed.batch), parsed.carried
            ids = pa.nulls(len(rows), pa.large_string()) if ids is None else ids
            with turn:
                return rows.without_features(), score(rows.dense, rows.ids), ids

        total = sum(status(file).size for file in self.files)
        with one_thread_per_core() as pool:
            jobs = ((pool.submit(work, each), done) for each, done in self._batches(events, pool))
            for scored, done in in_order(jobs, 4 * cores()):
                yield scored
                events.progress("scoring", min(done, total), total, "bytes")

    def rows(self, events: Events) -> Iterator[Rows]:
        """Every row, in order."""
        with ThreadPoolExecutor(cores()) as pool:
            for parsed, _ in self._batches(events, pool):
                yield self.reader.rows(parsed.batch)

    def _batches(self, events: Events, pool: Executor) -> Iterator[tuple[Parsed, int]]:
        """Batches of parsed rows, each with the bytes that were read by the end of its piece."""
        done = 0
        for file in self.files:
            for parsed, offset in self._pieces(file, events, pool):
                for start in range(0, parsed.batch.num_rows, BATCH_ROWS):
                    part = slice(start, start + BATCH_ROWS)
                    carried = None if parsed.carried is None else parsed.carried[part]
                    yield Parsed(parsed.batch[part], carried), done + offset
            done += status(file).size

    def _pieces(self, file: str, events: Events, pool: Executor) -> Iterator[tuple[Parsed, int]]:
        before, reader = status(file), self.reader
        with remote.local_file(file) as path, reader.open(path, file) as log:
            layout, wanted = log.parser.layout, None if self.labelled else self.config.id_column
            if wanted and layout.places and not layout.has(wanted):
                events.warn(f"{file} has no column {wanted}, so its scores get no id.")
            weight = None if self.labelled else self.config.weight
            if weight and layout.has(self.schema.label) and not layout.has(weight):
                events.warn(f"{file} has no column {weight}, so in the metrics its rows weigh 1.")
            line, padded, empty = layout.top + 1, 0, 0
            jobs = ((pool.submit(reader.parse, log.parser, each), end) for each, end in log.pieces)
            for parsed, offset in in_order(jobs, cores() // 2 + 1):
                for reject in parsed.rejects:
                    raise replace(reject, line=line + reject.line).error(file, None)
                line, padded = line + parsed.lines, padded + parsed.padded
                empty += parsed.empty
                yield parsed, offset
        for notice in layout.describe(padded):
            events.warn(f"{file}: {notice}.")
        if empty:
            events.warn(f"{file}: {empty:,} lines hold nothing but separators, and get no score.")
        if not urls.is_remote(file) and status(file) != before:
            raise remote.changed(file)
