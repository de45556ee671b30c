"""Which rows are for training, validation and test, and reading them in place in the shards."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Self

import numpy as np
import safetensors.numpy

from clickmill import storage
from clickmill.config.data import DataConfig
from clickmill.core.errors import UserError
from clickmill.core.hashing import uniform
from clickmill.core.manifests import ParsedFile, RowRule
from clickmill.core.schema import Rows
from clickmill.dataset.shards import Shards, copy_rows
from clickmill.storage.store import Manifests

SPLITS = ("train", "val", "test")
#: The training rows that are left after downsampling negatives.
SAMPLED = "sampled"
COUNTS_FILE = "blocks.safetensors"
_DEFAULT_FRACTION = 0.1
_MOST_HELD_OUT = 5_000_000
#: A sample reads about one block in each of at most so many equal stretches of its split.
_MOST_STRATA = 1024
_MOST_HELD = 128

#: A block, and a half-open range among its selected rows.
Span = tuple[int, int, int]


def split_rules(config: DataConfig, files: Sequence[ParsedFile]) -> dict[str, RowRule]:
    """The rule of each split, given the files oldest first. A split may have files of its own."""
    data = [file for file in files if file.role == "data"]
    own = {name: [file for file in files if file.role == name] for name in SPLITS[1:]}
    shared = [name for name, its in own.items() if not its]
    if config.split == "random":
        shares = {name: getattr(config, f"{name}_fraction") or _DEFAULT_FRACTION for name in shared}
        val, test = shares.get("val", 0), shares.get("test", 0)
        cuts = (0.0, 1.0 - test - val, 1.0 - test, 1.0)
        rules = {s: RowRule(_whole(data), (cuts[i], cuts[i + 1])) for i, s in enumerate(SPLITS)}
    else:
        edges = _time_edges(config, data, shared)
        rules = {s: _between(edges[i], edges[i + 1], data) for i, s in enumerate(SPLITS)}
    rules |= {name: RowRule(_whole(its)) for name, its in own.items() if its}
    limits = {"val": config.max_val_rows, "test": config.max_test_rows}
    return rules | {name: _first(rules[name], most) for name, most in limits.items() if most}


def _time_edges(config: DataConfig, files: Sequence[ParsedFile], shared: list[str]) -> list[int]:
    # Where each day ends, in rows from the start.
    last_file = {file.day: n for n, file in enumerate(files)}
    ends = [*accumulate(file.rows for file in files)]
    day_edges = [0, *sorted(ends[n] for n in last_file.values())]
    total = day_edges[-1]
    if config.split == "last_day":
        if len(day_edges) < 3:
            raise UserError('data.split = "last_day" needs at least two days. Give more files.')
        return [0, day_edges[-2], total - (total - day_edges[-2]) // 2, total]
    default = min(round(total * _DEFAULT_FRACTION), _MOST_HELD_OUT)
    if len(day_edges) > 2:
        default = min(default, (total - day_edges[-2]) // 2)

    edges = [total]
    for name in ("test", "val"):
        days, fraction = getattr(config, f"{name}_days"), getattr(config, f"{name}_fraction")
        if name not in shared:
            start = edges[0]
        elif days:
            earlier = [edge for edge in day_edges if edge < edges[0]]
            if days >= len(earlier):
                raise UserError(
                    f"data.{name}_days = {days} leaves none of the {len(day_edges) - 1} day(s) for "
                    "training. Lower it, or give more data."
                )
            start = earlier[-days]
        else:
            start = max(edges[0] - (round(total * fraction) if fraction else default), 0)
        edges.insert(0, start)
    return [0, *edges]


def _first(rule: RowRule, rows: int) -> RowRule:
    ranges = {}
    for digest, ((start, stop),) in rule.ranges.items():
        if rows > 0:
            ranges[digest] = [[start, min(stop, start + rows)]]
        rows -= stop - start
    return RowRule(ranges)


def _whole(files: Sequence[ParsedFile]) -> dict[str, list[list[int]]]:
    return {file.digest: [[0, file.rows]] for file in files}


def _between(start: int, stop: int, files: Sequence[ParsedFile]) -> RowRule:
    ranges, begin = {}, 0
    for file in files:
        first, last = max(start - begin, 0), min(stop - begin, file.rows)
        if first < last:
            ranges[file.digest] = [[first, last]]
        begin += file.rows
    return RowRule(ranges)


@dataclass(frozen=True)
class Selection:
    """The rows of a rule, with only a share of the negatives kept."""

    rule: RowRule
    keep_negatives: float = 1.0
    seed: int = 0

    def mask(self, shards: Shards, block: int) -> np.ndarray:
        """Which of a block's rows are selected."""
        digest, positions = shards.origin(block)
        chosen = self.rule.contains(digest, positions)
        if self.keep_negatives < 1:
            kept = uniform(positions, "sample", self.seed, digest) < self.keep_negatives
            chosen &= kept | (shards.read(block)[shards.schema.label].to_numpy() == 1)
        return chosen

    def within(self, shards: Shards) -> Self:
        """The same for these shards, without the ranges of all other files."""
        own = {shard.digest: self.rule.ranges.get(shard.digest, []) for shard in shards.shard_of}
        return replace(self, rule=replace(self.rule, ranges=own))


