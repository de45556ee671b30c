"""The export stage: write models that stand alone, and check each file before it is published."""

import errno
import gc
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from clickmill import storage
from clickmill.config.recipe import Recipe
from clickmill.core.errors import GateError, UserError
from clickmill.core.events import Events
from clickmill.core.exhaustion import disk_full
from clickmill.data.preprocessing import newest_lookups
from clickmill.formats.manifests import CalibrationShift, DataFile, ExportManifest
from clickmill.metrics.counts import Metrics
from clickmill.metrics.evidence import shortage
from clickmill.metrics.paired import SampleRecord
from clickmill.modeling.checkpoints.tensors import Checkpoint
from clickmill.modeling.evaluation.measuring import LabelledRows, Score, scores_of
from clickmill.modeling.evaluation.meter import by_label
from clickmill.modeling.evaluation.trained import CheckpointSample, trained_checkpoint
from clickmill.modeling.export import description
from clickmill.modeling.export.lookup_files import WriteLookups, write_lookups
from clickmill.modeling.export.model_files import PT2, TORCHSCRIPT, Format
from clickmill.modeling.export.parity import PARITY_ROWS, TOLERANCES, Reference, synthetic_rows
from clickmill.modeling.features import ENCODER_FILE
from clickmill.modeling.features.encoder import Encoder
from clickmill.modeling.quantization.quantized_model import Precisions, load_quantized
from clickmill.modeling.quantization.stage import quantize_like
from clickmill.schema.derived import rate_features
from clickmill.schema.rows import Rows
from clickmill.schema.rules import RowRule
from clickmill.scorer.integrity import CHECKSUMS, EXAMPLES_FILE, INPUTS_FILE, file_checksum
from clickmill.scorer.lookups import LOOKUPS
from clickmill.scorer.runtimes import MODEL_FILE
from clickmill.scorer.scorer import FORMAT_VERSION
from clickmill.scorer.skew import SKEW_RECORD, ColumnCounts
from clickmill.storage.store import Spec

_LARGE_BYTES = 2**26
_SKEW_ROWS = 2**14
_STAGING, _QUANTIZED = ".staging", ".quantized"

#: The check of a model that caught up reads this many rows of each split. Its limits follow.
_CHECKED_ROWS = 2**16
#: A share of the log loss. At a click rate of 3%, halving every score adds 4%.
_MOST_ADDED_LOSS = 0.01
#: Beyond one standard error.
_MOST_LOST_AUC = 0.002
#: With fewer, another label's log loss moves by more than that share by chance.
_FEWEST_OF_A_CLASS = 200


def run(spec: Spec, events: Events) -> ExportManifest:
    """Export the quantized model, and measure the saved file on the test rows."""
    checkpoint, quantized = trained_checkpoint(spec), spec.inputs["quantize"]
    val, test = LabelledRows.of_split(spec, "val"), LabelledRows.of_split(spec, "test")
    lookups = partial(write_lookups, newest_lookups(spec), checkpoint.schema)
    if "catch_up" in spec.manifests:
        result = _export_caught_up(spec, checkpoint, val, test, lookups, events)
    else:
        result = export_checkpoint(
            checkpoint, quantized, spec.recipe, spec.folder, val, events, test, lookups=lookups
        )
    files, times = spec.manifests.preprocess.files, spec.manifests.features.times
    data = [DataFile(file.digest, file.rows, file.role, file.date) for file in files]
    return replace(result, data=data, newest_time=times.newest if times else None)


def _export_caught_up(
    spec: Spec,
    measured: Checkpoint,
    val: LabelledRows,
    test: LabelledRows,
    lookups: WriteLookups,
    events: Events,
) -> ExportManifest:
    """Export the model that caught up, with the metrics that it had before, quantized."""
    before = scores_of(load_quantized(measured, spec.inputs["quantize"]))
    metrics, sample = _measure(before, test, events)
    folder = storage.join(spec.inputs["catch_up"], spec.manifests.catch_up.checkpoint)
    checkpoint, quantized = Checkpoint.open(folder), spec.path(_QUANTIZED)
    val = replace(val, scored=None)  # Those scores are the measured model's.
    try:
        quantize_like(checkpoint, spec.inputs["quantize"], quantized, val, events)
        after = scores_of(load_quantized(checkpoint, quantized))
        shifts = _check_caught_up(before, after, {"validation": val, "test": test}, events)
        del before, after
        result = export_checkpoint(
            checkpoint, quantized, spec.recipe, spec.folder, val, events, None, measured, lookups
        )
    finally:
        storage.remove(quantized)
    rows = spec.manifests.held_out.rows["train"]
    return replace(result, test=metrics, sample=sample, caught_up_rows=rows, catch_up_shifts=shifts)


