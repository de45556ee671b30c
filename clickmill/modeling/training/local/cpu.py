"""The local back end's step on a CPU, run by two threads that synchronise twice.

Each runs forward and backward on half of the batch. Then one updates the tables, while the other
steps the dense layers. OpenMP's threads synchronise after every operation and must spin. These two
can sleep while they wait, so they do not slow another job on the same cores.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial, reduce
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from clickmill.core.resources import keep_freed_memory
from clickmill.modeling.checkpoints.tensors import TablePart
from clickmill.modeling.features.encoder import Encoder
from clickmill.modeling.networks.network import Objective
from clickmill.modeling.training.batches import Batch
from clickmill.modeling.training.local.kernels import Kernels
from clickmill.modeling.training.local.local_model import Encoded, Gradients, LocalModel, Totals
from clickmill.modeling.training.plan import TrainingPlan
from clickmill.modeling.training.ranks.world import World

#: A thread encodes about this many rows per call, at half the cost of one call per batch.
_ENCODED_ROWS = 8192


class CpuBackend(LocalModel):
    """The local ``Backend`` on a CPU. Its result does not depend on which thread is quicker."""

    def __init__(
        self, encoder: Encoder, objective: Objective, plan: TrainingPlan, world: World
    ) -> None:
        super().__init__(encoder, objective, plan, world.device)
        # A custom model may keep state, which two threads would both change.
        rows = plan.sampler.rows_per_rank(1) // plan.config.micro_batches
        self._parts = 1 if plan.recipe.model.kind == "custom" else min(world.cores, rows, 2)
        self._has_dropout = plan.recipe.model.dropout > 0
        threads = world.cores // self._parts
        torch.set_num_threads(threads)
        keep_freed_memory()
        self._helper = ThreadPoolExecutor(1, "step", torch.set_num_threads, (threads,))
        self._kernels = Kernels(self.tables, plan.table_epsilon)
        #: The tables' latest update, perhaps still running. Wait for its results before reading.
        self._update = _SharedCalls([], None)
        self._encoded: deque[Encoded] = deque()
        self._encoded_at_once = max(_ENCODED_ROWS // rows, 1)
        #: True until the first pass, which compiles and so must run on one thread at a time.
        self._compiling = plan.compiled
        if plan.compiled:
            # The C++ wrapper runs without the GIL, and torch's own random numbers are quicker here.
            options: dict[str, Any] = {"cpp_wrapper": self._parts > 1, "fallback_random": True}
            self._predict = torch.compile(self.predict, dynamic=False, options=options)

    def train(self, batches: Iterator[Batch], table_lr: float) -> Tensor:
        totals = []
        for _ in range(self._plan.config.micro_batches):
            if not self._encoded:
                self._encode_ahead(batches)
            halves = self._gradients(self._encoded.popleft())
            self._update = self._start(self._kernels.updates(halves, table_lr))
            totals += [half.totals for half in halves]
        return self.finish(reduce(Totals.plus, totals))

    def score(self, batches: Iterator[Batch]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        @torch.no_grad()
        def logits(batch: Batch) -> Tensor:
            encoded = self.encode(batch)
            return self.predict(encoded, self._kernels.look_up(encoded.rows, torch.float32))[2]

        self._update.results()
        for batch in batches:
            halves = self._start([partial(logits, half) for half in batch.split(self._parts)])
            yield batch.labels, torch.cat(halves.results()), batch.weights

    def table_parts(self, with_replicas: bool) -> list[TablePart]:
        self._update.results()
        return super().table_parts(with_replicas)

    def _encode_ahead(self, batches: Iterator[Batch]) -> None:
        def encode(group: list[Batch]) -> list[Encoded]:
            whole = Batch(*map(torch.cat, zip(*(batch.tensors for batch in group), strict=True)))
            return self.encode(whole).split(len(group))

        groups = ([*islice(batches, self._encoded_at_once)] for _ in range(self._parts))
        for encoded in self._start([partial(encode, group) for group in groups if group]).results():
            self._encoded += encoded

    def _gradients(self, batch: Encoded) -> list[Gradients]:
        def forward(half: Encoded) -> Callable[[], Gradients]:
            # A matrix product's rounding may depend on where in memory its input begins.
            half = half._replace(dense=half.dense.clone())
            return self.forward(half, self._kernels.look_up(half.rows, self._dtype))

        def both_passes(half: Encoded) -> Gradients:
            backward = forward(half)
            return backward()

        halves = batch.split(self._parts)
        self._update.results()
        if self._compiling:
            self._compiling = False
            return [*map(both_passes, halves)]
        calls: list[Callable[[], Gradients]] = [partial(both_passes, half) for half in halves]
        if self._has_dropout:
            # Dropout draws from one generator, so the forward passes take turns.
            calls[0] = forward(halves[0])
        return self._start(calls).results()

    def _start(self, calls: Sequence[Callable[[], Any]]) -> "_SharedCalls":
        return _SharedCalls(calls, self._helper if self._parts > 1 else None)


class _SharedCalls:
    """Calls that the helper thread starts at once. The caller joins in at ``results()``."""

    def __init__(self, calls: Sequence[Callable[[], Any]], helper: Executor | None) -> None:
        self._results, self._waiting = [None] * len(calls), enumerate(calls)
        self._future = helper and helper.submit(self._work)

    def results(self) -> list[Any]:
        self._work()
        if self._future and not self._future.cancel():
            self._future.result()
        return self._results

    def _work(self) -> None:
        for number, call in self._waiting:
            self._results[number] = call()
