"""Scoring files with an export."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from clickmill import storage
from clickmill.data import remote, urls
from clickmill.data.config import DataConfig
from clickmill.data.parsing import Parsed
from clickmill.data.reader import in_order, open_log
from clickmill.data.rejects import csv_lines, inert
from clickmill.data.settings import form_settings
from clickmill.data.shards import to_rows
from clickmill.data.sources import expand, status
from clickmill.errors import DamagedError, UserError
from clickmill.evaluation.metrics import ScoreCounts
from clickmill.events import Events
from clickmill.export.scoring import FORMAT_VERSION, INPUTS_FILE, MODEL_FILE, Scorer
from clickmill.recipe import parse_recipe

_NO_HEADER = pyarrow.csv.WriteOptions(include_header=False)


def predict_files(
    export: str, patterns: Sequence[str], out: str, events: Events, settings: Sequence[str] = ()
) -> dict[str, Any]:
    """Write one probability for each row, in order. Metrics are over the labelled rows, if any.

    ``settings`` are ``data.KEY=VALUE``, and describe the files.
    """
    files, target = expand(patterns), os.path.abspath(out)
    if os.path.exists(target) and (
        not os.path.isfile(target)
        or any(os.path.samefile(target, file) for file in files if not urls.is_remote(file))
    ):
        raise UserError(f"--out {out} is an input or not a regular file. Name a new file.")
    scorer, counts = _open(export), ScoreCounts()
    config = _reading(scorer, settings)
    sizes = [status(file).size for file in files]
    done = scored = 0
    try:
        with storage.create(target) as sink:
            id_name = csv_lines([[config.id_column]])[:-1] + b"," if config.id_column else b""
            sink.write(id_name + b"probability\n")
            for file, size in zip(files, sizes, strict=True):
                for parsed, offset in _read(file, config, events):
                    rows = to_rows(parsed.batch, config.columns, np.arange(parsed.batch.num_rows))
                    scores = scorer.score(rows.dense, rows.ids)
                    table = pa.table({"probability": scores})
                    if config.id_column:
                        table = table.add_column(0, "id", _row_ids(parsed))
                    pyarrow.csv.write_csv(table, sink, _NO_HEADER)
                    counts.add(rows.labels[rows.labels >= 0], scores[rows.labels >= 0])
                    scored += len(rows)
                    events.progress("predict", done + offset, sum(sizes), "bytes")
                done += size
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise UserError(f"Cannot use {error.filename}: {error.strerror}. Check the path.") from None
    metrics = counts.metrics()
    return {"rows": scored, "metrics": metrics if metrics["rows"] else None}


def _reading(scorer: Scorer, settings: Sequence[str]) -> DataConfig:
    given = form_settings(settings, "id_column")
    ids = scorer.inputs["ids"]
    values = dict(scorer.inputs["files"])
    if ids["hash"] != "criteo":
        values |= {
            "numbers": scorer.numbers,
            "categories": scorer.categories,
            "lists": scorer.lists,
        }
    return parse_recipe({"data": values | given}, "the settings").data


def _read(file: str, config: DataConfig, events: Events) -> Iterator[tuple[Parsed, int]]:
    before = status(file)
    with (
        remote.local_file(file, urls.reveal(file)) as path,
        open_log(path, file, config, training=False) as log,
        ThreadPoolExecutor(1) as pool,
    ):
        layout = log.parser.layout
        if config.id_column and layout.places and config.id_column not in layout.places:
            events.warn(f"{file} has no column {config.id_column}, so its scores get no id.")
        line, padded = layout.top + 1, 0
        jobs = ((pool.submit(log.parser.parse, piece), end) for piece, end in log.pieces)
        for parsed, offset in in_order(jobs, 2):
            for reject in parsed.rejects:
                raise replace(reject, line=line + reject.line).error(file, None)
            line, padded = line + parsed.lines, padded + parsed.padded
            yield parsed, offset
    for notice in layout.describe(padded):
        events.warn(f"{file}: {notice}.")
    if not urls.is_remote(file) and status(file) != before:
        raise remote.changed(file)


def _row_ids(parsed: Parsed) -> pa.Array:
    if parsed.carried is None:
        return pa.nulls(parsed.batch.num_rows, pa.string())
    return pa.array(map(inert, parsed.carried.to_pylist()), pa.string())


def _open(export: str) -> Scorer:
    for name in (MODEL_FILE, INPUTS_FILE):
        if not os.path.isfile(os.path.join(export, name)):
            raise UserError(
                f"{export} is not an export: it has no {name}. Give the folder of the export "
                "stage, or an MLflow URI such as models:/criteo@champion."
            )
    storage.read_versioned(os.path.join(export, INPUTS_FILE), FORMAT_VERSION)
    try:
        return Scorer(export)
    except RuntimeError as error:
        reason = str(error).splitlines()[0]
        raise DamagedError(
            f"The model in {export} is damaged ({reason}). Fetch it again."
        ) from None
