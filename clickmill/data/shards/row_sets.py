"""A split's rows, counted and read in place in the shards."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import safetensors.numpy

from clickmill import storage
from clickmill.core.events import Events
from clickmill.core.hashing import uniform
from clickmill.core.workers import executor
from clickmill.data.shards.blocks import Shards, copy_rows
from clickmill.schema.rows import Rows
from clickmill.schema.rules import RowRule
from clickmill.storage.store import Manifests

#: The training rows that are left after downsampling negatives.
SAMPLED = "sampled"
COUNTS_FILE = "blocks.safetensors"
#: A sample reads about one block in each of at most this many equal strata of its split.
_MOST_STRATA = 1024
_BLOCKS_AT_ONCE = 256
#: A block, and a half-open range among its selected rows.
Span = tuple[int, int, int]


@dataclass(frozen=True)
class Selection:
    """The rows of a rule, with only a share of the negatives kept."""

    rule: RowRule
    keep_negatives: float = 1.0
    seed: int = 0

    def mask(self, shards: Shards, block: int) -> np.ndarray:
        """A mask of the block's selected rows."""
        chosen = shards.inside(self.rule, block)
        if self.keep_negatives < 1:
            digest, positions = shards.origin(block)
            kept = uniform(positions, "sample", self.seed, digest) < self.keep_negatives
            chosen &= kept | (shards.column(block, shards.schema.label) == 1)
        return chosen

    def read(
        self, shards: Shards, blocks: Iterable[int]
    ) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
        """Read each of these blocks, and yield it with the indices of its selected rows."""
        for block in shards.walk(blocks):
            yield shards.read(block), np.flatnonzero(self.mask(shards, block))

    def within(self, shards: Shards) -> Self:
        """The selection cut down to the files of these shards, which is cheap to send."""
        return replace(self, rule=self.rule.of_files(shard.digest for shard in shards.shard_of))


