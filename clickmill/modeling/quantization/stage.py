"""The quantize stage: shrink the model, and measure on validation rows what that costs."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from clickmill.config.export import QuantizeConfig
from clickmill.core.errors import GateError, UserError
from clickmill.core.events import Events
from clickmill.formats.manifests import QuantizeManifest
from clickmill.metrics.counts import Metrics
from clickmill.metrics.evidence import shortage
from clickmill.modeling.checkpoints.tensors import Checkpoint
from clickmill.modeling.evaluation.measuring import LabelledRows, scores_of
from clickmill.modeling.evaluation.trained import (
    CheckpointSample,
    load_model,
    load_network,
    trained_checkpoint,
)
from clickmill.modeling.quantization.dense_layers import Peaks, calibrate, large_layers
from clickmill.modeling.quantization.gate import Candidate, Gate, measure_candidates
from clickmill.modeling.quantization.quantized_model import (
    Precisions,
    load_quantized,
    write_quantized,
)
from clickmill.schema.rows import Rows
from clickmill.storage.store import Spec

#: Calibration and the search read this many rows.
SAMPLE_ROWS = 2**17


def run(spec: Spec, events: Events) -> QuantizeManifest:
    """Quantize the trained model, or raise ``GateError`` if that costs too much."""
    checkpoint, before = trained_checkpoint(spec), spec.manifests.evaluate.val
    if checkpoint.index.compact:  # Evaluation saw int8 tables, so take training's fp32 AUC.
        before = before | {"auc": spec.manifests.train.val_auc}
    val = LabelledRows.of_split(spec, "val")
    if spec.manifests.evaluate.check is None:  # The ranks' scores are not the checkpoint's.
        val = replace(val, scored=None)
    return quantize_checkpoint(checkpoint, spec.recipe.quantize, spec.folder, val, events, before)


def quantize_checkpoint(
    checkpoint: Checkpoint,
    config: QuantizeConfig,
    folder: str,
    val: LabelledRows | None,
    events: Events,
    before: Metrics | None = None,
) -> QuantizeManifest:
    """Write the quantized model to a folder, behind the gate if there are ``val`` rows.

    ``before`` is the checkpoint's metrics on those rows, if they are known.
    """
    gate = None
    if val is not None:
        before = before or _measure_checkpoint(checkpoint, val, events)
        gate = Gate(config, val, before, cache(lambda: scores_of(load_model(checkpoint))), events)
        if why := shortage(before):
            config = _without_search(config, why, events)
    plans, peaks, candidates = _plans(checkpoint, config, val, events)
    cost, refused = None, []
    for plan in plans:
        table_bytes = write_quantized(checkpoint, plan, peaks, folder, events)
        if gate is None:
            break
        cost = gate.cost_of(scores_of(load_quantized(checkpoint, folder)))
        if not (violation := cost.violation(config)):
            break
        refused.append(plan)
    else:
        raise GateError(
            f"Quantizing to {plan} {violation}, so nothing is exported or registered. Choose a "
            "higher quantize.precision or quantize.dense_precision, or allow a larger loss."
        )
    if candidates:
        events.info(f"Chose {plan}, the smallest of {len(candidates)} candidates that passes.")
    return QuantizeManifest(
        precision=plan.tables[0] if len({*plan.tables}) == 1 else "mixed",
        tables=plan.by_table(checkpoint),
        dense_precision=plan.dense,
        summary=str(plan),
        val=cost.after if cost else None,
        auc_loss=cost.auc_loss if cost else None,
        calibration_shift=cost.calibration_shift if cost else None,
        table_bytes=table_bytes,
        fp32_table_bytes=sum(4 * table.rows * table.dim for table in checkpoint.tables),
        candidates=[_record(each, config, plan, refused) for each in candidates],
        sample=cost.sample.record if cost and cost.sample else None,
    )


def quantize_like(
    checkpoint: Checkpoint, earlier: str, folder: str, val: LabelledRows, events: Events
) -> None:
    """Quantize to the precisions that the gate passed for an earlier state of this model."""
    plan, peaks = Precisions.read(earlier), {}
    if plan.dense == "int8":
        sample = CheckpointSample.read(checkpoint, _search_rows(val))
        peaks = calibrate(sample.model.network, sample.scores)
    write_quantized(checkpoint, plan, peaks, folder, events)


def _search_rows(val: LabelledRows) -> Rows:
    rows = val.sample(SAMPLE_ROWS).first(SAMPLE_ROWS)
    if not 0 < rows.labels.sum() < len(rows):
        raise UserError(
            f"Measuring needs both clicks and other rows, and the {len(rows):,} validation rows "
            "that it reads are all of one kind. Give other files with --data, or shuffle these."
        )
    return rows


def _measure_checkpoint(checkpoint: Checkpoint, val: LabelledRows, events: Events) -> Metrics:
    rows = _search_rows(val)
    if len(rows) < SAMPLE_ROWS:
        return val.spec.metrics(rows, CheckpointSample.read(checkpoint, rows).scores())
    return val.measure(scores_of(load_model(checkpoint)), events, "evaluate").metrics()


def _plans(
    checkpoint: Checkpoint, config: QuantizeConfig, val: LabelledRows | None, events: Events
) -> tuple[list[Precisions], Peaks, list[Candidate]]:
    """The plans to put to the gate in turn, the peaks for int8, and the search's candidates."""
    if config.dense_choice != "fp32" and not large_layers(load_network(checkpoint)):
        config = _with_fp32_dense(config, events)
    given = Precisions((config.precision,) * len(checkpoint.tables), config.dense_choice)
    searching = "auto" in (config.precision, given.dense)
    if not searching and given.dense != "int8":
        return [given], {}, []
    if val is None:
        auto = config.precision == "auto"
        setting = "precision = auto" if auto else f"dense_precision = {given.dense}"
        raise UserError(
            f"quantize.{setting} needs labelled rows to measure on. Give them with --data, or "
            "choose a quantize.precision other than auto, and a quantize.dense_precision of fp32 "
            "or bf16."
        )
    sample = CheckpointSample.read(checkpoint, _search_rows(val))
    peaks = calibrate(sample.model.network, sample.scores)
    if not peaks and given.dense in ("int8", "auto"):  # The model calls none of its large layers.
        config, given = _with_fp32_dense(config, events), replace(given, dense="fp32")
    if not searching:
        return [given], peaks, []
    candidates = measure_candidates(sample, peaks, config, val.spec, events)
    *smaller, largest = candidates
    plans = [each.plan for each in smaller if not each.cost.violation(config)]
    return [*plans, largest.plan], peaks, candidates


