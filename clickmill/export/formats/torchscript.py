"""TorchScript, for bare torch and libtorch."""

import numpy as np
import torch

from clickmill.checkpoints.tensors import Checkpoint
from clickmill.evaluation.scoring import Score, scores_of
from clickmill.export.scoring import MODEL_FILE
from clickmill.quantization.model import load_quantized

FILE, PACKAGES = MODEL_FILE, ("torch",)


def write(checkpoint: Checkpoint, quantized: str, path: str) -> None:
    # Given a path, torch streams the tensors. Given a file, it first copies them all.
    torch.jit.script(load_quantized(checkpoint, quantized)).save(path)


def load(path: str) -> Score:
    plain = scores_of(torch.jit.load(path, map_location="cpu"))

    def score(dense: np.ndarray, ids: np.ndarray) -> np.ndarray:
        # The optimizing executor recompiles for new batch sizes, which costs more than it saves.
        with torch.jit.optimized_execution(False):
            return plain(dense, ids)

    return score
