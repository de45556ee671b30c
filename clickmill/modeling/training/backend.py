"""The back ends that hold the embedding tables: their interface, choice and initial values."""

import math
from collections.abc import Iterator
from importlib import import_module
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from clickmill import fbgemm
from clickmill.config.recipe import Recipe
from clickmill.config.train import BackendName
from clickmill.core.errors import ClickmillError, UserError
from clickmill.core.hashing import salt
from clickmill.modeling.checkpoints.tensors import TablePart
from clickmill.modeling.training.batches import Batch
from clickmill.schema.columns import TableSpec

_INITIAL_STD = 0.01
_VALUES_AT_ONCE = 2**18


class Backend(Protocol):
    """Holds the tables and their optimizer, and runs batches through them and the dense network."""

    def train(self, batches: Iterator[Batch], table_lr: float) -> Tensor:
        """Update the tables from one step's batches, and set the dense layers' gradients.

        The result, averaged over the ranks, is the step's loss. It stays on the device.
        """

    def score(self, batches: Iterator[Batch]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield each batch's labels, logits and weights, on the device. Exhaust the iterator."""

    def table_parts(self, with_replicas: bool) -> list[TablePart]:
        """Return views of the table shards that this rank holds."""

    def tables_written(self) -> None:
        """Invalidate any cached rows. Call this after writing to the ``table_parts``."""


def choose_backend(recipe: Recipe, device: str, gpu: torch.device | None = None) -> BackendName:
    """Resolve ``train.tables``. ``gpu`` is this rank's, and is None when only planning."""
    chosen, reason = recipe.train.tables, recipe.needs_torchrec()
    if chosen == "local" or (not reason and device == "cpu"):
        return "local"
    if (problem := _torchrec_problem(gpu)) is None:
        return "torchrec"
    if not reason:
        return "local"
    raise UserError(
        f"{reason} needs TorchRec, which does not work here. {problem} Change that setting to "
        "train on one rank in plain torch, or run `clickmill doctor` for the fix."
    )


def _torchrec_problem(gpu: torch.device | None) -> str | None:
    """Say why TorchRec cannot run here, or return None if it can."""
    if gpu is not None:
        found = torch.cuda.get_device_properties(gpu)
        if problem := fbgemm.unsupported_gpu(found.name, found.major, found.minor):
            return problem
        if fbgemm.CUDA_BUILD not in fbgemm.builds():
            return "FBGEMM's CUDA build is not installed."
    try:
        import_module("clickmill.modeling.training.sharded.rec")
    except ClickmillError:
        raise
    except Exception as error:  # Beside another release of torch, FBGEMM fails in many ways.
        return f"Importing it fails ({type(error).__name__}: {error})."
    return None


def padded_width(table: TableSpec) -> int:
    """A table's width rounded up to a multiple of 4, for FBGEMM. The padding is never saved."""
    return -(-table.dim // 4) * 4


def initialise(part: TablePart, dim: int, seed: int) -> None:
    """Give a shard of a ``dim``-wide table its initial values, and clear its optimizer state."""
    if part.state is not None:
        part.state.zero_()
    stream = np.random.PCG64(salt("table", seed, part.table)).advance(part.first_row * dim)
    for block in part.weight.split(max(_VALUES_AT_ONCE // dim, 1)):
        # numpy keeps the raw stream the same in every release, but not its distributions.
        bits = stream.random_raw(len(block) * dim).view(np.int32)[1::2].reshape(-1, dim)
        values = bits[:, slice(*part.columns)].astype(np.float32)
        values *= np.float32(_INITIAL_STD * math.sqrt(3) / 2**31)
        block.copy_(torch.from_numpy(values))