def _without_search(config: QuantizeConfig, why: str, events: Events) -> QuantizeConfig:
    """The settings for rows that cannot judge the AUC, where a search would take the smallest."""
    default = QuantizeConfig()
    choices = {"precision": config.precision, "dense_precision": config.dense_choice}
    fixed = {key: getattr(default, key) for key, value in choices.items() if value == "auto"}
    message = (
        f"The validation rows cannot show what quantizing costs in AUC ({why}), so the gate "
        "judges only the shift in predicted clicks"
    )
    events.note("gate", f"{message}{', and auto takes the default precision' if fixed else ''}.")
    return config.model_copy(update=fixed)


def _with_fp32_dense(config: QuantizeConfig, events: Events) -> QuantizeConfig:
    if config.dense_choice != "auto":
        events.note(
            "speed",
            f"The model has no nn.Linear layer large enough to gain from {config.dense_choice}, "
            "so its dense layers stay fp32.",
        )
    return config.model_copy(update={"dense_precision": "fp32"})


def _record(
    candidate: Candidate, config: QuantizeConfig, chosen: Precisions, refused: Sequence[Precisions]
) -> dict[str, Any]:
    plan, cost = candidate.plan, candidate.cost
    return {
        "tables": plan.table_summary,
        "dense": plan.dense,
        "weight_bytes": candidate.weight_bytes,
        "rows": cost.after["rows"],
        "auc": cost.after["auc"],
        "auc_loss": cost.auc_loss,
        "calibration_shift": cost.calibration_shift,
        "microseconds_per_row": candidate.microseconds_per_row,
        "passes": plan == chosen or not (cost.violation(config) or plan in refused),
        "chosen": plan == chosen,
    }
