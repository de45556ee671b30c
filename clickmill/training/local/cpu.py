"""The local step on a CPU: two threads, each of which takes half of the batch and of the tables.

Splitting the batch, and not each operation, lets the threads meet twice a step. They then wait
asleep, so another job on the same cores loses nothing to them.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce
from typing import TypeVar

import torch
from torch import Tensor

from clickmill.config.model import ModelConfig
from clickmill.core.schema import TableSpec
from clickmill.features.encoder import Encoder
from clickmill.training.batches import Batch
from clickmill.training.local.cpu_update import CpuUpdate
from clickmill.training.local.model import Gradients, LocalModel, Totals
from clickmill.training.objective import Objective
from clickmill.training.plan import TrainingPlan
from clickmill.training.world import World

T = TypeVar("T")


class CpuBackend(LocalModel):
    """The local ``Backend`` on a CPU. Its result does not depend on which thread is quicker."""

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
        # A model of the user's own may keep state, which two threads would both change.
        rows = plan.batch_size // plan.config.micro_batches
        self._parts = 1 if model.kind == "custom" else max(min(world.cores, rows, 2), 1)
        self._draws = model.dropout > 0
        threads = world.cores // self._parts
        torch.set_num_threads(threads)
        self._second = ThreadPoolExecutor(1, "step", torch.set_num_threads, (threads,))
        self._update = CpuUpdate(self.tables, plan.table_epsilon, self._parts)
        #: The compiler runs within the first pass, and on one thread at a time.
        self._compiling = plan.compiled
        if plan.compiled:
            # Unlike the Python wrapper, the C++ one runs without the GIL.
            options = {"cpp_wrapper": self._parts > 1}
            self._predict = torch.compile(self.predict, dynamic=False, options=options)

    def train(self, batches: Iterator[Batch], table_lr: float) -> Tensor:
        batches = itertools.islice(batches, self._plan.config.micro_batches)
        return self.finish(reduce(Totals.plus, (self._learn(b, table_lr) for b in batches)))

    def score(self, batches: Iterator[Batch]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        for batch in batches:
            logits = self._together([partial(self.logits, b) for b in batch.split(self._parts)])
            yield batch.labels, torch.cat(logits), batch.weights

    def _learn(self, batch: Batch, table_lr: float) -> Totals:
        halves = self._gradients(batch)
        self._together(self._update.calls(halves, table_lr))
        return reduce(Totals.plus, (half.totals for half in halves))

    def _gradients(self, batch: Batch) -> list[Gradients]:
        def of(rows: Batch) -> Gradients:
            return self.backward(self.forward(rows))

        halves = batch.split(self._parts)
        if self._compiling:
            self._compiling = False
            return [*map(of, halves)]
        calls = [partial(of, half) for half in halves]
        if self._draws:
            # Dropout draws from one generator, so the forward passes take turns.
            calls[0] = partial(self.backward, self.forward(halves[0]))
        return self._together(calls)

    def _together(self, calls: Sequence[Callable[[], T]]) -> list[T]:
        """Run the first call on this thread, and a second one beside it."""
        beside = [self._second.submit(call) for call in calls[1:]]
        return [calls[0](), *(future.result() for future in beside)]
