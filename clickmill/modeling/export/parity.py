"""The checks that a saved file passes before it is published."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from clickmill.core.errors import GateError
from clickmill.modeling.checkpoints.tensors import Checkpoint
from clickmill.modeling.evaluation.measuring import Score
from clickmill.modeling.features import ENCODER_FILE
from clickmill.modeling.features.vector_scaling import MEAN, SCALE
from clickmill.modeling.quantization.quantized_model import Precisions
from clickmill.schema.rows import Rows

PARITY_ROWS = 2048
#: How far a file's probabilities may lie from those of the model that passed the gate, for one
#: row and on average, by the precision of the dense layers. Runtimes differ in the last bit of a
#: float, and in bf16 or int8 that now and then rounds a layer's input the other way.
TOLERANCES = {"fp32": (1e-5, 1e-5), "bf16": (0.01, 1e-4), "int8": (0.01, 1e-4)}
_UNSEEN = 2**32 - 1


@dataclass(frozen=True)
class Reference:
    """The quantized model's scores on test batches: ordinary rows, odd ones, one row and none."""

    cases: tuple[Rows, ...]
    scores: tuple[np.ndarray, ...]
    dense: str

    @classmethod
    def of(cls, quantized: Score, rows: Rows, dense: str) -> Self:
        odd = rows[np.array([0, 0])]
        odd.dense[0], odd.ids[0], odd.ids[1] = np.nan, -1, _UNSEEN
        cases = (rows, odd, rows[:1], rows[:0])
        return cls(cases, tuple(quantized(case.dense, case.ids) for case in cases), dense)

    def check(self, saved: Score, file: str) -> float:
        """Return the saved file's largest difference in score, and raise if it is too large."""
        gaps = []
        for case, expected in zip(self.cases, self.scores, strict=True):
            scores = saved(case.dense, case.ids)
            fits = scores.shape == expected.shape
            gaps.append(np.abs(scores - expected).ravel() if fits else [np.inf])
        largest, mean = float(np.concatenate(gaps).max()), float(np.concatenate(gaps).mean())
        most, most_mean = TOLERANCES[self.dense]
        if not (largest <= most and mean <= most_mean):
            raise GateError(
                f"{file} does not score like the quantized model: it is up to {largest:.2g} away "
                f"(limit {most:g}), and on average {mean:.2g} (limit {most_mean:g}). Nothing was "
                "published. Choose other export.formats, or a higher quantize.dense_precision."
            )
        return largest

    def check_drift(self, trained: np.ndarray, plan: Precisions) -> float:
        """Return the mean gap to the checkpoint's scores. Raise if large: a table may be wrong."""
        drift = float(np.abs(self.scores[0] - trained).mean())
        limit = 0.03 if "int4" in plan.tables else 0.01
        if not drift <= limit:
            raise GateError(
                f"The quantized model does not score like the trained one: it is on average "
                f"{drift:.2g} away (limit {limit:g}). Nothing was published. Choose a higher "
                "quantize.precision or quantize.dense_precision."
            )
        return drift


def synthetic_rows(checkpoint: Checkpoint, count: int) -> Rows:
    """Known ids and plausible dense values, a tenth of them missing, from the encoder alone."""
    tensors = {name: tensor.numpy() for name, tensor in checkpoint.file(ENCODER_FILE).items()}
    schema, random = checkpoint.schema, np.random.default_rng(0)
    spread = 1 / np.maximum(tensors["scale"], 0.1)
    logs = (tensors["mean"] + spread * random.normal(size=(count, len(spread)))).clip(-80, 80)
    dense = (np.sign(logs) * np.expm1(np.abs(logs))).astype(np.float32)
    ids = random.integers(_UNSEEN, size=(count, schema.layout.widths["ids"]))
    if "slot_ids" in tensors:
        columns = np.repeat(np.arange(len(schema.slots)), [*schema.slots.values()])
        starts, sizes = tensors["offsets"][columns, 0], tensors["moduli"][columns].sum(axis=1)
        for _ in range(4):  # Over half of the hash table's places are empty.
            places = starts + random.integers(sizes, size=ids.shape)
            ids = np.where(tensors["slot_rows"][places] > 0, tensors["slot_ids"][places], ids)
    dense[random.random(dense.shape) < 0.1], ids[random.random(ids.shape) < 0.1] = np.nan, -1
    if MEAN in tensors:
        spread = 1 / np.where(tensors[SCALE], tensors[SCALE], np.inf)
        vectors = tensors[MEAN] + spread * random.normal(size=(count, len(spread)))
        vectors[random.random(count) < 0.1] = np.nan
        dense = np.hstack([dense, vectors.astype(np.float32)])
    return Rows(np.full(count, -1, np.int8), dense, ids)
