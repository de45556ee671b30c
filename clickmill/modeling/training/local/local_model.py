"""The forward and backward pass over local tables, which the CPU's and the GPU's step share."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from clickmill.modeling.checkpoints.tensors import TablePart
from clickmill.modeling.features.encoder import Encoder
from clickmill.modeling.training.batches import Batch
from clickmill.modeling.training.local.tables import LocalTables
from clickmill.modeling.training.objective import Objective
from clickmill.modeling.training.plan import TrainingPlan
from clickmill.schema.table_specs import TableSpec


class Encoded(NamedTuple):
    """A batch with the dense values scaled, and the rows ``[batch, slots]`` that it reads."""

    dense: Tensor
    rows: Tensor
    raw_dense: Tensor
    ids: Tensor
    labels: Tensor
    weights: Tensor

    def split(self, count: int) -> list["Encoded"]:
        """Split into so many runs of neighbouring rows, as views."""
        return [*map(Encoded, *(tensor.tensor_split(count) for tensor in self))]


class Forward(NamedTuple):
    """A forward pass that waits for its backward."""

    rows: Tensor
    embeddings: Tensor
    minimised: Tensor
    losses: Tensor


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
    #: The gradient of each feature's sum of embeddings, as ``[batch, features, dim]``.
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
        self._dtype = torch.bfloat16 if plan.bf16_embeddings else torch.float32
        #: A back end may put compiled code in its place.
        self._predict: Callable[[Encoded, Tensor], tuple[Tensor, Tensor, Tensor]] = self.predict

    def encode(self, batch: Batch) -> Encoded:
        dense, indices = self._encoder(batch.dense, batch.ids)
        return Encoded(dense, self.tables.rows(indices), *batch.tensors)

    def predict(self, batch: Encoded, sums: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Run the ``Objective``, given each feature's sum of embeddings."""
        inputs = self._encoder.network_inputs(batch.dense, sums, batch.raw_dense, batch.ids)
        return self._objective(inputs, batch.labels, batch.weights)

    def forward(self, batch: Encoded, sums: Tensor) -> Forward:
        sums = sums.detach().requires_grad_()
        minimised, losses, _ = self._predict(batch, sums)
        return Forward(batch.rows, sums, minimised, losses)

    def backward(self, forward: Forward) -> Gradients:
        inputs = [forward.embeddings, *self._trained]
        embeddings, *dense = torch.autograd.grad(forward.minimised, inputs, allow_unused=True)
        if embeddings is None:
            embeddings = torch.zeros_like(forward.embeddings)
        return Gradients(Totals(forward.losses.sum(), dense), forward.rows, embeddings)

    def finish(self, totals: Totals) -> Tensor:
        """Give the dense weights their gradients, and return the loss."""
        for weight, gradient in zip(self._trained, totals.dense, strict=True):
            # The fused optimizer reads a gradient's memory as if it lay like the weight's.
            if (
                gradient is not None
                and not gradient.is_sparse
                and gradient.stride() != weight.stride()
            ):
                gradient = torch.empty_like(weight).copy_(gradient)
            weight.grad = gradient
        return totals.loss

    def table_parts(self, with_replicas: bool) -> list[TablePart]:
        return self.tables.parts()

    def tables_written(self) -> None:
        """Do nothing: every lookup reads the tables themselves, so there is no cache to empty."""
