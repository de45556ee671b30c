"""Evaluating and exporting a stored checkpoint again, without its run or its training data."""

import os
import tempfile
from collections.abc import Sequence
from functools import partial
from typing import Any

from clickmill.checkpoints.tensors import Checkpoint
from clickmill.config.data import INHERITED_KEYS, DataConfig
from clickmill.config.recipe import form_settings, parse_recipe, read_values
from clickmill.core.errors import UserError
from clickmill.core.events import Events
from clickmill.core.manifests import to_record
from clickmill.core.metrics import Metrics, ScoreCounts
from clickmill.core.schema import Schema
from clickmill.evaluation.scoring import LabelledRows, scores_of
from clickmill.evaluation.trained import load_model
from clickmill.export.stage import export_checkpoint
from clickmill.quantization.stage import quantize_checkpoint
from clickmill.serving.streaming import labelled_rows, reading_config, scored_batches

_LIMITS = {"max_auc_loss", "max_calibration_shift"}


def evaluate_files(
    folder: str, files: Sequence[str], events: Events, settings: Sequence[str] = ()
) -> Metrics:
    """The checkpoint's metrics on every row of the files. ``settings`` describe those."""
    checkpoint = Checkpoint.open(folder)
    config, schema = reading_for(checkpoint, form_settings(settings, "logged_negatives"))
    _warn_of_learnt(checkpoint, files, events)
    counts, score = ScoreCounts(1 / config.logged_negatives), scores_of(load_model(checkpoint))
    for scored in scored_batches(score, files, config, schema, events, labelled=True):
        counts.add(scored.labels, scored.probabilities)
    if not (metrics := counts.metrics())["rows"]:
        raise UserError(f"There are no rows in {files[0]}. Give files of labelled rows.")
    return metrics


def reading_for(checkpoint: Checkpoint, given: dict[str, Any]) -> tuple[DataConfig, Schema]:
    trained = checkpoint.index.recipe["data"]
    inherited = {key: trained[key] for key in ("format", *INHERITED_KEYS) if key in trained}
    schema = checkpoint.schema
    return reading_config(schema, inherited, given), schema


def _warn_of_learnt(checkpoint: Checkpoint, files: Sequence[str], events: Events) -> None:
    if learnt := [file for file in files if file in checkpoint.index.sources]:
        events.warn(f"The checkpoint learnt from {learnt[0]}, so metrics on it are too optimistic.")


def export_again(
    folder: str, out: str, files: Sequence[str], events: Events, settings: Sequence[str] = ()
) -> dict[str, Any]:
    """Quantize and export into ``out``. The gate runs on ``files``, if there are any."""
    for setting in settings:
        if setting.strip().partition(".")[0] not in ("quantize", "export", "data"):
            raise UserError(f"--set {setting}: only quantize.*, export.* and data.* apply here.")
    of_files = [setting for setting in settings if setting.strip().startswith("data.")]
    given = form_settings(of_files, "id_column", "logged_negatives")
    chosen = parse_recipe(read_values(settings=settings))
    if not files and (limits := _LIMITS & chosen.quantize.model_fields_set):
        raise UserError(f"quantize.{min(limits)} needs labelled rows to measure on. Give --data.")
    chosen.export.require_packages()
    checkpoint = Checkpoint.open(folder)
    config, schema = reading_for(checkpoint, given)
    recipe = chosen.model_copy(update={"data": config, "model": checkpoint.config})
    _warn_of_learnt(checkpoint, files, events)
    rows = _gate_rows(files, config, schema, events) if files else None
    os.makedirs(os.path.dirname(out), exist_ok=True)
    # Beside the export, because the usual temporary folder may be too small for the tables.
    with tempfile.TemporaryDirectory(prefix=".quantized-", dir=os.path.dirname(out)) as scratch:
        quantized = quantize_checkpoint(checkpoint, recipe.quantize, scratch, rows, events)
        exported = export_checkpoint(checkpoint, scratch, recipe, out, rows, events)
    return {
        "files": exported.files,
        "model_bytes": exported.model_bytes,
        "quantized": to_record(quantized),
        "metrics": quantized.val,
    }


def _gate_rows(
    files: Sequence[str], config: DataConfig, schema: Schema, events: Events
) -> LabelledRows:
    """A first reading finds any bad row before the work begins, and gives the warnings once."""
    count = sum(map(len, labelled_rows(files, config, schema, events)))
    batches = partial(labelled_rows, files, config, schema, Events())
    return LabelledRows(batches, 1 / config.logged_negatives, count)
