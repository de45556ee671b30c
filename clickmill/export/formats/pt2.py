"""A ``torch.export`` program."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch.export.pt2_archive import _package

from clickmill.checkpoints.tensors import Checkpoint
from clickmill.evaluation.scoring import Score, scores_of
from clickmill.models.predictor import Predictor
from clickmill.quantization.dense import Int8Linear
from clickmill.quantization.model import load_quantized

FILE, PACKAGES = "model.pt2", ("torch",)


def write(checkpoint: Checkpoint, quantized: str, path: str) -> None:
    program = capture(load_quantized(checkpoint, quantized, Int8Linear))
    with _without_copies():
        torch.export.save(program, path)


def load(path: str) -> Score:
    return scores_of(torch.export.load(path).module())


def capture(model: Predictor) -> torch.export.ExportedProgram:
    # torch would take an example's batch size of 0 or 1 for a constant.
    dense = torch.zeros(7, model.number_columns)
    ids = torch.zeros(7, model.id_columns, dtype=torch.int64)
    batch = {0: torch.export.Dim("batch", min=0)}
    return torch.export.export(model, (dense, ids), dynamic_shapes=(batch, batch))


@contextmanager
def _without_copies() -> Iterator[None]:
    """torch copies each tensor twice on its way to the file, though its writer takes storages."""

    def write_record(writer: _package.PT2ArchiveWriter, name: str, content: Any) -> None:
        writer.archive_file.write_record(name, content, len(content))

    with (
        patch.object(_package, "_get_raw_tensor_bytes", torch.Tensor.untyped_storage),
        patch.object(_package.PT2ArchiveWriter, "write_bytes", write_record),
    ):
        yield
