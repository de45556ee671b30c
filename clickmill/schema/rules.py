"""Sets of rows, described by ranges, so that splits and the record of rows learnt stay small."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import numpy as np

from clickmill.core.hashing import uniform

#: Later than any time. Any reader of JSON holds it exactly.
END = 2**53
_ALL_HASHES = (0.0, 1.0)

#: Half-open ranges: ``[start, stop]`` of positions in a file, then perhaps ``since, until`` of
#: times, then perhaps ``low, high`` of hashes. What is left out sets no limit.
Box = list[Any]


@dataclass(frozen=True)
class DayRows:
    """Rows of one day, with the first and the last of their times."""

    rows: int
    clicks: int
    first: int
    last: int

    @classmethod
    def of(cls, times: np.ndarray, labels: np.ndarray) -> Self:
        return cls(len(times), int(np.count_nonzero(labels)), int(times.min()), int(times.max()))

    def __add__(self, other: Self) -> "DayRows":
        span = min(self.first, other.first), max(self.last, other.last)
        return DayRows(self.rows + other.rows, self.clicks + other.clicks, *span)


@dataclass(frozen=True)
class DayTally(DayRows):
    """A checksum of a day's rows, which depends on neither their files nor their order."""

    #: Sums, modulo 2**48, of a hash of each row's time, of its label, and of its features.
    times: int
    labels: int
    values: int
    #: A fingerprint of the features in ``values``. Empty if they were not always the same.
    columns: str

    def __add__(self, other: Self) -> "DayTally":
        return DayTally(
            **vars(super().__add__(other)),
            times=(self.times + other.times) % 2**48,
            labels=(self.labels + other.labels) % 2**48,
            values=(self.values + other.values) % 2**48,
            columns=self.columns if self.columns == other.columns else "",
        )


