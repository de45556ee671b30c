"""Reading the rows of one split, in place in the shards."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import safetensors.numpy

from clickmill import storage
from clickmill.data.schema import Rows
from clickmill.data.shards import Shards, copy_rows
from clickmill.features.split import RowRule
from clickmill.hashing import uniform
from clickmill.store import read_manifest

COUNTS_FILE = "blocks.safetensors"
#: The training rows that are left after downsampling negatives.
SAMPLED = "sampled"

#: A block, and a half-open range among its selected rows.
Span = tuple[int, int, int]


@dataclass(frozen=True)
class Selection:
    rule: RowRule
    keep_negatives: float = 1.0
    seed: int = 0

    def mask(self, shards: Shards, block: int) -> np.ndarray:
        digest, positions = shards.origin(block)
        chosen = self.rule.contains(digest, positions)
        if self.keep_negatives < 1:
            kept = uniform(positions, "sample", self.seed, digest) < self.keep_negatives
            chosen &= kept | (shards.read(block)[shards.schema.label].to_numpy() == 1)
        return chosen


@dataclass(frozen=True)
class RowSet:
    shards: Shards
    selection: Selection
    #: The number of selected rows in each block, which is what makes seeking free.
    counts: np.ndarray

    @classmethod
    def open(cls, preprocess: str, features: str, split: str) -> Self:
        manifest = read_manifest(features)
        if split == SAMPLED:
            rule = RowRule.from_json(manifest["splits"]["train"])
            selection = Selection(rule, **manifest["sampling"])
        else:
            selection = Selection(RowRule.from_json(manifest["splits"][split]))
        counts = safetensors.numpy.load(storage.read_bytes(storage.join(features, COUNTS_FILE)))
        return cls(Shards(preprocess), selection, counts[split].astype(np.int64))

    @property
    def rows(self) -> int:
        return int(self.counts.sum())

    def share(self, rank: int, world_size: int) -> tuple[int, int]:
        """A rank's range, when ranks divide the rows in order."""
        return self.rows * rank // world_size, self.rows * (rank + 1) // world_size

    def read(self, spans: Sequence[Span]) -> Rows:
        """The spans' rows, one after the other."""
        rows = Rows.blank(self.shards.schema, sum(stop - start for _, start, stop in spans))
        self.scatter(spans, rows, np.arange(len(rows)))
        return rows

    def scatter(self, spans: Sequence[Span], into: Rows, targets: np.ndarray) -> None:
        """Put each of the spans' rows in its target place, or nowhere if that is negative."""
        done = 0
        for block, start, stop in spans:
            picks, own = np.arange(start, stop), targets[done : done + stop - start]
            if self.counts[block] < self.shards.block_rows[block]:
                picks = np.flatnonzero(self.selection.mask(self.shards, block))[start:stop]
            wanted = own >= 0
            copy_rows(self.shards.read(block), self.shards.schema, picks[wanted], into, own[wanted])
            done += stop - start

    def batches(
        self, size: int, within: tuple[int, int] | None = None, exclude: RowRule | None = None
    ) -> Iterator[Rows]:
        """The rows in order, ``size`` at a time. Excluding rows makes batches smaller."""
        blocks = np.flatnonzero(self.counts)
        ends = np.cumsum(self.counts[blocks])
        first, last = within or (0, self.rows)
        stride = size * -(-32_768 // size)
        for start in range(first, last, stride):
            spans = locate(blocks, ends, start, min(start + stride, last))
            self.shards.prefetch(block for block, _, _ in spans)
            rows = self.read(spans)
            if exclude is not None:
                rows = rows[np.concatenate([~self._within(exclude, span) for span in spans])]
            for offset in range(0, len(rows), size):
                yield rows[offset : offset + size]

    def _within(self, rule: RowRule, span: Span) -> np.ndarray:
        block, start, stop = span
        inside = rule.contains(*self.shards.origin(block))
        return inside[self.selection.mask(self.shards, block)][start:stop]


def locate(blocks: np.ndarray, ends: np.ndarray, start: int, stop: int) -> list[Span]:
    """Where rows ``start`` to ``stop`` lie in a sequence of blocks that end at ``ends``."""
    spans = []
    for i in range(np.searchsorted(ends, start, "right"), np.searchsorted(ends, stop) + 1):
        begin = int(ends[i - 1]) if i else 0
        spans.append((int(blocks[i]), max(start - begin, 0), min(stop, int(ends[i])) - begin))
    return spans
