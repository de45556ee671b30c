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
from clickmill.data.shards.row_sets import RowSet, Span, locate
from clickmill.schema.rows import Rows

_MOST_PREFETCHED = 1024


@dataclass(frozen=True)
class Steps:
    """A rank's batches for consecutive steps, concatenated and all padded to one size."""

    rows: Rows
    #: For each step: the number of its rows that come before the padding.
    real: np.ndarray
    real_on_all_ranks: np.ndarray

    @property
    def batch_size(self) -> int:
        return len(self.rows) // len(self)

    def __len__(self) -> int:
        return len(self.real)

    def part(self, start: int, stop: int) -> "Steps":
        rows = self.rows[start * self.batch_size : stop * self.batch_size]
        return Steps(rows, self.real[start:stop], self.real_on_all_ranks[start:stop])


@dataclass(frozen=True)
class ShuffleWindow:
    """The steps that are shuffled and read together, of which ``start`` to ``stop`` are wanted."""

    epoch: int
    index: int
    steps: int
    start: int
    stop: int


@dataclass(frozen=True)
class Sampler:
    """Which rows each rank trains on at each step."""

    rows: RowSet
    batch_size: int
    seed: int
    shuffle: bool = True
    #: Ends each epoch early.
    most_steps: int | None = None
    #: A rank's part of a batch is padded to a multiple of this.
    micro_batches: int = 1
    window_rows: int = 8192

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
        return cls(rows, batch_size, recipe.seed, config.shuffle, steps, config.micro_batches)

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

    @property
    def lane_edges(self) -> np.ndarray:
        """Where each lane's stretch of the global batch begins, and where the last one ends."""
        size = self.batch_size
        count = min(max(size // 32, 16), 256, size) if self.shuffle else 1
        return size * np.arange(count + 1) // count

    @property
    def window_steps(self) -> int:
        """The steps that one window of each lane supplies."""
        return max(self.window_rows // int(np.diff(self.lane_edges).max()), 1)

    def windows(self, start: int, stop: int) -> Iterator[ShuffleWindow]:
        """The windows that hold the steps from ``start`` to ``stop``."""
        per_epoch, each = self.steps_per_epoch, self.window_steps
        for epoch in range(start // per_epoch, -(-stop // per_epoch)):
            first = max(start - epoch * per_epoch, 0)
            last = min(stop - epoch * per_epoch, per_epoch)
            for index in range(first // each, -(-last // each)):
                base = index * each
                steps = min(each, per_epoch - base)
                low, high = max(first - base, 0), min(last - base, steps)
                yield ShuffleWindow(epoch, index, steps, low, high)

    def rounds(self, start: int, stop: int, rank: int, ranks: int) -> Iterator[Steps]:
        """A rank's batches for the steps from ``start`` to ``stop``, one window at a time."""
        reader = WindowReader(self, rank, ranks)
        for window in self.windows(start, stop):
            rows = Rows.blank(self.rows.shards.schema, window.steps * self.rows_per_rank(ranks))
            reader.fill(window, rows)
            yield reader.steps(window, rows)


class WindowReader:
    """Reads a rank's rows of a window. Several readers can share that work, by lanes."""

    def __init__(
        self, sampler: Sampler, rank: int, ranks: int, reader: int = 0, readers: int = 1
    ) -> None:
        self._sampler, self._local = sampler, sampler.rows_per_rank(ranks)
        self._low = rank * self._local
        self._high = min(self._low + self._local, sampler.batch_size)
        edges = sampler.lane_edges
        lanes = np.flatnonzero((edges[:-1] < self._high) & (edges[1:] > self._low))
        self._own = np.array_split(lanes, readers)[reader].tolist()
        self._lanes: _Lanes | None = None

    def fill(self, window: ShuffleWindow, rows: Rows) -> None:
        """Copy this reader's lanes of the window into ``rows``. Padding is left as it is."""
        if self._lanes is None or self._lanes.epoch != window.epoch:
            self._lanes = _Lanes(self._sampler, window.epoch)
        order, shards, lanes = self._lanes, self._sampler.rows.shards, self._own
        found = {lane: spans for lane in lanes if (spans := order.spans(lane, window.index))}
        # A lane ends in the block that the next one starts in. Keeping it saves a second fetch.
        last_blocks = order.blocks[np.searchsorted(order.ends, order.starts[1:][lanes])]
        needed = [*(block for spans in found.values() for block, _, _ in spans), *last_blocks]
        if at_once := len(needed) <= _MOST_PREFETCHED:
            shards.prefetch(needed)
        for lane, spans in found.items():
            if not at_once:  # With few rows kept from each block, windows span many.
                shards.prefetch(block for block, _, _ in spans)
            # Where the window's rows go, by step and place in the lane. -1: to other ranks.
            places = np.arange(order.edges[lane], order.edges[lane + 1])
            mine = (self._low <= places) & (places < self._high)
            targets = np.full((order.steps, len(places)), -1)
            firsts = np.arange(window.steps)[:, None] * self._local
            targets[: window.steps, mine] = firsts + (places[mine] - self._low)
            count = sum(stop - start for _, start, stop in spans)
            shuffle = order.permutation(count, "window", lane, window.index)
            self._sampler.rows.scatter(spans, rows, targets.ravel()[shuffle])

    def steps(self, window: ShuffleWindow, rows: Rows) -> Steps:
        """The wanted steps of a window that every reader has filled."""
        sampler, size = self._sampler, self._sampler.batch_size
        numbers = window.index * sampler.window_steps + np.arange(window.steps)
        totals = np.minimum(sampler.rows.rows - numbers * size, size)
        real = np.maximum(np.minimum(totals, self._high) - self._low, 0)
        return Steps(rows, real, totals).part(window.start, window.stop)


class _Lanes:
    """One epoch's order of the blocks, and each lane's stretch of it."""

    def __init__(self, sampler: Sampler, epoch: int) -> None:
        self.sampler, self.epoch = sampler, epoch
        blocks = np.flatnonzero(sampler.rows.counts)
        self.blocks = blocks[self.permutation(len(blocks), "blocks")]
        self.ends = np.cumsum(sampler.rows.counts[self.blocks])

        self.edges, self.steps = sampler.lane_edges, sampler.window_steps
        widths = np.diff(self.edges)
        full_steps, leftover = divmod(sampler.rows.rows, sampler.batch_size)
        lengths = full_steps * widths + np.clip(leftover - self.edges[:-1], 0, widths)
        self.starts = np.concatenate([[0], np.cumsum(lengths)])

    def permutation(self, length: int, what: str, *place: int) -> np.ndarray:
        if not self.sampler.shuffle:
            return np.arange(length)
        return permutation(length, what, self.sampler.seed, self.epoch, *place)

    def spans(self, lane: int, index: int) -> list[Span]:
        rows = self.steps * (self.edges[lane + 1] - self.edges[lane])
        start = int(self.starts[lane] + index * rows)
        stop = int(min(start + rows, self.starts[lane + 1]))
        return locate(self.blocks, self.ends, start, stop) if start < stop else []