@dataclass(frozen=True)
class RowSet:
    """A split's rows, read in place."""

    shards: Shards
    selection: Selection
    #: The number of selected rows in each block, which is what makes seeking free.
    counts: np.ndarray
    #: Rows that ``without`` has taken out of the selection.
    excluded: tuple[RowRule, ...] = ()
    #: If this is a sample: the number of rows that it was drawn from.
    drawn_from: int | None = None

    @classmethod
    def of(cls, manifests: Manifests, split: str) -> Self:
        """The rows of one of a run's ``SPLITS``, or of ``SAMPLED``."""
        features = manifests.features
        if split == SAMPLED:
            selection = Selection(features.splits["train"], **features.sampling)
        else:
            selection = Selection(features.splits[split])
        stored = storage.read_checked(storage.join(manifests.folders["features"], COUNTS_FILE))
        counts = safetensors.numpy.load(stored)[split].astype(np.int64)
        # The features' schema also knows the segments' frequent values.
        return cls(replace(Shards.of(manifests), schema=features.schema), selection, counts)

    @classmethod
    def open(cls, preprocess: str, features: str, split: str) -> Self:
        """As ``of``, given the folders of the two outputs."""
        return cls.of(Manifests({"preprocess": preprocess, "features": features}), split)

    @cached_property
    def rows(self) -> int:
        return int(self.counts.sum())

    def without_features(self) -> Self:
        """The same rows, with only the columns that metrics need."""
        schema = self.shards.schema
        lean = replace(schema, columns=(schema.columns[0], *schema.extras))
        return replace(self, shards=replace(self.shards, schema=lean))

    def share(self, rank: int, world_size: int) -> tuple[int, int]:
        """A rank's range of rows, when the ranks divide the set in order."""
        return self.rows * rank // world_size, self.rows * (rank + 1) // world_size

    def without(self, rule: RowRule) -> Self:
        """The rows that are not in the rule. Call this before ``sample``."""
        if not self.selection.rule.within(rule).ranges:
            return self
        left = replace(self, counts=self.counts.copy(), excluded=(*self.excluded, rule))
        for block in np.flatnonzero(self.counts).tolist():
            held = self.shards.held_by(rule, block)
            if held is not False:
                left.counts[block] = 0 if held else len(left._picks(block))
        return left

    def sample(self, size: int) -> Self:
        """A stratified sample of ``size`` rows, or the whole set if it is no larger.

        Every row has the same chance, and the same set always gives the same sample. Stored scores
        belong to these rows, so the choice can never change.
        """
        if self.rows <= size:
            return self
        # A run at a random place in each stratum, which wraps around its end, says how many rows
        # each block gives. `_picks` draws that many from the whole block.
        strata = min(-(-size // 32), _MOST_STRATA)
        before = size * np.arange(strata + 1) // strata
        edges = before + (self.rows - size) * np.arange(strata + 1) // strata
        offsets = (uniform(np.arange(strata), "strata") * np.diff(edges)).astype(np.int64)
        ends = np.cumsum(self.counts)
        at = np.searchsorted(edges[1:], ends)
        within, run, offset = ends - edges[at], np.diff(before)[at], offsets[at]
        wrapped = np.maximum(offset + run - np.diff(edges)[at], 0)
        taken = before[at] + np.clip(within - offset, 0, run) + np.minimum(within, wrapped)
        return replace(self, counts=np.diff(taken, prepend=0), drawn_from=self.rows)

    def scatter(self, spans: Sequence[Span], into: Rows, targets: np.ndarray) -> None:
        """Copy the spans' rows to ``into[targets]``. A negative target skips its row."""
        done = 0
        for block, start, stop in spans:
            picks, own = np.arange(start, stop), targets[done : done + stop - start]
            if self.counts[block] < self.shards.block_rows[block]:
                picks = self._picks(block)[start:stop]
            copy_rows(self.shards.read(block), self.shards.schema, picks, into, own)
            done += stop - start

    def batches(self, size: int, within: tuple[int, int] | None = None) -> Iterator[Rows]:
        """The rows in order, ``size`` at a time."""
        blocks = np.flatnonzero(self.counts)
        ends = np.cumsum(self.counts[blocks])
        first, last = within or (0, self.rows)
        stride = size * -(-32_768 // size)
        for start in range(first, last, stride):
            spans = locate(blocks, ends, start, min(start + stride, last))
            rows, done = Rows.blank(self.shards.schema, min(stride, last - start)), 0
            prefetched = self.shards.walk(block for block, _, _ in spans)
            for block, (_, low, high) in zip(prefetched, spans, strict=True):
                self.scatter([(block, low, high)], rows, np.arange(done, done + high - low))
                done += high - low
            for offset in range(0, len(rows), size):
                yield rows[offset : offset + size]

    def _picks(self, block: int) -> np.ndarray:
        """The indices of the set's rows in a block."""
        digest, positions = self.shards.origin(block)
        chosen = self.selection.mask(self.shards, block)
        for rule in self.excluded:
            chosen &= ~self.shards.inside(rule, block)
        picks = np.flatnonzero(chosen)
        if self.drawn_from is None:
            return picks
        draws, count = uniform(positions[picks], "drawn", digest), self.counts[block]
        return picks[np.sort(np.argpartition(draws, count - 1)[:count])]


def evenly_spaced(items: np.ndarray, most: int) -> np.ndarray:
    """At most ``most`` of the items, at equal distances from the first to the last."""
    return items[np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)]


def locate(blocks: np.ndarray, ends: np.ndarray, start: int, stop: int) -> list[Span]:
    """Where rows ``start`` to ``stop`` lie in a sequence of blocks that end at ``ends``."""
    spans = []
    for i in range(np.searchsorted(ends, start, "right"), np.searchsorted(ends, stop) + 1):
        begin = int(ends[i - 1]) if i else 0
        spans.append((int(blocks[i]), max(start - begin, 0), min(stop, int(ends[i])) - begin))
    return spans


@dataclass(frozen=True)
class Counted(RowSet):
    """A whole selection with its clicks, and its first and last time if it has any."""

    clicks: int = 0
    times: tuple[int, int] | None = None


def count_rows(
    shards: Shards, selections: Mapping[str, Selection], events: Events
) -> dict[str, Counted]:
    """Count all the selections in one pass, which reads only blocks that they reach."""
    parts = shards.parts(np.arange(len(shards)), _BLOCKS_AT_ONCE)
    own = [[selection.within(part) for selection in selections.values()] for part in parts]
    found, done, total = [], 0, int(shards.block_rows.sum())
    with executor() as pool:
        for part, counts in zip(parts, pool.map(_count_blocks, parts, own), strict=True):
            found.append(counts)
            done += int(part.block_rows.sum())
            events.progress("split", done, total)
    sets = {}
    for name, (rows, clicks, first, last) in zip(selections, np.dstack(found), strict=True):
        timed = shards.schema.clock and rows.any()
        times = (int(first[rows > 0].min()), int(last.max())) if timed else None
        sets[name] = Counted(shards, selections[name], rows, clicks=int(clicks.sum()), times=times)
    return sets


def _count_blocks(shards: Shards, selections: list[Selection]) -> np.ndarray:
    """[selections, 4, blocks]: rows, clicks, and the first and last time."""
    counts = np.zeros((len(selections), 4, len(shards)), np.int64)
    held = {b: [shards.held_by(each.rule, b) for each in selections] for b in range(len(shards))}
    reached = [block for block, answers in held.items() if {*answers} != {False}]
    for block in shards.walk(reached, all_columns=False):
        labels = shards.column(block, shards.schema.label)
        times = shards.times(block) if shards.schema.clock else None
        for own, selection, whole in zip(counts, selections, held[block], strict=True):
            if whole is False:
                continue
            every = whole and selection.keep_negatives == 1
            mask = slice(None) if every else selection.mask(shards, block)
            own[:2, block] = len(labels[mask]), np.count_nonzero(labels[mask])
            if times is not None and own[0, block]:
                own[2:, block] = times[mask].min(), times[mask].max()
    return counts
