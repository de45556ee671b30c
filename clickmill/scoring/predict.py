"""Scoring files with an export."""

import os
from collections.abc import Sequence
from typing import Any

from clickmill import storage
from clickmill.data.schema import CRITEO, Schema
from clickmill.data.settings import form_settings
from clickmill.data.sources import expand
from clickmill.errors import DamagedError, UserError
from clickmill.evaluation.metrics import ScoreCounts
from clickmill.events import Events
from clickmill.export.scoring import FORMAT_VERSION, INPUTS_FILE, MODEL_FILE, Scorer
from clickmill.scoring.score_files import check_target, score_file
from clickmill.scoring.streaming import reading_config, scored_batches


def predict_files(
    export: str, patterns: Sequence[str], out: str, events: Events, settings: Sequence[str] = ()
) -> dict[str, Any]:
    """Write one probability for each row, in order. Metrics are over the labelled rows, if any.

    ``settings`` are ``data.KEY=VALUE``, and describe the files.
    """
    files, given = expand(patterns), form_settings(settings, "id_column", "logged_negatives")
    check_target(out, files)
    scorer = open_export(export)
    config = reading_config(_schema(scorer), scorer.inputs["files"], given)
    counts, rows = ScoreCounts(1 / config.logged_negatives), 0
    try:
        with score_file(out, config.id_column) as write:
            for scored in scored_batches(scorer.score, files, config, events):
                write(scored.row_ids, scored.probabilities)
                labelled = scored.labels >= 0
                counts.add(scored.labels[labelled], scored.probabilities[labelled])
                rows += len(labelled)
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise UserError(f"Cannot use {error.filename}: {error.strerror}. Check the path.") from None
    metrics = counts.metrics()
    return {"rows": rows, "metrics": metrics if metrics["rows"] else None}


def open_export(export: str) -> Scorer:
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


def _schema(scorer: Scorer) -> Schema:
    if scorer.inputs["ids"]["hash"] == "criteo":
        return CRITEO
    label = scorer.inputs["files"]["label"]
    return Schema(label, (*scorer.numbers,), (*scorer.categories,), (*scorer.lists.items(),))
