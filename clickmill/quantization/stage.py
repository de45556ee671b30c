"""The quantize stage: shrink the tables, and measure on validation rows what that costs."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor

from clickmill.checkpoints.reading import Checkpoint, load_model, trained_checkpoint
from clickmill.errors import GateError
from clickmill.evaluation.scoring import measure_split, scores_of
from clickmill.events import Events
from clickmill.models.predictor import Predictor
from clickmill.quantization.tables import load_tables, write_tables
from clickmill.spec import Spec


def run(spec: Spec, events: Events) -> dict[str, Any]:
    config, checkpoint = spec.recipe.quantize, trained_checkpoint(spec)
    rows = sum(checkpoint.index.tables.values())

    def blocks() -> Iterator[Tensor]:
        done = 0
        for block in checkpoint.table_blocks():
            yield block
            done += len(block)
            events.progress("quantize", done, rows)

    table_bytes = write_tables(spec.folder, blocks(), rows, config.precision)
    model = load_quantized(checkpoint, spec.folder, config.precision)
    val = measure_split(scores_of(model), spec, "val", events).metrics()
    before = spec.manifest("evaluate")["val"]["auc"]
    if checkpoint.index.compact:  # Evaluation saw int8 already, so only training knows the start.
        before = spec.manifest("train")["val_auc"]
    auc_loss = before - val["auc"]
    if auc_loss > config.max_auc_loss:
        raise GateError(
            f"Quantizing to {config.precision} costs {auc_loss:.2g} of validation AUC "
            f"({before:.6f} to {val['auc']:.6f}), more than quantize.max_auc_loss = "
            f"{config.max_auc_loss:g}, so nothing is exported or registered. Choose a higher "
            "quantize.precision, or allow a larger loss."
        )
    return {
        "precision": config.precision,
        "val": val,
        "auc_loss": auc_loss,
        "table_bytes": table_bytes,
        "fp32_table_bytes": rows * checkpoint.config.embedding_dim * 4,
    }


def load_quantized(checkpoint: Checkpoint, folder: str, precision: str) -> Predictor:
    sizes = [*checkpoint.index.tables.values()]
    return load_model(checkpoint, partial(load_tables, folder, sizes, precision))
