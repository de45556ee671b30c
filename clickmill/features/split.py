"""Which rows are for training, validation and test."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import accumulate
from typing import Any, Self

import numpy as np

from clickmill.data.config import DataConfig
from clickmill.errors import UserError
from clickmill.hashing import uniform

SPLITS = ("train", "val", "test")
_DEFAULT_FRACTION = 0.1
_MOST_HELD_OUT = 5_000_000

#: An entry of the preprocess manifest, with the file's digest, rows, day and role.
File = Mapping[str, Any]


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

    def holds(self, digest: str, start: int, stop: int) -> bool | None:
        """Whether the set has all of these rows or none. None if that takes a look at each."""
        met = [(a, b) for a, b in self.ranges.get(digest, ()) if a < stop and start < b]
        if not met:
            return False
        whole = self.hashes == (0.0, 1.0) and met[0][0] <= start and stop <= met[0][1]
        return True if whole else None

    def without(self, other: "RowRule") -> Self:
        """A rule that shares no row with the other."""
        if max(self.hashes[0], other.hashes[0]) >= min(self.hashes[1], other.hashes[1]):
            return self
        ranges = {}
        for digest, left in self.ranges.items():
            for low, high in other.ranges.get(digest, ()):
                parts = (part for a, b in left for part in ([a, min(b, low)], [max(a, high), b]))
                left = [part for part in parts if part[0] < part[1]]
            if left:
                ranges[digest] = left
        return replace(self, ranges=ranges)

    def together_with(self, other: "RowRule") -> Self:
        """The rows of both. They must choose the same hashes."""
        ranges = dict(self.ranges)
        for digest, added in other.without(self).ranges.items():
            ranges[digest] = sorted([*ranges.get(digest, ()), *added])
        return replace(self, ranges=ranges)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        return cls(record["ranges"], tuple(record["hashes"]))


def split_rules(config: DataConfig, files: Sequence[File]) -> dict[str, RowRule]:
    """The rule of each split, given the files oldest first. A split may have files of its own."""
    data = [file for file in files if file.get("role", "data") == "data"]
    own = {name: [file for file in files if file.get("role") == name] for name in SPLITS[1:]}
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


def _time_edges(config: DataConfig, files: Sequence[File], shared: Sequence[str]) -> list[int]:
    # Where each day ends, in rows from the start.
    last_file = {file.get("day", n): n for n, file in enumerate(files)}
    ends = [*accumulate(file["rows"] for file in files)]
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


def _whole(files: Sequence[File]) -> dict[str, list[list[int]]]:
    return {file["digest"]: [[0, file["rows"]]] for file in files}


def _between(start: int, stop: int, files: Sequence[File]) -> RowRule:
    ranges, begin = {}, 0
    for file in files:
        first, last = max(start - begin, 0), min(stop - begin, file["rows"])
        if first < last:
            ranges[file["digest"]] = [[first, last]]
        begin += file["rows"]
    return RowRule(ranges)