def export_checkpoint(
    checkpoint: Checkpoint,
    quantized: str,
    recipe: Recipe,
    folder: str,
    rows: LabelledRows | None,
    events: Events,
    test: LabelledRows | None = None,
    measured: Checkpoint | None = None,
    lookups: WriteLookups | None = None,
) -> ExportManifest:
    """Write every format. Parity is checked on some of ``rows``, or on synthetic ones.

    ``measured`` is the model as it was before it learnt ``rows``, if it has learnt them. No check
    or metric reads the ``lookups``: those hold a later state than the rows' own.
    """
    recipe.export.require_packages()
    plan, schema = Precisions.read(quantized), checkpoint.schema
    inputs = description.describe_inputs(schema, recipe.data)
    if rows:
        inputs[SKEW_RECORD] = _skew_record(measured or checkpoint, inputs, rows)
    synthetic = synthetic_rows(checkpoint, PARITY_ROWS)
    checked, trained = _parity_rows(checkpoint, rows or LabelledRows(lambda: [synthetic]))
    reference = Reference.of(scores_of(load_quantized(checkpoint, quantized)), checked, plan.dense)
    drift = reference.check_drift(trained, plan)
    # TorchScript comes last, so that it can stay loaded with no other copy of the tables beside it.
    names = [*sorted({*recipe.export.formats} - {"torchscript"}), "torchscript"]
    formats: dict[str, dict[str, Any]] = {}
    # The exporters warn of their own internals, and of TorchScript's deprecation.
    with _staged(folder) as staging, warnings.catch_warnings(action="ignore"):
        if lookups and (record := lookups(staging)):
            inputs |= {"format_version": FORMAT_VERSION, LOOKUPS: record}
        for name in names:
            saved = None  # Frees the last format's tables before the next one is written.
            formats[name], saved = _write(name, checkpoint, quantized, staging, reference)
        assert saved is not None
        inputs |= {
            "precision": {"tables": plan.by_table(checkpoint), "dense": plan.dense},
            "formats": formats,
            "tolerance": TOLERANCES[plan.dense][0],
        }
        examples = description.make_examples(schema, recipe.data, synthetic, saved)
        storage.write_json(storage.join(staging, EXAMPLES_FILE), examples)
        for file, code in description.scorer_files().items():
            Path(staging, file).parent.mkdir(exist_ok=True, parents=True)
            Path(staging, file).write_bytes(code)
        written = storage.files(staging)
        inputs[CHECKSUMS] = {name: file_checksum(storage.join(staging, name)) for name in written}
        storage.write_json(storage.join(staging, INPUTS_FILE), inputs)
        metrics, sample = _measure(saved, test, events) if test else (None, None)
        files = storage.files(staging)
    return ExportManifest(
        files=[*files],
        model_bytes=files[MODEL_FILE],
        formats=formats,
        max_difference=max(each["max_difference"] for each in formats.values()),
        drift=drift,
        schema=schema,
        trained_on=RowRule.from_json(checkpoint.index.trained_on),
        test=metrics,
        sample=sample,
    )


def _skew_record(
    checkpoint: Checkpoint, inputs: dict[str, Any], rows: LabelledRows
) -> dict[str, Any]:
    """Each column's missing values, unknown ids and magnitude, which skew is measured against."""
    encoder, layout = Encoder(checkpoint.file(ENCODER_FILE)), checkpoint.schema.layout
    counts = ColumnCounts(inputs, layout, lambda ids: encoder.ids(torch.tensor(ids)).numpy())
    sample = rows.sample(_SKEW_ROWS).first(_SKEW_ROWS)
    counts.add(sample.dense, sample.ids, _SKEW_ROWS)
    record, past = counts.record(), checkpoint.schema.past
    for column in past.click_rates if past else ():
        impressions, _ = rate_features(column)
        record["columns"][impressions]["magnitude"] = None  # A count grows, in the same unit.
    return record


def _parity_rows(checkpoint: Checkpoint, rows: LabelledRows) -> tuple[Rows, np.ndarray]:
    """Rows for the parity check, and the trained model's scores for them."""
    if (known := rows.scored) and checkpoint.config.import_path is None:
        some = np.arange(PARITY_ROWS) * len(known.scores) // PARITY_ROWS
        return known.rows.first(len(known.scores))[some], known.scores[some]
    checked = rows.sample(PARITY_ROWS).first(PARITY_ROWS)
    return checked, CheckpointSample.read(checkpoint, checked).scores()


def _measure(
    saved: Score, test: LabelledRows, events: Events
) -> tuple[Metrics, SampleRecord | None]:
    """The saved file's metrics. On a large split, they are estimated from a paired sample."""
    if (known := test.scored) is None:
        return test.measure(saved, events, "export (test)").metrics(), None
    paired = known.rows.beside(known.scores, saved, events, "export (test)")
    return paired.estimate(known.whole), paired.record


