"""Scores files with an export, here or file by file on a cluster, and writes CSV or Parquet."""

import os
import re
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from clickmill import storage
from clickmill.config.recipe import form_settings, reading_config
from clickmill.core import urls, workers
from clickmill.core.errors import UserError
from clickmill.core.events import Event, Events
from clickmill.data.readers.reader import in_order
from clickmill.data.readers.rejects import csv_lines, inert
from clickmill.data.sources.discovery import expand
from clickmill.modeling.evaluation.meter import Meter
from clickmill.schema.columns import CRITEO, Clock, Column, Role, Schema
from clickmill.scorer.scorer import Scorer, score_columns
from clickmill.scorer.skew import SKEW_RECORD, ColumnCounts
from clickmill.serving.keyed_files import KeyedReader, StoredUse, event_clock
from clickmill.serving.loading import open_export
from clickmill.serving.streaming import LogFiles

#: Of each batch, so many rows are looked at for skew.
_COUNTED_ROWS = 512
#: Takes the rows' ids, and their probabilities as ``[labels, rows]``.
Write = Callable[[pa.Array, np.ndarray], None]
_PARQUET = (".parquet", ".pq")
_OTHER_FORMATS = (".gz", ".bz2", ".xz", ".zst", ".zip", ".json", ".jsonl", ".arrow", ".xlsx")
_GROUP_ROWS = 2**20


@dataclass
class _Totals:
    """What the scored rows add up to."""

    meter: Meter
    counts: ColumnCounts | None
    rows: int = 0
    stored: StoredUse = field(default_factory=StoredUse)

    def merge(self, other: "_Totals") -> None:
        self.meter.merge(other.meter)
        self.rows += other.rows
        self.stored.merge(other.stored)
        if self.counts and other.counts:
            self.counts.merge(other.counts)


def predict_files(
    export: str,
    patterns: Sequence[str],
    out: str,
    events: Events,
    settings: Sequence[str] = (),
    device: str = "cpu",
) -> dict[str, Any]:
    """Write one probability for each row, in order. Metrics are over the labelled rows, if any.

    ``settings`` are ``data.KEY=VALUE``, and describe the files.
    """
    files, given = expand(patterns), form_settings(settings, "id_column", "logged_negatives")
    _check_target(out, files)
    scorer = open_export(export, "cpu" if workers.is_remote() else device, threads=1)
    schema = _schema(scorer)
    clock = schema.clock or event_clock(scorer)
    config = reading_config(schema.with_clock(clock), scorer.inputs["files"], given)
    logs = LogFiles.of(files, config, schema, labelled=False)
    try:
        with _score_file(out, config.id_column, score_columns(scorer.labels)) as write:
            if workers.is_remote():
                totals = _Totals(Meter(logs.metric_spec), scorer.column_counts())
                for more in _score_on_cluster(export, device, logs, out, write, events):
                    totals.merge(more)
            else:
                totals = _score(scorer, logs, write, events)
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise UserError(f"Cannot use {error.filename}: {error.strerror}. Check the path.") from None
    if totals.counts and (skew := totals.counts.skew_from(scorer.inputs[SKEW_RECORD])):
        events.warn(skew)
    for warning in totals.stored.warnings(config.timezone):
        events.warn(warning)
    metrics, counts = totals.meter.metrics(), totals.stored.counts
    lookups = {name: {"rows": n, "misses": counts.misses[name]} for name, n in counts.rows.items()}
    result = {"rows": totals.rows, "metrics": metrics if metrics["rows"] else None}
    return result | ({"lookups": lookups} if lookups else {})


def _score(scorer: Scorer, logs: LogFiles, write: Write, events: Events) -> _Totals:
    totals, lock = _Totals(Meter(logs.metric_spec), scorer.column_counts()), threading.Lock()
    if scorer.stored_columns:
        logs = replace(
            logs, own_reader=KeyedReader(logs.config, logs.schema, scorer, totals.stored)
        )

    def score(dense: np.ndarray, ids: np.ndarray) -> np.ndarray:
        if totals.counts:
            with lock:
                totals.counts.add(dense, ids, _COUNTED_ROWS, totals.stored.columns)
        return scorer.score(dense, ids)

    for rows, probabilities, row_ids in logs.scored(score, events, scorer.device):
        write(row_ids, probabilities.reshape(-1, len(scorer.labels)).T)
        totals.meter.add(rows, probabilities)
        totals.rows += len(rows)
    return totals


def _score_on_cluster(
    export: str, device: str, logs: LogFiles, out: str, write: Write, events: Events
) -> Iterator[_Totals]:
    """Yield each file's totals from a worker. Model and scores pass through a scratch folder."""
    folder = f"{out}.parts-{secrets.token_hex(4)}"
    with ExitStack() as stack, workers.executor() as pool:
        stack.callback(storage.remove, folder)
        model = storage.join(folder, "export")
        for name in storage.files(export):
            storage.copy(storage.join(export, name), storage.join(model, name))
        parts = [storage.join(folder, f"{n}.parquet") for n in range(len(logs.files))]
        jobs = (
            (pool.submit(_score_part, model, device, replace(logs, files=[file]), parts[n]), n)
            for n, file in enumerate(logs.files)
        )
        for (more, said), number in in_order(jobs, 2 * workers.slots()):
            for message in said:
                events.warn(message)
            _copy_scores(parts[number], logs.config.id_column, write)
            storage.remove(parts[number])
            yield more
            events.progress("scoring", number + 1, len(parts), "files")


