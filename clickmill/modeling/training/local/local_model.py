"""All tables as one matrix, and the passes over them that the CPU's and the GPU's step share."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from clickmill.config.train import TrainConfig
from clickmill.modeling.checkpoints.tensors import TablePart
from clickmill.modeling.features.encoder import Encoder
from clickmill.modeling.networks.network import Objective
from clickmill.modeling.training.backend import padded_width
from clickmill.modeling.training.batches import Batch
from clickmill.modeling.training.plan import TrainingPlan
from clickmill.schema.columns import TableSpec

#: Dummy rows after the last table, which take the writes of unused slots and are never read. There
#: are many, because a GPU's writes to one address wait for each other.
SPARE_ROWS = 1024


class LocalTables:
    """All tables' weights and Adagrad's sums. A *row* is an index into the joint matrix."""

    def __init__(
        self,
        config: TrainConfig,
        tables: Sequence[TableSpec],
        encoder: Encoder,
        device: torch.device,
    ) -> None:
        self.specs, self.dim = tables, tables[0].dim
        #: Each table's first row, and then the first spare row.
        self.starts = [0, *itertools.accumulate(table.rows for table in tables)]
        rows = self.starts[-1] + SPARE_ROWS
        self.weights = _zeros(rows, self.dim, device)
        #: Sums of squared gradients: one per row (row-wise Adagrad), one per value, or none (SGD).
        self.sums = _zeros(rows, config.table_state_values(self.dim), device)
        self.rowwise = config.table_optimizer == "rowwise_adagrad"
        #: What a sum of squared gradients is divided by. FBGEMM's mean counts its padding too.
        self.divisor = padded_width(tables[0]) if self.rowwise else 1
        #: The table that each of the encoder's slots reads, and the bag that it belongs to.
        self.slot_tables = encoder.slot_tables().to(device)
        self.slot_bags = encoder.slot_bags().to(device)
        self.has_lists = encoder.has_lists
        self._slot_starts = torch.tensor(self.starts, device=device)[self.slot_tables]
        first_slots = [0, *itertools.accumulate(encoder.bag_slots)][:-1]
        self._first_slots = torch.tensor(first_slots, device=device)

    def rows(self, indices: Tensor) -> Tensor:
        """Turn the encoder's indices ``[batch, slots]`` into rows. An empty slot stays -1."""
        rows = indices + self._slot_starts
        return rows.masked_fill(indices < 0, -1) if self.has_lists else rows

    def look_up(self, rows: Tensor) -> Tensor:
        """Each bag's sum of embeddings, as ``[batch, bags, dim]``."""
        if not self.has_lists:
            return nn.functional.embedding(rows, self.weights)
        size, slots = rows.shape
        offsets = torch.arange(size, device=rows.device).unsqueeze(1) * slots + self._first_slots
        rows, offsets = rows.flatten(), offsets.flatten()
        filled = (rows >= 0).float()
        sums = nn.functional.embedding_bag(
            rows.clamp(min=0), self.weights, offsets, mode="sum", per_sample_weights=filled
        )
        return sums.view(size, -1, self.dim)


def most_distinct_rows(tables: Sequence[TableSpec], batch_size: int) -> int:
    """An upper bound on the number of distinct table rows that one batch reads."""
    return sum(min(table.rows, table.lookups * batch_size) for table in tables)