@dataclass(frozen=True)
class RowRule:
    """A set of rows, each known by its file's digest, its position there, and its time."""

    #: For each file, boxes that share no row.
    ranges: dict[str, list[Box]]
    #: Within the boxes, the set has only the rows whose hash lies in this part of [0, 1).
    hashes: tuple[float, float] = _ALL_HASHES
    #: For the rows that a model learnt, each day's tally, which recognises them in rewritten files.
    tallies: dict[str, DayTally] = field(default_factory=dict)
    #: For those rows too, each file's ``ParsedFile.kept`` if it has one. Positions depend on it.
    kept: dict[str, str] = field(default_factory=dict)

    def contains(
        self, digest: str, positions: np.ndarray, times: np.ndarray | None = None
    ) -> np.ndarray:
        """A mask of a file's rows that are in the set. Without ``times``, any time matches."""
        inside, drawn = np.zeros(len(positions), bool), None
        for start, stop, since, until, low, high in self._boxes(digest):
            own = (positions >= start) & (positions < stop)
            if times is not None:
                own &= (times >= since) & (times < until)
            if (low, high) != _ALL_HASHES:
                # No seed here: models of any seed are compared on the same held-out rows.
                drawn = uniform(positions, "split", digest) if drawn is None else drawn
                own &= (drawn >= low) & (drawn < high)
            inside |= own
        return inside

    def holds(
        self, digest: str, start: int, stop: int, times: tuple[int, int] | None = None
    ) -> bool | None:
        """True if the set has this whole range, False if none of it, None if it must be tested.

        ``times`` are a lower and an upper bound on the rows' times, both inclusive.
        """
        first, last = times or (0, END - 1)
        rows = [start, stop, first, last + 1, *_ALL_HASHES]
        met = [common for box in self._boxes(digest) if (common := _common(box, rows))]
        return (True if rows in met else None) if met else False

    def goes_by_time(self, digest: str) -> bool:
        """Whether the set selects this file's rows by their times."""
        return any(box[2:4] not in ([], [0, END]) for box in self.ranges.get(digest, ()))

    def of_files(self, digests: Iterable[str]) -> "RowRule":
        """The subset that lies in these files."""
        return RowRule({d: self.ranges[d] for d in digests if d in self.ranges}, self.hashes)

    def within(self, other: "RowRule") -> "RowRule":
        """The intersection of the two sets."""
        return self._of(
            (digest, [c for a in self._boxes(digest) for b in theirs if (c := _common(a, b))])
            for digest in self.ranges
            if (theirs := other._boxes(digest))
        )

    def without(self, other: "RowRule") -> "RowRule":
        """The rows of this set that are not in the other set."""
        return self._of((digest, self._left(digest, other)) for digest in self.ranges)

    def together_with(self, other: "RowRule") -> "RowRule":
        """The union of the two sets, with the ``tallies`` and ``kept`` of this one."""
        both = self._of(
            (digest, _merged([*self._boxes(digest), *other._left(digest, self)]))
            for digest in {**self.ranges, **other.ranges}
        )
        return replace(both, tallies=self.tallies, kept=self.kept)

    def to_json(self) -> dict[str, Any]:
        """The stored form, which has ``tallies`` and ``kept`` only where there are some."""
        return {key: value for key, value in asdict(self).items() if value or key == "ranges"}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        tallies = {day: DayTally(**tally) for day, tally in record.get("tallies", {}).items()}
        return cls(record["ranges"], tuple(record["hashes"]), tallies, record.get("kept", {}))

    def _boxes(self, digest: str) -> list[Box]:
        """A file's boxes, each filled up to all six limits."""
        whole = [0, END, 0, END, *self.hashes]
        return [[*box, *whole[len(box) :]] for box in self.ranges.get(digest, ())]

    def _left(self, digest: str, other: "RowRule") -> list[Box]:
        left = self._boxes(digest)
        for cut in other._boxes(digest):
            left = [part for box in left for part in _outside(box, cut)]
        return left

    def _of(self, files: Iterable[tuple[str, list[Box]]]) -> "RowRule":
        """Build a rule from full boxes, leaving out the limits that restrict nothing."""
        ranges = {digest: boxes for digest, boxes in files if boxes}
        bands = {(box[4], box[5]) for boxes in ranges.values() for box in boxes} or {self.hashes}
        hashes = bands.pop() if len(bands) == 1 else _ALL_HASHES

        def short(box: Box) -> Box:
            return box[: 6 if (*box[4:],) != hashes else 4 if box[2:4] != [0, END] else 2]

        return RowRule({digest: [*map(short, boxes)] for digest, boxes in ranges.items()}, hashes)


def _common(one: Box, other: Box) -> Box | None:
    """The intersection of two boxes, or None if it is empty."""
    box = [(min if n % 2 else max)(a, b) for n, (a, b) in enumerate(zip(one, other, strict=True))]
    return box if all(box[n] < box[n + 1] for n in (0, 2, 4)) else None


def _outside(box: Box, cut: Box) -> Iterator[Box]:
    """The parts of ``box`` that lie outside ``cut``."""
    if not (common := _common(box, cut)):
        yield box
        return
    for n in (0, 2, 4):
        for low, high in ((box[n], common[n]), (common[n + 1], box[n + 1])):
            if low < high:
                yield [*common[:n], low, high, *box[n + 2 :]]


def _merged(boxes: list[Box]) -> list[Box]:
    """Merge adjacent boxes, and sort the result."""
    for n in (4, 2, 0):
        joined: list[tuple[Box, Box]] = []
        for others, own in sorted(([*box[:n], *box[n + 2 :]], box[n : n + 2]) for box in boxes):
            if joined and joined[-1][0] == others and joined[-1][1][1] == own[0]:
                joined[-1][1][1] = own[1]
            else:
                joined.append((others, own))
        boxes = [[*others[:n], *own, *others[n:]] for others, own in joined]
    return sorted(boxes)
