"""The forward and backward pass over local tables, which the CPU's and the GPU's step share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from clickmill.checkpoints.tensors import TablePart
from clickmill.core.schema import TableSpec
from clickmill.features.encoder import Encoder
from clickmill.training.batches import Batch
from clickmill.training.local.tables import LocalTables
from clickmill.training.objective import Objective
from clickmill.training.plan import TrainingPlan


class Forward(NamedTuple):
    """A forward pass that waits for its backward."""

    rows: Tensor
    embeddings: Tensor
    minimised: Tensor
    losses: Tensor


class Totals(NamedTuple):
    """What adds up over the parts of a step."""

    loss: Tensor
    #: The gradient of each dense weight that is trained. None for one that the model did not use.
    dense: Sequence[Tensor | None]

    def plus(self, other: "Totals") -> "Totals":
        pairs = zip(self.dense, other.dense, strict=True)
        dense = [b if a is None else a if b is None else a + b for a, b in pairs]
        return Totals(self.loss + other.loss, dense)


class Gradients(NamedTuple):
    """What a batch gives the optimizers."""

    totals: Totals
    #: The rows that were read, as ``[batch, slots]``.
    rows: Tensor
    #: Of each feature's sum of embeddings, as ``[batch, features, dim]``.
    embeddings: Tensor


class LocalModel:
    """The encoder, the tables and the dense network. No pass changes it, so passes may overlap."""

    def __init__(
        self,
        tables: Sequence[TableSpec],
        encoder: Encoder,
        objective: Objective,
        plan: TrainingPlan,
        device: torch.device,
    ) -> None:
        self.tables = LocalTables(plan.config, tables, encoder, device)
        self._encoder, self._objective, self._plan = encoder, objective, plan
        self._trained = [weight for weight in objective.parameters() if weight.requires_grad]
        #: A back end may put compiled code in place of these two.
        self._embed: Any = self.embed
        self._predict: Any = self.predict

    def embed(self, dense: Tensor, ids: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
        """The scaled dense values, the rows that are read, and each feature's sum of them."""
        scaled, indices = self._encoder(dense, ids)
        rows = self.tables.rows(indices)
        return scaled, rows, self.tables.look_up(rows).to(dtype)

    def predict(
        self, scaled: Tensor, sums: Tensor, ids: Tensor, labels: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """What ``Objective`` gives."""
        if self._encoder.averaging is not None:
            sums = self._encoder.averaging(sums, ids)
        return self._objective(scaled, sums, labels, weights)

    def forward(self, batch: Batch) -> Forward:
        dtype = torch.bfloat16 if self._plan.bf16_embeddings else torch.float32
        scaled, rows, sums = self._embed(batch.dense, batch.ids, dtype)
        sums = sums.detach().requires_grad_()
        minimised, losses, _ = self._predict(scaled, sums, batch.ids, batch.labels, batch.weights)
        return Forward(rows, sums, minimised, losses)

    def backward(self, forward: Forward) -> Gradients:
        inputs = [forward.embeddings, *self._trained]
        embeddings, *dense = torch.autograd.grad(forward.minimised, inputs, allow_unused=True)
        if embeddings is None:
            embeddings = torch.zeros_like(forward.embeddings)
        return Gradients(Totals(forward.losses.sum(), dense), forward.rows, embeddings)

    @torch.no_grad()
    def logits(self, batch: Batch) -> Tensor:
        scaled, _, sums = self.embed(batch.dense, batch.ids, torch.float32)
        return self.predict(scaled, sums, batch.ids, batch.labels, batch.weights)[2]

    def finish(self, totals: Totals) -> Tensor:
        """Give the dense weights their gradients, and return the loss."""
        for weight, gradient in zip(self._trained, totals.dense, strict=True):
            # The fused optimizer reads a gradient's memory as if it lay like the weight's.
            if gradient is not None and gradient.stride() != weight.stride():
                gradient = torch.empty_like(weight).copy_(gradient)
            weight.grad = gradient
        return totals.loss

    def table_parts(self, with_replicas: bool) -> list[TablePart]:
        return self.tables.parts()

    def tables_written(self) -> None:
        """Every lookup reads the tables themselves, so there is no cache to empty."""
