"""Scoring files with an export."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from clickmill import storage
from clickmill.data.criteo import read_criteo
from clickmill.data.schema import CRITEO
from clickmill.data.shards import to_rows
from clickmill.data.sources import expand
from clickmill.errors import DamagedError, UserError
from clickmill.evaluation.metrics import ScoreCounts
from clickmill.events import Events
from clickmill.export.scoring import FORMAT_VERSION, INPUTS_FILE, MODEL_FILE, Scorer

_NO_HEADER = pyarrow.csv.WriteOptions(include_header=False)


def predict_files(export: str, patterns: Sequence[str], out: str, events: Events) -> dict[str, Any]:
    """Write one probability for each row, in order. Metrics are over the labelled rows, if any."""
    files, target = expand(patterns), os.path.abspath(out)
    if os.path.exists(target) and (
        not os.path.isfile(target) or any(os.path.samefile(target, file) for file in files)
    ):
        raise UserError(f"--out {out} is an input or not a regular file. Name a new file.")
    scorer, counts = _open(export), ScoreCounts()
    total = sum(map(os.path.getsize, files))
    done = scored = 0
    try:
        with storage.create(target) as sink, ThreadPoolExecutor(1) as pool:
            sink.write(b"probability\n")
            for file in files:
                pieces = read_criteo(file, pool, lambda _, b: b, need_labels=False, ahead=2)
                for batch, offset in pieces:
                    rows = to_rows(batch, CRITEO, np.arange(batch.num_rows))
                    scores = scorer.score(rows.dense, rows.ids)
                    pyarrow.csv.write_csv(pa.table({"probability": scores}), sink, _NO_HEADER)
                    counts.add(rows.labels[rows.labels >= 0], scores[rows.labels >= 0])
                    scored += len(rows)
                    events.progress("predict", done + offset, total, "bytes")
                done += os.path.getsize(file)
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise UserError(f"Cannot use {error.filename}: {error.strerror}. Check the path.") from None
    metrics = counts.metrics()
    return {"rows": scored, "metrics": metrics if metrics["rows"] else None}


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
