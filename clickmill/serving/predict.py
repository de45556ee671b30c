"""Scoring files with an export, on this machine's cores or file by file on a cluster's."""

import secrets
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from clickmill import storage
from clickmill.config.recipe import form_settings
from clickmill.core import workers
from clickmill.core.errors import UserError
from clickmill.core.events import Event, Events
from clickmill.data.readers.reader import in_order
from clickmill.data.sources.discovery import expand
from clickmill.metrics.meter import Meter
from clickmill.schema.columns import CRITEO, Clock, Column, Role, Schema
from clickmill.scorer.scorer import Scorer, score_columns
from clickmill.scorer.skew import SKEW_RECORD, ColumnCounts
from clickmill.serving.loading import open_export
from clickmill.serving.score_files import Write, check_target, copy_scores, score_file
from clickmill.serving.streaming import LogFiles, reading_config

#: Of each batch, so many rows are looked at for skew.
_COUNTED_ROWS = 512


@dataclass
class _Seen:
    """What the scored rows add up to."""

    meter: Meter
    counts: ColumnCounts | None
    rows: int = 0

    def merge(self, other: "_Seen") -> None:
        self.meter.merge(other.meter)
        self.rows += other.rows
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
    check_target(out, files)
    scorer = open_export(export, "cpu" if workers.is_remote() else device, threads=1)
    schema = _schema(scorer)
    config = reading_config(schema, scorer.inputs["files"], given)
    logs = LogFiles(files, config, schema, labelled=False)
    try:
        with score_file(out, config.id_column, score_columns(scorer.labels)) as write:
            if workers.is_remote():
                seen = _Seen(Meter(logs.metric_spec), scorer.column_counts())
                _share(export, device, logs, out, write, seen, events)
            else:
                seen = _score(scorer, logs, write, events)
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise UserError(f"Cannot use {error.filename}: {error.strerror}. Check the path.") from None
    if seen.counts and (skew := seen.counts.skew_from(scorer.inputs[SKEW_RECORD])):
        events.warn(skew)
    metrics = seen.meter.metrics()
    return {"rows": seen.rows, "metrics": metrics if metrics["rows"] else None}


def _score(scorer: Scorer, logs: LogFiles, write: Write, events: Events) -> _Seen:
    seen, lock = _Seen(Meter(logs.metric_spec), scorer.column_counts()), threading.Lock()

    def score(dense: np.ndarray, ids: np.ndarray) -> np.ndarray:
        if seen.counts:
            with lock:
                seen.counts.add(dense, ids, _COUNTED_ROWS)
        return scorer.score(dense, ids)

    for scored in logs.scored(score, events, scorer.device):
        write(scored.row_ids, scored.probabilities.reshape(-1, len(scorer.labels)).T)
        seen.meter.add(scored.rows, scored.probabilities)
        seen.rows += len(scored.rows)
    return seen


def _share(
    export: str, device: str, logs: LogFiles, out: str, write: Write, seen: _Seen, events: Events
) -> None:
    """Each file's scores pass through a part beside ``out``, where the workers find the model."""
    with _scratch(f"{out}.parts-{secrets.token_hex(4)}") as folder, workers.executor() as pool:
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
            copy_scores(parts[number], logs.config.id_column, write)
            storage.remove(parts[number])
            seen.merge(more)
            events.progress("scoring", number + 1, len(parts), "files")


@contextmanager
def _scratch(folder: str) -> Iterator[str]:
    try:
        yield folder
    finally:
        storage.remove(folder)


def _score_part(export: str, device: str, logs: LogFiles, part: str) -> tuple[_Seen, list[str]]:
    """Runs on a worker. Also returns the warnings."""
    said: list[Event] = []
    with storage.local_copy(export) as folder:
        scorer = open_export(folder, device, threads=1)
        with score_file(part, logs.config.id_column, score_columns(scorer.labels)) as write:
            seen = _score(scorer, logs, write, Events(said.append))
    return seen, [event["message"] for event in said if event.get("level") == "warning"]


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