@dataclass(frozen=True)
class RowSet:
    """A split's rows, read in place."""

    shards: Shards
    selection: Selection
    #: The number of selected rows in each block, which is what makes seeking free.
    counts: np.ndarray
    #: Selected rows that do not count.
    excluded: tuple[RowRule, ...] = ()
    #: If this is a sample: the number of rows that it was drawn from.
    drawn_from: int | None = None

    @classmethod
    def of(cls, manifests: Manifests, split: str) -> Self:
        """One of a run's ``SPLITS``, or ``SAMPLED``."""
        features = manifests.features
        if split == SAMPLED:
            selection = Selection(features.splits["train"], **features.sampling)
        else:
            selection = Selection(features.splits[split])
        stored = storage.read_bytes(storage.join(manifests.folders["features"], COUNTS_FILE))
        counts = safetensors.numpy.load(stored)[split].astype(np.int64)
        return cls(Shards.of(manifests), selection, counts)

    @classmethod
    def open(cls, preprocess: str, features: str, split: str) -> Self:
        """As ``of``, given the folders of the two outputs."""
        return cls.of(Manifests({"preprocess": preprocess, "features": features}), split)

    @cached_property
    def rows(self) -> int:
        return int(self.counts.sum())

    def share(self, rank: int, world_size: int) -> tuple[int, int]:
        """A rank's range, when ranks divide the rows in order."""
        return self.rows * rank // world_size, self.rows * (rank + 1) // world_size

    def without(self, rule: RowRule) -> Self:
        """The rows that are not in the rule. Call this before ``sample``."""
        if self.selection.rule.without(rule) == self.selection.rule:
            return self
        left = replace(self, counts=self.counts.copy(), excluded=(*self.excluded, rule))
        for block in np.flatnonzero(self.counts):
            digest, positions = self.shards.origin(block)
            held = rule.holds(digest, int(positions[0]), int(positions[-1]) + 1)
            if held is not False:
                left.counts[block] = 0 if held else len(left._picks(block))
        return left

    def sample(self, size: int) -> Self:
        """So many rows from all over the set, or the whole set if it has no more.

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
        """Put each of the spans' rows in its target place, or nowhere if that is negative."""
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
            # A sample takes few rows from each of many blocks, and remote ones are held whole.
            for some in (spans[n : n + _MOST_HELD] for n in range(0, len(spans), _MOST_HELD)):
                self.shards.prefetch(block for block, _, _ in some)
                self.scatter(some, rows, np.arange(done, len(rows)))
                done += sum(high - low for _, low, high in some)
            for offset in range(0, len(rows), size):
                yield rows[offset : offset + size]

    def _picks(self, block: int) -> np.ndarray:
        """The places of the set's rows in a block."""
        digest, positions = self.shards.origin(block)
        chosen = self.selection.mask(self.shards, block)
        for rule in self.excluded:
            chosen &= ~rule.contains(digest, positions)
        picks = np.flatnonzero(chosen)
        if self.drawn_from is None:
            return picks
        draws, count = uniform(positions[picks], "drawn", digest), self.counts[block]
        return picks[np.sort(np.argpartition(draws, count - 1)[:count])]


def locate(blocks: np.ndarray, ends: np.ndarray, start: int, stop: int) -> list[Span]:
    """Where rows ``start`` to ``stop`` lie in a sequence of blocks that end at ``ends``."""
    spans = []
    for i in range(np.searchsorted(ends, start, "right"), np.searchsorted(ends, stop) + 1):
        begin = int(ends[i - 1]) if i else 0
        spans.append((int(blocks[i]), max(start - begin, 0), min(stop, int(ends[i])) - begin))
    return spans
