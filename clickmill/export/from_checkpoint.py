"""Exporting a stored checkpoint, without its run or the logs that it learnt."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

from clickmill.checkpoints.reading import Checkpoint
from clickmill.data.config import DataConfig
from clickmill.data.schema import Rows
from clickmill.data.settings import form_settings
from clickmill.errors import UserError
from clickmill.evaluation.scoring import Labelled
from clickmill.events import Events
from clickmill.export.stage import export_checkpoint
from clickmill.quantization.stage import quantize_checkpoint
from clickmill.recipe import load_recipe
from clickmill.scoring.evaluate import reading_for, warn_of_learnt
from clickmill.scoring.streaming import labelled_rows

_LIMITS = {"max_auc_loss", "max_calibration_shift"}


def export_again(
    folder: str, out: str, files: Sequence[str], events: Events, settings: Sequence[str] = ()
) -> dict[str, Any]:
    """Quantize and export into ``out``. The gate runs on ``files``, if there are any."""
    for setting in settings:
        if setting.strip().partition(".")[0] not in ("quantize", "export", "data"):
            raise UserError(f"--set {setting}: only quantize.*, export.* and data.* apply here.")
    of_files = [setting for setting in settings if setting.strip().startswith("data.")]
    given = form_settings(of_files, "id_column", "logged_negatives")
    chosen = load_recipe(None, (), settings)
    if not files and (limits := _LIMITS & chosen.quantize.model_fields_set):
        raise UserError(f"quantize.{min(limits)} needs labelled rows to measure on. Give --data.")
    chosen.export.require_packages()
    checkpoint = Checkpoint.open(folder)
    config = reading_for(checkpoint, given)
    recipe = chosen.model_copy(update={"data": config, "model": checkpoint.config})
    warn_of_learnt(checkpoint, files, events)
    rows = _gate_rows(files, config, events) if files else None
    os.makedirs(os.path.dirname(out), exist_ok=True)
    # Beside the export, because the usual temporary folder may be too small for the tables.
    with tempfile.TemporaryDirectory(prefix=".quantized-", dir=os.path.dirname(out)) as scratch:
        quantized = quantize_checkpoint(checkpoint, recipe.quantize, scratch, rows, events)
        exported = export_checkpoint(checkpoint, scratch, recipe, out, rows, events)
    return {
        "files": exported["files"],
        "model_bytes": exported["model_bytes"],
        "quantized": quantized,
        "metrics": quantized["val"],
    }


def _gate_rows(files: Sequence[str], config: DataConfig, events: Events) -> Labelled:
    """A first reading finds any bad row before the work begins, and gives the warnings once."""
    count = sum(map(len, labelled_rows(files, config, events)))

    def batches() -> Iterator[Rows]:
        return labelled_rows(files, config, Events())

    return Labelled(batches, 1 / config.logged_negatives, count)