def _zeros(rows: int, columns: int, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.zeros(rows, columns, device=device)
    # NumPy asks for huge pages, and torch does not. Align the start to a 64-byte cache line.
    values = np.zeros(rows * columns + 16, np.float32)
    start = -values.ctypes.data % 64 // 4
    return torch.from_numpy(values[start : start + rows * columns].reshape(rows, columns))


class Encoded(NamedTuple):
    """A batch with the dense values scaled, and the rows ``[batch, slots]`` that it reads."""

    dense: Tensor
    rows: Tensor
    raw_dense: Tensor
    ids: Tensor
    labels: Tensor
    weights: Tensor
    positions: Tensor | None = None

    def split(self, count: int) -> list["Encoded"]:
        """Split into so many runs of neighbouring rows, as views."""
        return [*map(Encoded, *(each.tensor_split(count) for each in self if each is not None))]


class Totals(NamedTuple):
    """The loss and the dense gradients, which add up over the parts of a step."""

    loss: Tensor
    #: The gradient of each dense weight that is trained. None for one that the model did not use.
    dense: Sequence[Tensor | None]

    def plus(self, other: "Totals") -> "Totals":
        pairs = zip(self.dense, other.dense, strict=True)
        dense = [b if a is None else a if b is None else a + b for a, b in pairs]
        return Totals(self.loss + other.loss, dense)


class Gradients(NamedTuple):
    """The result of a backward pass, for the optimizers."""

    totals: Totals
    #: The rows that were read, as ``[batch, slots]``.
    rows: Tensor
    #: The gradient of each bag's sum of embeddings, as ``[batch, bags, dim]``.
    embeddings: Tensor


class LocalModel:
    """The encoder, the tables and the dense network. No pass changes it, so passes may overlap."""

    def __init__(
        self, encoder: Encoder, objective: Objective, plan: TrainingPlan, device: torch.device
    ) -> None:
        self.tables = LocalTables(plan.config, plan.tables, encoder, device)
        self._encoder, self._objective, self._plan = encoder, objective, plan
        self._trained = [weight for weight in objective.parameters() if weight.requires_grad]
        self._dtype = torch.bfloat16 if plan.bf16_embeddings else torch.float32
        #: A back end may put compiled code in its place.
        self._predict: Callable[[Encoded, Tensor], tuple[Tensor, Tensor, Tensor]] = self.predict

    def encode(self, batch: Batch) -> Encoded:
        dense, indices = self._encoder(batch.dense, batch.ids)
        return Encoded(dense, self.tables.rows(indices), *batch.tensors)

    def predict(self, batch: Encoded, sums: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Run the ``Objective``, given each bag's sum of embeddings."""
        inputs = self._encoder.inputs_of_bags(batch.dense, sums, batch.raw_dense, batch.ids)
        return self._objective(inputs, batch.labels, batch.weights, batch.positions)

    def forward(self, batch: Encoded, sums: Tensor) -> Callable[[], Gradients]:
        """Run the forward pass, and return the function that runs its backward pass."""
        sums = sums.detach().requires_grad_()
        total, losses, _ = self._predict(batch, sums)

        def backward() -> Gradients:
            inputs = [sums, *self._trained]
            embeddings, *dense = torch.autograd.grad(total, inputs, allow_unused=True)
            if embeddings is None:
                embeddings = torch.zeros_like(sums)
            return Gradients(Totals(losses.sum(), dense), batch.rows, embeddings)

        return backward

    def finish(self, totals: Totals) -> Tensor:
        """Give the dense weights their gradients, and return the loss."""
        for weight, grad in zip(self._trained, totals.dense, strict=True):
            # The fused optimizer reads a gradient's memory as if it lay like the weight's.
            if grad is not None and not grad.is_sparse and grad.stride() != weight.stride():
                grad = torch.empty_like(weight).copy_(grad)
            weight.grad = grad
        return totals.loss

    def table_parts(self, with_replicas: bool) -> list[TablePart]:
        tables, parts = self.tables, []
        sums = tables.sums[:, 0] if tables.rowwise else tables.sums
        for number, table in enumerate(tables.specs):
            rows = slice(tables.starts[number], tables.starts[number + 1])
            state = sums[rows] if sums.numel() else None
            parts.append(TablePart(table.name, number, 0, 0, tables.weights[rows], state))
        return parts

    def tables_written(self) -> None:
        """Do nothing: every lookup reads the tables themselves, so there is no cache to empty."""
