"""A ``torch.export`` program."""

import torch

from clickmill.checkpoints.reading import Checkpoint
from clickmill.evaluation.scoring import Score, scores_of
from clickmill.models.predictor import Predictor
from clickmill.quantization.dense import Int8Linear
from clickmill.quantization.model import load_quantized

FILE, PACKAGES = "model.pt2", ("torch",)


def write(checkpoint: Checkpoint, quantized: str, path: str) -> None:
    torch.export.save(capture(load_quantized(checkpoint, quantized, Int8Linear)), path)


def load(path: str) -> Score:
    return scores_of(torch.export.load(path).module())


def capture(model: Predictor) -> torch.export.ExportedProgram:
    # torch would take an example's batch size of 0 or 1 for a constant.
    dense = torch.zeros(7, model.number_columns)
    ids = torch.zeros(7, model.id_columns, dtype=torch.int64)
    batch = {0: torch.export.Dim("batch", min=0)}
    return torch.export.export(model, (dense, ids), dynamic_shapes=(batch, batch))