def _score_part(export: str, device: str, logs: LogFiles, part: str) -> tuple[_Totals, list[str]]:
    """Score one file on a worker, and return its totals and its warnings."""
    said: list[Event] = []
    with storage.local_copy(export) as folder:
        scorer = open_export(folder, device, threads=1)
        with _score_file(part, logs.config.id_column, score_columns(scorer.labels)) as write:
            totals = _score(scorer, logs, write, Events(said.append))
    return totals, [event["message"] for event in said if event.get("level") == "warning"]


def _schema(scorer: Scorer) -> Schema:
    """The schema that an export's ``inputs.json`` describes."""
    inputs, measured = scorer.inputs, scorer.inputs.get("metrics", {})
    features = [Column(f.name, f.kind.name, f.slots, f.keep_last) for f in scorer.layout.features]
    record = inputs["ids"].get("clock") or measured.get("groups_by_day")
    clock = Clock.from_json(record) if record else None
    schema = Schema((CRITEO.columns[0], *features), inputs["ids"]["hash"], clock)
    # With Criteo's columns, the schema calls the label "label" whichever column it is read from.
    if schema.with_clock(None) != CRITEO:
        schema = replace(schema, columns=(Column(scorer.labels[0], Role.LABEL), *features))
    schema = schema.with_extras(Column(n, Role(role)) for n, role in measured.get("columns", ()))
    schema = replace(schema, other_histories="groups_by_day" in measured)
    return replace(schema, segment_values=measured.get("segment_values", {}))


@contextmanager
def _score_file(out: str, id_column: str | None, names: list[str]) -> Iterator[Write]:
    """Yield the writer of a scores file, which is atomic. ``names`` are the probability columns."""
    writer = _parquet if out.lower().endswith(_PARQUET) else _csv
    with storage.create(out) as sink, writer(sink, id_column, names) as write:
        yield write


def _copy_scores(part: str, id_column: str | None, write: Write) -> None:
    """Append the rows of a Parquet file that ``_score_file`` wrote."""
    with storage.local_copy(part) as path, pyarrow.parquet.ParquetFile(path) as file:
        for batch in file.iter_batches():
            ids, *scores = batch.columns if id_column else [pa.nulls(len(batch)), *batch.columns]
            write(ids, np.stack(scores))


def _check_target(out: str, inputs: Sequence[str]) -> None:
    """Refuse an ``--out`` of another format, or one that would overwrite an input."""
    if out.lower().endswith(_OTHER_FORMATS):
        raise UserError(f"--out {out}: scores are CSV or Parquet. End it in .csv or .parquet.")
    local = [file for file in inputs if not urls.is_remote(file)]
    is_input = os.path.isfile(out) and any(os.path.samefile(out, file) for file in local)
    if out in inputs or is_input or (os.path.exists(out) and not os.path.isfile(out)):
        raise UserError(f"--out {out} is an input or not a regular file. Name a new file.")


@contextmanager
def _csv(sink: BinaryIO, id_column: str | None, names: list[str]) -> Iterator[Write]:
    def write(ids: pa.Array, probabilities: np.ndarray) -> None:
        table = pa.table([*probabilities], names)
        if id_column:
            safe = [text and inert(text) for text in ids.to_pylist()]
            table = table.add_column(0, id_column, pa.array(safe, pa.string()))
        pyarrow.csv.write_csv(table, sink, pyarrow.csv.WriteOptions(include_header=False))

    header = [csv_lines([[name]])[:-1] for name in (id_column, *names) if name]
    sink.write(b",".join(re.sub(rb'^"(probability\w*)"$', rb"\1", name) for name in header) + b"\n")
    yield write


@contextmanager
def _parquet(sink: BinaryIO, id_column: str | None, names: list[str]) -> Iterator[Write]:
    id_field = [(id_column, pa.string())] if id_column else []
    schema = pa.schema([*id_field, *((name, pa.float32()) for name in names)])
    waiting: list[pa.RecordBatch] = []

    def flush() -> None:
        writer.write_table(pa.Table.from_batches(waiting, schema), 2 * _GROUP_ROWS)
        waiting.clear()

    def write(ids: pa.Array, probabilities: np.ndarray) -> None:
        columns = [ids.cast(pa.string())] if id_column else []
        waiting.append(pa.record_batch([*columns, *probabilities], schema=schema))
        if sum(map(len, waiting)) >= _GROUP_ROWS:
            flush()

    with pyarrow.parquet.ParquetWriter(sink, schema, use_dictionary=False) as writer:
        yield write
        if waiting:
            flush()
