"""Evaluating and exporting a stored checkpoint again, without its run or its training data."""

import os
import tempfile
from collections.abc import Sequence
from typing import Any

from clickmill.config.file_form import INHERITED_KEYS
from clickmill.config.recipe import form_settings, parse_recipe, read_values, reading_config
from clickmill.core.errors import UserError
from clickmill.core.events import Events
from clickmill.formats.manifests import to_record
from clickmill.metrics.counts import Metrics
from clickmill.modeling.checkpoints.tensors import Checkpoint
from clickmill.modeling.evaluation.measuring import LabelledRows, scores_of, scoring_on
from clickmill.modeling.evaluation.meter import Meter
from clickmill.modeling.evaluation.trained import load_model
from clickmill.modeling.export.stage import export_checkpoint
from clickmill.modeling.quantization.stage import quantize_checkpoint
from clickmill.serving.streaming import LogFiles

_LIMITS = {"max_auc_loss", "max_calibration_shift"}


def evaluate_files(
    folder: str,
    files: Sequence[str],
    events: Events,
    settings: Sequence[str] = (),
    device: str = "cpu",
) -> Metrics:
    """The checkpoint's metrics on every row of the files. ``settings`` describe those."""
    with scoring_on(device):
        checkpoint = Checkpoint.open(folder)
        logs = _open_logs(checkpoint, files, form_settings(settings, "logged_negatives"), events)
        meter = Meter(logs.metric_spec)
        score = scores_of(load_model(checkpoint).to(device), device)
        for rows, probabilities, _ in logs.scored(score, events, device):
            meter.add(rows, probabilities)
    if not (metrics := meter.metrics())["rows"]:
        raise UserError(f"There are no rows in {files[0]}. Give files of labelled rows.")
    return metrics


def export_again(
    folder: str, out: str, files: Sequence[str], events: Events, settings: Sequence[str] = ()
) -> dict[str, Any]:
    """Quantize and export into ``out``. The gate runs on ``files``, if there are any."""
    for setting in settings:
        if setting.strip().partition(".")[0] not in ("quantize", "export", "data"):
            raise UserError(f"--set {setting}: only quantize.*, export.* and data.* apply here.")
    of_files = [setting for setting in settings if setting.strip().startswith("data.")]
    given = form_settings(of_files, "id_column", "logged_negatives")
    chosen = parse_recipe(read_values(settings=[each for each in settings if each not in of_files]))
    if not files and (limits := _LIMITS & chosen.quantize.model_fields_set):
        raise UserError(f"quantize.{min(limits)} needs labelled rows to measure on. Give --data.")
    chosen.export.require_packages()
    checkpoint = Checkpoint.open(folder)
    logs, rows = _open_logs(checkpoint, files, given, events), None
    # What these files may lack, the model's callers may not.
    optional = checkpoint.index.settings("data")["optional_columns"]
    data = logs.config.model_copy(update={"optional_columns": optional})
    recipe = chosen.model_copy(update={"data": data, "model": checkpoint.config})
    if files:
        # A first reading finds any bad row before the work begins, and gives the warnings once.
        count = sum(map(len, logs.rows(events)))
        rows = LabelledRows(lambda: logs.rows(Events()), logs.metric_spec, count)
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


def _open_logs(
    checkpoint: Checkpoint, files: Sequence[str], given: dict[str, Any], events: Events
) -> LogFiles:
    schema, trained = checkpoint.schema, checkpoint.index.recipe["data"]
    inherited = {key: trained[key] for key in ("format", *INHERITED_KEYS) if key in trained}
    # Other data need not have all that training measured by. The reader says what a file lacks.
    spare = [column.name for column in schema.for_metrics if column.name not in schema.inputs]
    config = reading_config(schema, inherited, given)
    config = config.model_copy(update={"optional_columns": [*config.optional_columns, *spare]})
    if learnt := [file for file in files if file in checkpoint.index.sources]:
        events.warn(f"The checkpoint learnt from {learnt[0]}, so metrics on it are too optimistic.")
    return LogFiles.of(files, config, schema, labelled=True)
