"""Evaluating and exporting a stored checkpoint again, without its run or its training data."""

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from clickmill.config.file_form import INHERITED_KEYS
from clickmill.config.recipe import form_settings, parse_recipe, read_values, reading_config
from clickmill.core.errors import UserError
from clickmill.core.events import Events
from clickmill.data.files import remote
from clickmill.data.files.unpacking import Enough
from clickmill.data.readers.layout import find_columns
from clickmill.data.readers.reader import open_log
from clickmill.formats.manifests import to_record
from clickmill.metrics.counts import Metrics
from clickmill.modeling.checkpoints.tensors import Checkpoint
from clickmill.modeling.evaluation.measuring import LabelledRows, scores_of, scoring_on
from clickmill.modeling.evaluation.meter import Meter
from clickmill.modeling.evaluation.trained import load_model
from clickmill.modeling.export.lookup_files import WriteLookups
from clickmill.modeling.export.stage import export_checkpoint
from clickmill.modeling.quantization.stage import quantize_checkpoint
from clickmill.schema.columns import Schema
from clickmill.scorer.lookups import LOOKUPS
from clickmill.serving.streaming import LogFiles

_LIMITS = {"max_auc_loss", "max_calibration_shift"}


@dataclass(frozen=True)
class OwnRun:
    """What could be found of the run that made a checkpoint with joins or histories."""

    #: Given files and their form, joins them as the run did, and gives each row its own past.
    rows: Callable[[Sequence[str], Mapping[str, Any]], LabelledRows | None] | None = None
    lookups: WriteLookups | None = None


_NO_RUN = OwnRun()


def evaluate_files(
    folder: str,
    files: Sequence[str],
    events: Events,
    settings: Sequence[str] = (),
    device: str = "cpu",
    run: OwnRun = _NO_RUN,
) -> Metrics:
    """The checkpoint's metrics on every row of the files. ``settings`` describe those."""
    with scoring_on(device):
        checkpoint = Checkpoint.open(folder)
        given = form_settings(settings, "logged_negatives")
        logs = _open_logs(checkpoint, files, given, events)
        score = scores_of(load_model(checkpoint).to(device), device)
        if derived := _derived_rows(checkpoint, logs, given, run):
            meter = derived.measure(score, events, "scoring")
        else:
            meter = Meter(logs.metric_spec)
            for rows, probabilities, _ in logs.scored(score, events, device):
                meter.add(rows, probabilities)
    if not (metrics := meter.metrics())["rows"]:
        raise UserError(f"There are no rows in {files[0]}. Give files of labelled rows.")
    return metrics


def export_again(
    folder: str,
    out: str,
    files: Sequence[str],
    events: Events,
    settings: Sequence[str] = (),
    run: OwnRun = _NO_RUN,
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
    logs = _open_logs(checkpoint, files, given, events)
    rows = _derived_rows(checkpoint, logs, given, run)
    # What these files may lack, the model's callers may not.
    optional = checkpoint.index.settings("data")["optional_columns"]
    data = logs.config.model_copy(update={"optional_columns": optional})
    recipe = chosen.model_copy(update={"data": data, "model": checkpoint.config})
    if files and not rows:
        # A first reading finds any bad row before the work begins, and gives the warnings once.
        count = sum(map(len, logs.rows(events)))
        rows = LabelledRows(lambda: logs.rows(Events()), logs.metric_spec, count)
    os.makedirs(os.path.dirname(out), exist_ok=True)
    # Beside the export, because the usual temporary folder may be too small for the tables.
    with tempfile.TemporaryDirectory(prefix=".quantized-", dir=os.path.dirname(out)) as scratch:
        quantized = quantize_checkpoint(checkpoint, recipe.quantize, scratch, rows, events)
        exported = export_checkpoint(
            checkpoint, scratch, recipe, out, rows, events, lookups=run.lookups
        )
    has_tables = any(name.startswith(f"{LOOKUPS}/") for name in exported.files)
    features = [name for name in _not_in_logs(logs.schema) if name != logs.schema.label]
    if features and not has_tables:
        events.warn(
            "The run of this checkpoint was not found, so the export has no lookup tables, and its "
            f"callers must send {', '.join(features)}. Export a version, such as "
            "models:/NAME/3, to keep them."
        )
    return {
        "files": exported.files,
        "model_bytes": exported.model_bytes,
        "quantized": to_record(quantized),
        "metrics": quantized.val,
    }


def _open_logs(
    checkpoint: Checkpoint, files: Sequence[str], given: dict[str, Any], events: Events
) -> LogFiles:
    schema = checkpoint.schema
    # Other data need not have all that training measured by. The reader says what a file lacks.
    extras = (*schema.for_metrics, *filter(None, [schema.position]))
    spare = [column.name for column in extras if column.name not in schema.inputs]
    config = reading_config(schema, _inherited_form(checkpoint), given)
    config = config.model_copy(update={"optional_columns": [*config.optional_columns, *spare]})
    if learnt := [file for file in files if file in checkpoint.index.sources]:
        events.warn(f"The checkpoint learnt from {learnt[0]}, so metrics on it are too optimistic.")
    return LogFiles.of(files, config, schema, labelled=True)


def _inherited_form(checkpoint: Checkpoint) -> dict[str, Any]:
    trained = checkpoint.index.recipe["data"]
    return {key: trained[key] for key in ("format", *INHERITED_KEYS) if key in trained}


def _not_in_logs(schema: Schema) -> list[str]:
    """The model's features and label that came from side tables or from the past."""
    derived = {*(schema.past.features if schema.past else ())}
    derived.update(*(each.columns for each in schema.joined))
    return [name for name in (schema.label, *schema.features) if name in derived]


def _derived_rows(
    checkpoint: Checkpoint, logs: LogFiles, given: dict[str, Any], run: OwnRun
) -> LabelledRows | None:
    """The rows as the run would have made them, unless every file spells all their columns out.

    An export's lookup tables would not do: they hold the rows' own labels, or later ones.
    """
    if not (names := _not_in_logs(logs.schema)):
        return None
    if not (raw := [file for file in logs.files if not _has_columns(logs, file, names)]):
        return None
    if not (rows := run.rows and run.rows(logs.files, _inherited_form(checkpoint) | given)):
        raise UserError(
            f"{raw[0]} does not have all of {', '.join(names)}, which training joined or computed "
            "from earlier events. That cannot be done again, as the checkpoint's run was not "
            "found. Name its version, such as models:/NAME/3, or give files with those columns."
        )
    return rows


def _has_columns(logs: LogFiles, file: str, names: Sequence[str]) -> bool:
    config = logs.config.model_copy(update={"optional_columns": [*logs.schema.names]})
    with (
        suppress(Enough),
        remote.local_file(file) as path,
        open_log(path, file, config, logs.schema, training=False) as log,
    ):
        found = find_columns(log.parser.layout.names, config, logs.schema)
        raise Enough
    return found.keys() >= {*names}
