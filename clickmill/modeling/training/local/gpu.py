"""The local back end's step on a GPU: one CUDA graph from raw values to updated tables."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce

import torch
from torch import Tensor

from clickmill.config.model import ModelConfig
from clickmill.modeling.features.encoder import Encoder
from clickmill.modeling.training.batches import Batch
from clickmill.modeling.training.local.local_model import Encoded, LocalModel, Totals
from clickmill.modeling.training.local.replay import Replay
from clickmill.modeling.training.local.static_update import StaticUpdate
from clickmill.modeling.training.objective import Objective
from clickmill.modeling.training.plan import TrainingPlan
from clickmill.modeling.training.ranks.world import World
from clickmill.schema.table_specs import TableSpec


class GpuBackend(LocalModel):
    """The local ``Backend`` on a GPU. Every shape is fixed, and no call waits for the device."""

    def __init__(
        self,
        model: ModelConfig,
        tables: Sequence[TableSpec],
        encoder: Encoder,
        objective: Objective,
        plan: TrainingPlan,
        world: World,
    ) -> None:
        super().__init__(tables, encoder, objective, plan, world.device)
        self._update = StaticUpdate(self.tables, plan.config, plan.table_epsilon, plan.compiled)
        #: A tensor, because a CUDA graph would freeze a Python number at its captured value.
        self._lr = torch.zeros((), device=world.device)
        self._embed: Callable[[Batch, torch.dtype], tuple[Encoded, Tensor]] = self.embed
        if plan.compiled:
            self._embed = torch.compile(self.embed, dynamic=False)
            self._predict = torch.compile(self.predict, dynamic=False)
        self._run: Callable[[Sequence[Batch]], Totals] = self._step
        # A custom model may branch or keep state in Python, which a graph replay would skip.
        if world.streams and model.kind != "custom" and plan.config.compile != "never":
            self._run = Replay(self._step, world.streams.graph)

    def train(self, batches: Iterator[Batch], table_lr: float) -> Tensor:
        self._lr.fill_(table_lr)
        totals = self._run([next(batches) for _ in range(self._plan.config.micro_batches)])
        return self.finish(totals).clone()

    def score(self, batches: Iterator[Batch]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        for batch in batches:
            yield batch.labels, self.predict(*self.embed(batch, torch.float32))[2], batch.weights

    def embed(self, batch: Batch, dtype: torch.dtype) -> tuple[Encoded, Tensor]:
        """Encode the batch, and look up each feature's sum of embeddings."""
        encoded = self.encode(batch)
        return encoded, self.tables.look_up(encoded.rows).to(dtype)

    def _step(self, batches: Sequence[Batch]) -> Totals:
        return reduce(Totals.plus, map(self._learn, batches))

    def _learn(self, batch: Batch) -> Totals:
        gradients = self.backward(self.forward(*self._embed(batch, self._dtype)))
        self._update(gradients.rows, gradients.embeddings, self._lr)
        return gradients.totals