def get_format(name: str) -> Format:
    """One of ``export.formats``. Those that need an extra or TorchRec are imported on demand."""
    if name == "onnx":
        from clickmill.modeling.export.onnx import ONNX

        return ONNX
    if name == "torchrec":
        from clickmill.modeling.export.torchrec import TORCHREC

        return TORCHREC
    return {"torchscript": TORCHSCRIPT, "pt2": PT2}[name]


def _write(
    name: str, checkpoint: Checkpoint, quantized: str, staging: str, reference: Reference
) -> tuple[dict[str, Any], Score]:
    form, earlier = get_format(name), storage.files(staging)
    path = storage.join(staging, form.file)
    # torch's writer aborts the whole process if the disk fills under it.
    parts = (quantized, *(storage.join(checkpoint.folder, n) for n in checkpoint.index.files))
    if shutil.disk_usage(staging).free < sum(map(storage.size, parts)):
        raise disk_full(path)
    with _explaining_custom_model(checkpoint, name):
        form.write(checkpoint, quantized, path)
    files = {file: size for file, size in storage.files(staging).items() if file not in earlier}
    if sum(files.values()) > _LARGE_BYTES:
        gc.collect()  # Captured graphs hold the tables in cycles.
    saved = form.load(path)
    record = {
        "files": [*files],
        "bytes": sum(files.values()),
        "checked_with": {each: description.runtime_version(each) for each in form.packages},
        "max_difference": reference.check(saved, form.file),
    }
    return record, saved


@contextmanager
def _explaining_custom_model(checkpoint: Checkpoint, name: str) -> Iterator[None]:
    """Explain why a user's model fails to export. Before training, it was only scripted."""
    try:
        yield
    except Exception as error:
        custom = checkpoint.config.import_path
        if custom is None or name not in ("pt2", "onnx") or isinstance(error, OSError):
            raise
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(
            f"The model {custom} cannot be exported as {name}: {reason} Its forward must pass "
            f"torch.export with any batch size. Change it, or take {name} out of export.formats."
        ) from None


@contextmanager
def _staged(folder: str) -> Iterator[str]:
    """A local folder whose files move to ``folder`` if the block ends well."""
    local = storage.is_local(folder)
    staging = storage.join(folder, _STAGING) if local else tempfile.mkdtemp()
    storage.remove(staging)  # A killed attempt leaves it.
    try:
        with storage.explain_full_disk(staging):
            os.makedirs(staging)
            try:
                yield staging
            except RuntimeError:
                if shutil.disk_usage(staging).free < 2**20:  # torch's writers give no errno.
                    raise OSError(errno.ENOSPC, staging) from None
                raise
            for name in storage.files(staging):
                publish = _move if local else storage.copy
                publish(storage.join(staging, name), storage.join(folder, name))
    finally:
        storage.remove(staging)


def _move(source: str, target: str) -> None:
    with open(source, "rb") as file:
        os.fsync(file.fileno())
    os.makedirs(os.path.dirname(target), exist_ok=True)
    os.replace(source, target)


def _check_caught_up(
    before: Score, after: Score, splits: dict[str, LabelledRows], events: Events
) -> list[CalibrationShift]:
    """Raise if the model got worse, and return how its calibration moved on the validation rows.

    It has learnt its held-out rows, so it cannot be measured, but it should do better on them.
    It goes one split at a time, because broken labels in one harm the scores of the other.
    """
    shifts = []
    for name, whole in splits.items():
        rows, task = whole.sample(_CHECKED_ROWS), f"check ({name})"
        old, new = (rows.measure(score, events, task).metrics() for score in (before, after))
        for (label, then), (_, now) in zip(by_label(old), by_label(new), strict=True):
            if name == "validation" and then["calibration"] and now["calibration"]:
                figures = then["calibration"], now["calibration"], now["rows"], now["clicks"]
                shifts.append(CalibrationShift(label or whole.spec.schema.label, *figures))
            rare = label and min(then["clicks"], then["rows"] - then["clicks"]) < _FEWEST_OF_A_CLASS
            if not (rare or shortage(then)) and (problem := _problem(then, now)):
                raise GateError(
                    f"Catching up made the model worse: on {rows.rows:,} {name} rows its "
                    f"{problem}{f' for {label}' if label else ''}. Nothing was published. Check "
                    "the labels of the newest rows. If they come late, set "
                    "data.label_delay_hours; train.catch_up = false ships the model as measured."
                )
    return shifts


def _problem(old: Metrics, new: Metrics) -> str | None:
    if old["logloss"] is None or new["logloss"] is None:
        return None
    if not new["logloss"] <= old["logloss"] * (1 + _MOST_ADDED_LOSS):
        return f"log loss rose from {old['logloss']:.4f} to {new['logloss']:.4f}"
    if (old["auc"] or 0) - (new["auc"] or 0) > _MOST_LOST_AUC + (old["auc_stderr"] or 0):
        return f"AUC fell from {old['auc']:.4f} to {new['auc']:.4f}"
    return None
