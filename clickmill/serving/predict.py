"""Scoring files with an export, into a CSV or Parquet file that appears whole or not at all."""

import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from clickmill import storage
from clickmill.config.recipe import form_settings
from clickmill.core import urls
from clickmill.core.errors import UserError
from clickmill.core.events import Events
from clickmill.core.meter import Meter
from clickmill.core.schema import CRITEO, Clock, Column, Role, Schema
from clickmill.export.scoring import Scorer, score_columns
from clickmill.export.skew import SKEW_RECORD
from clickmill.ingest.discovery import expand
from clickmill.ingest.rejects import csv_lines, inert
from clickmill.serving.loading import open_export
from clickmill.serving.streaming import LogFiles, reading_config

#: Takes the rows' ids, and their probabilities as ``[labels, rows]``.
Write = Callable[[pa.Array, np.ndarray], None]
_PARQUET = (".parquet", ".pq")
_OTHER_FORMATS = (".gz", ".bz2", ".xz", ".zst", ".zip", ".json", ".jsonl", ".arrow", ".xlsx")
_GROUP_ROWS = 2**20
#: Of each batch, so many rows are looked at for skew.
_COUNTED_ROWS = 512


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
    check_target(out, files)
    scorer = open_export(export, device, threads=1)
    schema = _schema(scorer)
    config = reading_config(schema, scorer.inputs["files"], given)
    logs = LogFiles(files, config, schema, labelled=False)
    meter, rows, names = Meter(logs.metric_spec), 0, score_columns(scorer.labels)
    writer = _parquet if out.lower().endswith(_PARQUET) else _csv
    seen, lock = scorer.column_counts(), threading.Lock()

    def score(dense: np.ndarray, ids: np.ndarray) -> np.ndarray:
        if seen:
            with lock:
                seen.add(dense, ids, _COUNTED_ROWS)
        return scorer.score(dense, ids)

    try:
        with storage.create(out) as sink, writer(sink, config.id_column, names) as write:
            for scored in logs.scored(score, events, device):
                write(scored.row_ids, scored.probabilities.reshape(-1, len(names)).T)
                meter.add(scored.rows, scored.probabilities)
                rows += len(scored.rows)
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise UserError(f"Cannot use {error.filename}: {error.strerror}. Check the path.") from None
    if seen and (skew := seen.skew_from(scorer.inputs[SKEW_RECORD])):
        events.warn(skew)
    metrics = meter.metrics()
    return {"rows": rows, "metrics": metrics if metrics["rows"] else None}


def _schema(scorer: Scorer) -> Schema:
    rule, label = scorer.inputs["ids"]["hash"], scorer.inputs["files"]["label"]
    clock = scorer.inputs["ids"].get("clock")
    sparse = [name for name in scorer.categories if not clock or name not in clock["columns"]]
    features = scorer.numbers, sparse, scorer.lists.items()
    is_criteo = Schema.of(CRITEO.label, *features, rule) == CRITEO
    schema = CRITEO if is_criteo else Schema.of(label, *features, rule)
    measured = scorer.inputs.get("metrics", {})
    schema = schema.with_extras(Column(n, Role(role)) for n, role in measured.get("columns", ()))
    schema = replace(schema, segment_values=measured.get("segment_values", {}))
    return schema.with_clock(clock and Clock.from_json(clock)).keeping_last(scorer.keep_last)


def check_target(out: str, inputs: Sequence[str]) -> None:
    if out.lower().endswith(_OTHER_FORMATS):
        raise UserError(f"--out {out}: scores are CSV or Parquet. End it in .csv or .parquet.")
    local = [file for file in inputs if not urls.is_remote(file)]
    if out in inputs or (
        os.path.exists(out)
        and (not os.path.isfile(out) or any(os.path.samefile(out, file) for file in local))
    ):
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
