"""Which rows are for training, validation and test."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from itertools import accumulate
from typing import Any, Self

import numpy as np

from clickmill.data.config import DataConfig
from clickmill.hashing import uniform

SPLITS = ("train", "val", "test")
_DEFAULT_FRACTION = 0.1
_MOST_HELD_OUT = 5_000_000


@dataclass(frozen=True)
class RowRule:
    """A set of rows, each known by its file's digest and its position there."""

    #: For each file, the half-open ranges of positions that are in the set.
    ranges: dict[str, list[list[int]]]
    #: Of those, only the rows whose hash lies in this part of [0, 1).
    hashes: tuple[float, float] = (0.0, 1.0)

    def contains(self, digest: str, positions: np.ndarray) -> np.ndarray:
        inside = np.zeros(len(positions), bool)
        for start, stop in self.ranges.get(digest, ()):
            inside |= (positions >= start) & (positions < stop)
        if self.hashes != (0.0, 1.0):
            # No seed here: models of any seed are compared on the same held-out rows.
            drawn = uniform(positions, "split", digest)
            inside &= (drawn >= self.hashes[0]) & (drawn < self.hashes[1])
        return inside

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        return cls(record["ranges"], tuple(record["hashes"]))


def split_rules(config: DataConfig, files: Mapping[str, int]) -> dict[str, RowRule]:
    """The rule of each split, given the rows of each file's digest, oldest first."""
    fractions = (config.val_fraction, config.test_fraction)
    if config.split == "random":
        val, test = (fraction or _DEFAULT_FRACTION for fraction in fractions)
        cuts = (0.0, 1 - test - val, 1 - test, 1.0)
        whole = {digest: [[0, rows]] for digest, rows in files.items()}
        return {name: RowRule(whole, (cuts[i], cuts[i + 1])) for i, name in enumerate(SPLITS)}

    total = sum(files.values())
    default = min(round(total * _DEFAULT_FRACTION), _MOST_HELD_OUT)
    if len(files) > 1:
        default = min(default, [*files.values()][-1] // 2)
    val, test = (round(total * fraction) if fraction else default for fraction in fractions)
    edges = (0, total - test - val, total - test, total)
    return {name: _between(edges[i], edges[i + 1], files) for i, name in enumerate(SPLITS)}


def _between(start: int, stop: int, files: Mapping[str, int]) -> RowRule:
    ranges = {}
    for (digest, rows), end in zip(files.items(), accumulate(files.values()), strict=True):
        first, last = max(start - (end - rows), 0), min(stop - (end - rows), rows)
        if first < last:
            ranges[digest] = [[first, last]]
    return RowRule(ranges)
