"""Batches of tensors on the rank's device, with labels and loss weights, read ahead of training."""

import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from clickmill.data.shards.reader_pool import pooled_rounds
from clickmill.data.shards.row_sets import RowSet
from clickmill.data.shards.sampler import Sampler, Steps
from clickmill.modeling.networks.position import bias_indices
from clickmill.modeling.training.ranks.world import World
from clickmill.schema.columns import Column, Schema
from clickmill.schema.rows import Rows
from clickmill.storage.store import Spec

T = TypeVar("T")
#: Batches go to a GPU together, up to about so many rows.
_UPLOAD_ROWS = 2**17
#: Up to this many rows for a rank, a thread has read them all before processes have started.
_LEAST_POOLED_ROWS = 2**22
_MOST_READERS = 8


@dataclass(frozen=True)
class Targets:
    """Gives labels and weights as ``[rows]``, or with several labels as ``[rows, labels]``."""

    schema: Schema
    #: By label: the weight in the loss of a row without a click, and of one with a click.
    factors: np.ndarray

    @classmethod
    def of(cls, spec: Spec) -> Self | None:
        """A run's targets, or None if it has one label, and all rows weigh the same.

        Weights get a mean of 1, so that their unit does not change the rates.
        Dropping non-clicks shifts the main label's logit by a constant, which ``Objective`` adds.
        No constant does that for another label, so there a non-click stands for the dropped ones.
        """
        features, config = spec.manifests.features, spec.recipe.train
        schema, window = features.schema, features.window
        if not schema.weight and len(schema.labels) == 1:
            return None
        others, kept = window.rows - window.clicks, config.keep_negatives
        logged = spec.recipe.data.logged_negatives
        mean = (window.clicks + others / logged) / (window.clicks + others * kept)
        standing_for = np.array([1 / (kept * logged), 1]) / mean
        factors = np.array([[1, 1], *[standing_for] * (len(schema.labels) - 1)])
        chosen = np.array([[config.label_weights.get(name, 1)] for name in schema.labels])
        return cls(schema, factors * chosen / features.mean_weight)

    def __call__(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        values, kinds = rows.by_label(self.schema), self.schema.label_kinds
        labels = np.column_stack([*values.values()])
        known = np.column_stack([kinds[name].is_known(own) for name, own in values.items()])
        weights = self.factors.T[rows.labels] * known
        if self.schema.weight:
            weights *= rows.extras[self.schema.weight.stored][:, None]
        if labels.shape[1] == 1:
            return labels[:, 0], weights[:, 0]
        return np.where(known, labels, 0), weights


@dataclass
class Batch:
    """The sampler's ``Rows`` as tensors of raw values. The model encodes them on the device."""

    dense: Tensor
    ids: Tensor
    #: These two are ``[rows]``, or with several labels ``[rows, labels]``.
    labels: Tensor
    #: Each row's share of the loss. Padding has none, so it changes no weight.
    weights: Tensor
    #: The index of each row's position bias. Only training batches with ``data.position`` have it.
    positions: Tensor | None = None

    @classmethod
    def of(
        cls,
        rows: Rows,
        shares: np.ndarray,
        targets: Targets | None = None,
        position: Column | None = None,
    ) -> Self:
        """A batch whose weights ``shares`` scales. Without ``targets``, there is one label."""
        labels, weights = targets(rows) if targets else (rows.labels, np.ones(1))
        weights = (weights.T * shares).T.astype(np.float32, order="C")
        arrays = [rows.dense, rows.ids, labels.astype(np.float32), weights]
        if position:
            arrays.append(bias_indices(rows.extras[position.stored]))
        return cls(*map(torch.from_numpy, arrays))

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        always = self.dense, self.ids, self.labels, self.weights
        return always if self.positions is None else (*always, self.positions)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch(*map(change, self.tensors))

    def split(self, count: int) -> list["Batch"]:
        """Split into so many runs of neighbouring rows, as views."""
        return [*map(Batch, *(tensor.tensor_split(count) for tensor in self.tensors))]

    def parts(self, count: int) -> list["Batch"]:
        """Micro-batches of every ``count``-th row, which do not depend on the number of ranks."""
        if count == 1:
            return [self]
        return [Batch(*(t[part::count] for t in self.tensors)) for part in range(count)]

    def uploaded(self, world: World) -> "Batch":
        """A copy on the rank's device. The calling thread waits for it, so that no step does."""
        if not world.streams:
            return self
        with torch.cuda.stream(world.streams.upload):
            batch = self.map(Tensor.pin_memory).to(world.device, non_blocking=True)
        world.streams.upload.synchronize()
        batch.record_stream(torch.cuda.default_stream(world.device))
        return batch

    def to(self, device: torch.device, non_blocking: bool = False) -> "Batch":
        return self.map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def record_stream(self, stream: torch.Stream) -> None:
        for tensor in self.tensors:
            tensor.record_stream(stream)


def training_batches(
    sampler: Sampler, start: int, stop: int, world: World, targets: Targets | None = None
) -> Iterator[Batch]:
    """The rank's batches for those steps, or with micro-batches their parts. Reading starts now."""
    if processes := _reader_processes(sampler, stop - start, world):
        rounds = pooled_rounds(sampler, start, stop, world.rank, world.size, processes)
    else:
        rounds = sampler.rounds(start, stop, world.rank, world.size)

    def batches_of(steps: Steps) -> list[Batch]:
        # Gradients are averaged over the ranks, so each row's weight makes up for their number.
        real = np.arange(steps.batch_size) < steps.real[:, None]
        shares = real * (world.size / steps.real_on_all_ranks[:, None])
        whole = Batch.of(steps.rows, shares.ravel(), targets, sampler.rows.shards.schema.position)
        batches = whole.uploaded(world).split(len(steps))
        return [part for batch in batches for part in batch.parts(sampler.micro_batches)]

    if world.cuda:
        count = max(_UPLOAD_ROWS // sampler.rows_per_rank(world.size), 1)
        rounds = (s.part(n, n + count) for s in rounds for n in range(0, len(s), count))
    return itertools.chain.from_iterable(_read_ahead(map(batches_of, rounds), world))


def _reader_processes(sampler: Sampler, steps: int, world: World) -> int:
    """How many processes read for this rank. A thread is enough for a CPU, or for few rows."""
    if not world.cuda or steps * sampler.rows_per_rank(world.size) <= _LEAST_POOLED_ROWS:
        return 0
    lanes = (len(sampler.lane_edges) - 1) // world.size
    return max(min(world.cores - 1, lanes, _MOST_READERS), 1)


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
            yield Batch.of(whole, np.arange(size) < len(real), targets).uploaded(world)

    return _read_ahead(padded(), world)


def _read_ahead(items: Iterator[T], world: World) -> Iterator[T]:
    """Produce the first item in a thread now, and each next one while the caller uses the last."""
    reader = ThreadPoolExecutor(1, initializer=world.select_device)

    def results(coming: Future[T | None]) -> Iterator[T]:
        with reader:
            while (item := coming.result()) is not None:
                coming = reader.submit(next, items, None)
                yield item

    return results(reader.submit(next, items, None))
