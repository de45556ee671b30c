"""Batches as TorchRec's pipeline takes them, read ahead of training."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from clickmill.core.schema import Rows
from clickmill.dataset.row_sets import RowSet
from clickmill.dataset.sampler import Sampler
from clickmill.training.rec import Pipelineable
from clickmill.training.targets import Targets
from clickmill.training.world import World

T = TypeVar("T")


@dataclass
class Batch(Pipelineable):
    """The sampler's ``Rows`` as tensors of raw values. The model encodes them on the device."""

    dense: Tensor
    ids: Tensor
    #: These two are ``[rows]``, or with several labels ``[rows, labels]``.
    labels: Tensor
    #: Each row's share of the loss. Padding has none, so it changes no weight.
    weights: Tensor

    @classmethod
    def of(cls, rows: Rows, real: int, weight: float, targets: Targets | None = None) -> Self:
        """Without ``targets``, there is one label, and all rows weigh the same."""
        labels, weights = targets(rows) if targets else (rows.labels, np.ones(len(rows)))
        weights = (weights * weight).astype(np.float32)
        weights[real:] = 0
        arrays = (rows.dense, rows.ids, labels.astype(np.float32), weights)
        return cls(*map(torch.from_numpy, arrays))

    def ready_for(self, world: World) -> "Batch":
        """Only from one piece of pinned memory does a copy to a GPU leave the host free."""
        if not world.cuda:
            return self
        return Batch(*(tensor.contiguous().pin_memory() for tensor in vars(self).values()))

    def parts(self, count: int) -> list["Batch"]:
        """Every ``count``-th row, so that a row's part does not depend on the number of ranks."""
        return [Batch(*(t[part::count] for t in vars(self).values())) for part in range(count)]

    def to(self, device: torch.device, non_blocking: bool = False) -> "Batch":
        return Batch(*(t.to(device, non_blocking=non_blocking) for t in vars(self).values()))

    def record_stream(self, stream: torch.Stream) -> None:
        for tensor in vars(self).values():
            tensor.record_stream(stream)


def training_batches(
    sampler: Sampler, start: int, stop: int, world: World, targets: Targets | None = None
) -> Iterator[Batch]:
    count = sampler.micro_batches
    # Gradients are averaged over the ranks, so each row's weight makes up for their number.
    rounds = (
        [
            part.ready_for(world)
            for b in batches
            for whole in [Batch.of(b.rows, b.real, world.size / b.real_on_all_ranks, targets)]
            for part in whole.parts(count)
        ]
        for batches in sampler.rounds(start, stop, world.rank, world.size)
    )
    for batches in _read_ahead(rounds, world):
        yield from batches


def validation_batches(
    rows: RowSet, size: int, world: World, targets: Targets | None = None
) -> Iterator[Batch]:
    """The rank's share of the rows. Every rank gets equally many batches, all of one size."""
    blank = Rows.blank(rows.shards.schema, size)
    mine = rows.batches(size, rows.share(world.rank, world.size))

    def padded() -> Iterator[Batch]:
        for _ in range(-(-rows.rows // (world.size * size))):
            real = next(mine, blank[:0])
            whole = Rows.concatenate([real, blank[len(real) :]])
            yield Batch.of(whole, len(real), 1.0, targets).ready_for(world)

    return _read_ahead(padded(), world)


def _read_ahead(items: Iterator[T], world: World) -> Iterator[T]:
    """Produce the next item in a thread while the caller uses this one."""
    with ThreadPoolExecutor(1, initializer=world.select_device) as reader:
        coming = reader.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = reader.submit(next, items, None)
            yield item
