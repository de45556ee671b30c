"""The local back end's step on a GPU: one CUDA graph from raw values to updated tables."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Generic, TypeVar

import torch
from torch import Tensor

from clickmill.config.train import TrainConfig
from clickmill.modeling.features.encoder import Encoder
from clickmill.modeling.networks.network import Objective
from clickmill.modeling.training.batches import Batch
from clickmill.modeling.training.local.local_model import (
    SPARE_ROWS,
    Encoded,
    LocalModel,
    LocalTables,
    Totals,
    most_distinct_rows,
)
from clickmill.modeling.training.plan import TrainingPlan
from clickmill.modeling.training.ranks.world import World

T = TypeVar("T")
#: Eager calls before the capture. They compile, tune and allocate, which a capture must not do.
WARM_UP_CALLS = 3


class GpuBackend(LocalModel):
    """The local ``Backend`` on a GPU. Every shape is fixed, and no call waits for the device."""

    def __init__(
        self, encoder: Encoder, objective: Objective, plan: TrainingPlan, world: World
    ) -> None:
        super().__init__(encoder, objective, plan, world.device)
        self._update = StaticUpdate(self.tables, plan.config, plan.table_epsilon, plan.compiled)
        #: A tensor, because a CUDA graph would freeze a Python number at its captured value.
        self._lr = torch.zeros((), device=world.device)
        self._embed: Callable[[Batch, torch.dtype], tuple[Encoded, Tensor]] = self.embed
        if plan.compiled:
            self._embed = torch.compile(self.embed, dynamic=False)
            self._predict = torch.compile(self.predict, dynamic=False)
        self._run: Callable[[Sequence[Batch]], Totals] = self._step
        # A custom model may branch or keep state in Python, which a graph replay would skip.
        if world.streams and plan.recipe.model.kind != "custom" and plan.config.compile != "never":
            self._run = Replay(self._step, world.streams.graph)

    def train(self, batches: Iterator[Batch], table_lr: float) -> Tensor:
        self._lr.fill_(table_lr)
        totals = self._run([next(batches) for _ in range(self._plan.config.micro_batches)])
        return self.finish(totals).clone()

    def score(self, batches: Iterator[Batch]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        for batch in batches:
            yield batch.labels, self.predict(*self.embed(batch, torch.float32))[2], batch.weights

    def embed(self, batch: Batch, dtype: torch.dtype) -> tuple[Encoded, Tensor]:
        """Encode the batch, and look up each bag's sum of embeddings."""
        encoded = self.encode(batch)
        return encoded, self.tables.look_up(encoded.rows).to(dtype)

    def _step(self, batches: Sequence[Batch]) -> Totals:
        return reduce(Totals.plus, map(self._learn, batches))

    def _learn(self, batch: Batch) -> Totals:
        backward = self.forward(*self._embed(batch, self._dtype))
        gradients = backward()
        self._update(gradients.rows, gradients.embeddings, self._lr)
        return gradients.totals


class StaticUpdate:
    """Applies SGD, Adagrad or row-wise Adagrad to the tables, in operations of fixed shapes.

    The number of distinct rows in a batch depends on the data. So the lookups are sorted, each run
    of equal rows gets a slot for its gradient, and the slots left over point at spare rows.
    """

    def __init__(
        self, tables: LocalTables, config: TrainConfig, epsilon: float, compiled: bool
    ) -> None:
        self._tables, self._optimizer, self._epsilon = tables, config.table_optimizer, epsilon
        self._new = torch.compile(self._new_values, dynamic=False) if compiled else self._new_values

    @torch.no_grad()
    def __call__(self, rows: Tensor, gradient: Tensor, lr: Tensor) -> None:
        """Update ``rows``, given the pooled embeddings' gradient. ``lr`` is on the device."""
        updated, slots = self._slots(rows)
        # The writes stay outside the compiled code. To tune a kernel, the compiler first copies
        # whatever it writes to, which here would be all tables.
        values = self._new(updated, slots, gradient, lr)
        for target, new in zip((self._tables.weights, self._tables.sums), values, strict=False):
            target.index_copy_(0, updated, new)

    def _new_values(
        self, updated: Tensor, slots: Tensor, gradient: Tensor, lr: Tensor
    ) -> list[Tensor]:
        """Compute each slot's new weights and, for Adagrad, its new sums of squared gradients."""
        tables = self._tables
        if tables.has_lists:
            gradient = gradient.index_select(1, tables.slot_bags)
        totals = tables.weights.new_zeros(len(updated), tables.dim)
        # Add in the batch's order. If sorted, a frequent row's atomic additions would collide.
        totals.index_add_(0, slots, gradient.reshape(-1, tables.dim).float())
        weights = tables.weights.index_select(0, updated)
        if self._optimizer == "sgd":
            return [weights - lr * totals]
        squares = totals.square()
        if self._optimizer == "rowwise_adagrad":
            squares = squares.sum(dim=1, keepdim=True) / tables.divisor
        sums = tables.sums.index_select(0, updated) + squares
        return [weights - lr / (sums.sqrt() + self._epsilon) * totals, sums]

    def _slots(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the row that each slot updates, and the slot of each lookup's gradient."""
        tables, lookups = self._tables, rows.flatten()
        numbers = torch.arange(len(lookups), device=rows.device)
        spare = tables.starts[-1] + numbers % SPARE_ROWS
        count = most_distinct_rows(tables.specs, len(rows))
        if tables.has_lists:
            lookups, count = torch.where(lookups < 0, spare, lookups), count + SPARE_ROWS
        ordered, order = lookups.sort()
        runs = (ordered != torch.cat([ordered[:1], ordered[:-1]])).cumsum(0)
        return spare[:count].index_copy(0, runs, ordered), numbers.index_copy(0, order, runs)


class Replay(Generic[T]):
    """Runs ``work`` as a CUDA graph. Each call overwrites the tensors that the last returned.

    ``work`` must queue the same operations each time, and never wait for the device.
    """

    def __init__(self, work: Callable[[Sequence[Batch]], T], stream: torch.cuda.Stream) -> None:
        self._work, self._stream, self._calls = work, stream, 0
        self._inputs: list[Batch] = []
        self._recorded: tuple[torch.cuda.CUDAGraph, T] | None = None

    def __call__(self, batches: Sequence[Batch]) -> T:
        # A graph reads the addresses that it was captured with, so copy the batches there.
        self._inputs = self._inputs or [b.map(lambda t: t.new_empty(t.shape)) for b in batches]
        for static, batch in zip(self._inputs, batches, strict=True):
            for target, source in zip(static.tensors, batch.tensors, strict=True):
                target.copy_(source)
        self._calls += 1
        if self._calls <= WARM_UP_CALLS:
            return self._warm_up()
        graph, result = self._recorded = self._recorded or self._record()
        graph.replay()
        return result

    def _warm_up(self) -> T:
        """Run the work eagerly on the capture's stream, so that cuBLAS allocates for it."""
        current = torch.cuda.current_stream()
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            result = self._work(self._inputs)
        current.wait_stream(self._stream)
        return result

    def _record(self) -> tuple[torch.cuda.CUDAGraph, T]:
        """Capture the work without running it. Other threads may use the GPU meanwhile."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            return graph, self._work(self._inputs)
