"""The order of the training rows: a function of the seed and the step, whatever the ranks.

An epoch shuffles the blocks and cuts that sequence into lanes. Each lane fills a fixed stretch of
every global batch, and is shuffled within windows. A rank takes a fixed stretch of the global
batch, so it reads only its own lanes, and any step can be found without reading earlier ones.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from clickmill.config.recipe import Recipe
from clickmill.core.errors import UserError
from clickmill.core.hashing import permutation
from clickmill.core.schema import Rows
from clickmill.dataset.row_sets import RowSet, Span, locate

WINDOW_ROWS = 8192
_MOST_PREFETCHED = 1024


@dataclass(frozen=True)
class LocalBatch:
    """A rank's part of a step, padded to the same size on every rank and step."""

    rows: Rows
    #: How many of the rows, the first ones, are no padding.
    real: int
    real_on_all_ranks: int


@dataclass(frozen=True)
class Sampler:
    """Which rows each rank trains on at each step."""

    rows: RowSet
    batch_size: int
    seed: int
    window_rows: int = WINDOW_ROWS
    shuffle: bool = True
    #: Ends each epoch early.
    most_steps: int | None = None
    #: A rank's part of a batch is padded to a multiple of this.
    micro_batches: int = 1

    @classmethod
    def of(cls, rows: RowSet, batch_size: int, recipe: Recipe) -> Self:
        """The sampler that a recipe asks for."""
        config, steps = recipe.train, recipe.train.max_steps_per_epoch
        if config.drop_last:
            if rows.rows < batch_size:
                raise UserError(
                    f"train.drop_last leaves nothing: a batch has {batch_size:,} rows, and there "
                    f"are {rows.rows:,}. Lower train.batch_size."
                )
            steps = min(rows.rows // batch_size, steps or rows.rows)
        return cls(
            rows, batch_size, recipe.seed, WINDOW_ROWS, config.shuffle, steps, config.micro_batches
        )

    @property
    def steps_per_epoch(self) -> int:
        return min(-(-self.rows.rows // self.batch_size), self.most_steps or self.rows.rows)

    @property
    def cut_short(self) -> bool:
        """Whether an epoch leaves out more than its last, short batch."""
        return self.steps_per_epoch < self.rows.rows // self.batch_size

    def rows_per_rank(self, ranks: int) -> int:
        """The size of a local batch, padding included."""
        return -(-self.batch_size // (ranks * self.micro_batches)) * self.micro_batches

    def rows_before(self, step: int) -> int:
        """How many rows all ranks have trained on before a step."""
        epoch, within = divmod(step, self.steps_per_epoch)
        per_epoch = min(self.rows.rows, self.steps_per_epoch * self.batch_size)
        return epoch * per_epoch + within * self.batch_size

    def rounds(self, start: int, stop: int, rank: int, ranks: int) -> Iterator[list[LocalBatch]]:
        """A rank's batches for the steps from ``start`` to ``stop``, one window at a time."""
        per_epoch = self.steps_per_epoch
        for epoch in range(start // per_epoch, -(-stop // per_epoch)):
            first = max(start - epoch * per_epoch, 0)
            last = min(stop - epoch * per_epoch, per_epoch)
            lanes = _Lanes(self, epoch)
            for index in range(first // lanes.steps, -(-last // lanes.steps)):
                base = index * lanes.steps
                yield lanes.read(index, rank, ranks)[max(first - base, 0) : last - base]


class _Lanes:
    def __init__(self, sampler: Sampler, epoch: int) -> None:
        self.sampler, self.epoch = sampler, epoch
        blocks = np.flatnonzero(sampler.rows.counts)
        self.blocks = blocks[self._permutation(len(blocks), "blocks")]
        self.ends = np.cumsum(sampler.rows.counts[self.blocks])

        size = sampler.batch_size
        count = min(max(size // 32, 16), 256, size) if sampler.shuffle else 1
        self.edges = size * np.arange(count + 1) // count
        widths = np.diff(self.edges)
        full_steps, leftover = divmod(sampler.rows.rows, size)
        lengths = full_steps * widths + np.clip(leftover - self.edges[:-1], 0, widths)
        self.starts = np.concatenate([[0], np.cumsum(lengths)])
        #: The steps that one window of each lane supplies.
        self.steps = max(sampler.window_rows // int(widths.max()), 1)

    def read(self, index: int, rank: int, ranks: int) -> list[LocalBatch]:
        sampler, size, shards = self.sampler, self.sampler.batch_size, self.sampler.rows.shards
        steps = min(self.steps, sampler.steps_per_epoch - index * self.steps)
        local = sampler.rows_per_rank(ranks)
        low, high = rank * local, min((rank + 1) * local, size)
        rows = Rows.blank(shards.schema, steps * local)

        lanes = np.flatnonzero((self.edges[:-1] < high) & (self.edges[1:] > low)).tolist()
        windows = {lane: spans for lane in lanes if (spans := self._window(lane, index))}
        # A lane ends in the block that the next one starts in. Keeping it saves a second fetch.
        last_blocks = self.blocks[np.searchsorted(self.ends, self.starts[1:][lanes])]
        needed = [*(block for spans in windows.values() for block, _, _ in spans), *last_blocks]
        if at_once := len(needed) <= _MOST_PREFETCHED:
            shards.prefetch(needed)
        for lane, spans in windows.items():
            if not at_once:  # With few rows kept from each block, windows span many.
                shards.prefetch(block for block, _, _ in spans)
            # Where the window's rows go, by step and place in the lane. -1: to other ranks.
            places = np.arange(self.edges[lane], self.edges[lane + 1])
            mine = (low <= places) & (places < high)
            targets = np.full((self.steps, len(places)), -1)
            targets[:steps, mine] = np.arange(steps)[:, None] * local + (places[mine] - low)
            count = sum(stop - start for _, start, stop in spans)
            shuffle = self._permutation(count, "window", lane, index)
            sampler.rows.scatter(spans, rows, targets.ravel()[shuffle])

        batches = []
        for number in range(steps):
            total = min(sampler.rows.rows - (index * self.steps + number) * size, size)
            real = max(min(total, high) - low, 0)
            batches.append(LocalBatch(rows[number * local : (number + 1) * local], real, total))
        return batches

    def _permutation(self, length: int, what: str, *place: int) -> np.ndarray:
        if not self.sampler.shuffle:
            return np.arange(length)
        return permutation(length, what, self.sampler.seed, self.epoch, *place)

    def _window(self, lane: int, index: int) -> list[Span]:
        rows = self.steps * (self.edges[lane + 1] - self.edges[lane])
        start = int(self.starts[lane] + index * rows)
        stop = int(min(start + rows, self.starts[lane + 1]))
        return locate(self.blocks, self.ends, start, stop) if start < stop else []
