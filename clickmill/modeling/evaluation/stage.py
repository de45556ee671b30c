"""The evaluate stage: check the stored checkpoint against training, and report its metrics."""

from typing import Any

import numpy as np

from clickmill.core.errors import DamagedError
from clickmill.core.events import Events
from clickmill.formats.manifests import CheckpointCheck, EvaluateManifest
from clickmill.metrics.counts import Metrics
from clickmill.modeling.checkpoints.tensors import Checkpoint
from clickmill.modeling.evaluation.measuring import LabelledRows, Score, measure_split, scores_of
from clickmill.modeling.evaluation.stored_scores import held_out_sample, read_scores
from clickmill.modeling.evaluation.trained import load_model, trained_checkpoint
from clickmill.storage.store import Spec

#: By training's device, the largest and the mean difference allowed between the checkpoint's
#: probabilities and the ranks'. A GPU may round embeddings to bf16, and multiply in TF32.
_TOLERANCES = {"cpu": (1e-3, 1e-5), "cuda": (0.05, 2e-3)}
_CHECKED_ROWS = 8192


def run(spec: Spec, events: Events) -> EvaluateManifest:
    """Measure both held-out splits. If the check passes, a large one keeps training's metrics."""
    checkpoint, trained = trained_checkpoint(spec), spec.manifests.train
    score = scores_of(load_model(checkpoint))
    check = _check(spec, checkpoint, score, events)

    def measured(split: str) -> tuple[Metrics, dict[str, Any]]:
        if check and held_out_sample(spec.manifests, split).drawn_from:
            return getattr(trained, split), trained.curves or {}
        meter = measure_split(score, spec, split, events)
        metrics = meter.metrics()
        if check and (unseen := (getattr(trained, split) or {}).get("unseen")):
            metrics["unseen"] = unseen
        return metrics, meter.curves()

    (val, _), (test, curves) = measured("val"), measured("test")
    return EvaluateManifest(val=val, test=test, curves=curves, check=check)


def _check(
    spec: Spec, checkpoint: Checkpoint, score: Score, events: Events
) -> CheckpointCheck | None:
    """Check that the checkpoint reproduces training's scores. None if a user's model does not."""
    expected = read_scores(spec.manifests, "val")
    sample = LabelledRows.of(held_out_sample(spec.manifests, "val"), spec.recipe)
    some = slice(None, None, -(-len(expected) // _CHECKED_ROWS))
    rows = sample.first(sample.rows)[some]
    _, scores = LabelledRows(lambda: [rows]).scores(score, events, "evaluate (check)")
    gaps = np.abs(scores - expected[some])
    largest, mean = float(gaps.max()), float(gaps.mean())
    most, most_mean = _TOLERANCES[spec.manifests.train.device]
    if largest <= most and mean <= most_mean:
        return CheckpointCheck(len(rows), spec.manifests.features.rows["val"], largest, mean)
    finding = (
        f"The checkpoint in {checkpoint.folder} does not score as the model did in training: on "
        f"{len(rows):,} validation rows it is up to {largest:.2g} away (limit {most:g}), and on "
        f"average {mean:.2g} (limit {most_mean:g})."
    )
    if checkpoint.config.import_path is None:
        raise DamagedError(f"{finding} Run again with --redo train.")
    # A user's model may have state that differs between ranks, as batch normalisation has.
    events.note("metrics", f"{finding} It is measured again on all held-out rows, on the CPU.")
    return None
