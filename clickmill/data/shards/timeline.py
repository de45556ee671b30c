"""Rows from oldest to newest: by their event times, or else in the order of their files.

Parsing records each file's rows by day, and each shard's first and last time. So whole days cost
nothing to count, and a cut within a day reads only the shards that reach into that day.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, groupby
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
import pyarrow as pa

from clickmill.core.hashing import permutation
from clickmill.core.workers import executor
from clickmill.data.shards.blocks import Shards
from clickmill.data.shards.row_sets import evenly_spaced
from clickmill.formats.manifests import ParsedFile
from clickmill.schema.rules import END, Box, DayRows, RowRule
from clickmill.scorer.times import to_calendar, to_days

T = TypeVar("T")
_BLOCKS_AT_ONCE = 256
_BUCKETS = 2**20

#: A block's selected rows: their file's digest, the block, their indices in it, and their times.
Chosen = tuple[str, pa.RecordBatch, np.ndarray, np.ndarray]


def group_by_day(times: np.ndarray, timezone: str) -> Iterator[tuple[str, np.ndarray]]:
    """Each date that the times fall on, oldest first, with the indices of its times."""
    days = to_days(times, timezone)
    order = np.argsort(days, kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(days[order])) + 1) if len(days) else ():
        yield str(days[places[0]].astype("datetime64[D]")), places


def count_days(times: np.ndarray, labels: np.ndarray, timezone: str) -> dict[str, DayRows]:
    """Count rows and clicks by date."""
    return {day: DayRows.of(times[own], labels[own]) for day, own in group_by_day(times, timezone)}


def add_up(parts: Iterable[Mapping[Any, Any]]) -> dict[Any, Any]:
    """The sum of the values under each key, in the order of the keys."""
    sums: dict[Any, Any] = {}
    for part in parts:
        sums |= {key: sums[key] + value if key in sums else value for key, value in part.items()}
    return dict(sorted(sums.items()))


@dataclass(frozen=True, eq=False)
class Timeline:
    """A ``Chronology`` in which a row's moment is its event time."""

    by_time: ClassVar[bool] = True
    shards: Shards
    rule: RowRule
    #: By digest: the files that have some of the rule's rows, and those rows' counts by date.
    files: dict[str, ParsedFile]
    counted: dict[str, dict[str, DayRows]]

    @classmethod
    def of(cls, shards: Shards, files: Iterable[ParsedFile]) -> Self:
        """Every row of these files."""
        own = {file.digest: file for file in files}
        counted = {digest: file.days for digest, file in own.items()}
        return cls(shards, whole_files(own.values()), own, counted)

    @cached_property
    def days(self) -> dict[str, DayRows]:
        """The days that have rows, oldest first."""
        return add_up(self.counted.values())

    @property
    def rows(self) -> int:
        return sum(self.day_sizes)

    @property
    def clicks(self) -> int:
        return sum(day.clicks for day in self.days.values())

    @property
    def dates(self) -> list[str]:
        return [*self.days]

    @property
    def day_sizes(self) -> list[int]:
        return [day.rows for day in self.days.values()]

    @property
    def span(self) -> tuple[int, int]:
        """The moments of the first and the last row."""
        days = [*self.days.values()]
        return days[0].first, days[-1].last

    def rule_between(self, since: int, until: int) -> RowRule:
        """The rows from the moment ``since`` up to, but not including, ``until``."""
        ranges: dict[str, list[list[Any]]] = {}
        for digest, file in self.files.items():
            days = [*file.days.values()]
            if any(max(day.first, since) < min(day.last + 1, until) for day in days):
                # With open ends, the parts of a file that several nights learn add up to the whole.
                times = 0 if since <= days[0].first else since
                ranges[digest] = [[0, file.rows, times, END if days[-1].last < until else until]]
        return RowRule(ranges).within(self.rule)

    def between(self, since: int, until: int) -> Self:
        """As ``rule_between``, with the counts."""
        return self.only(self.rule_between(since, until))

    def by_day(self) -> list[Self]:
        """Each day's rows, oldest first."""
        return [*map(self.day, self.days)]

    def day(self, date: str) -> Self:
        """The rows of one of ``dates``."""
        own = self._with({each: {date: self.counted[each][date]} for each in self._files_on[date]})
        return replace(own, rule=own.rule_between(self.days[date].first, self.days[date].last + 1))

    def only(self, rule: RowRule) -> Self:
        """The rows that are also in the rule. Days that the rule cuts through are read."""
        whole, cut = self._days_where(rule, True), self._days_where(rule, None)
        narrowed = replace(self, rule=self.rule.within(rule))
        found = add_up(narrowed._with(cut).scan(partial(_count, self.shards.timezone)))
        for (digest, date), day in found.items():
            if date in cut[digest]:
                whole.setdefault(digest, {})[date] = day
        return narrowed._with({digest: dict(sorted(own.items())) for digest, own in whole.items()})

    def reached_by(self, rule: RowRule) -> Self:
        """As ``only``, for a ``scan``. It reads nothing, so its counts may be too high."""
        narrowed = replace(self, rule=self.rule.within(rule))
        return narrowed._with(self._days_where(rule, True, None))

    def cut_at(self, row: int) -> tuple[int, int]:
        """The moment of the ``row``-th oldest row, and the number of rows before that moment.

        Rows with the same moment stay together, so the number may be less than ``row``.
        """
        before = 0
        for date, day in self.days.items():
            if row < before + day.rows:
                return self.day(date)._search(row, before)
            before += day.rows
        return END, before

    def blocks(self) -> np.ndarray:
        """The blocks that may hold some of the rows."""
        found = [np.empty(0, np.int64)]
        for digest, days in self.counted.items():
            firsts, lasts = np.array([(day.first, day.last) for day in days.values()]).T
            first, last, begin, count = self.shards.spans[digest].T
            met = np.append(firsts, END)[np.searchsorted(lasts, first)] <= last
            begin, count = begin[met], count[met]
            shifts = np.repeat(begin - np.cumsum(count) + count, count)
            found.append(shifts + np.arange(len(shifts)))
        return np.sort(np.concatenate(found))

    def blocks_to_sample(self, count: int) -> np.ndarray:
        """The blocks to draw a sample from: the first ``count``, and more if they fall short."""
        blocks = self.blocks()
        return blocks[permutation(len(blocks), "profile")]

    def moments(self, block: int) -> np.ndarray:
        """The moment of each row of a block."""
        return self.shards.times(block)

    def hours(self, moments: np.ndarray) -> np.ndarray:
        """The hour of the day of each moment."""
        return to_calendar(moments, "hour", self.shards.timezone)

    def scan(self, work: Callable[[Iterator[Chosen]], T]) -> Iterator[T]:
        """Map ``work`` over groups of the rows' blocks, in parallel and perhaps on a cluster."""
        parts = self.shards.parts(self.blocks(), _BLOCKS_AT_ONCE)
        rules = [self.rule.of_files(shard.digest for shard in part.shard_of) for part in parts]
        if parts:  # Dask maps over lists only, and empty ones would cost a call to its scheduler.
            with executor() as pool:
                yield from pool.map(partial(_scan, work), parts, rules)

    def _search(self, row: int, before: int) -> tuple[int, int]:
        """``cut_at`` within one day. Two histograms find the microsecond, in bounded memory."""
        low, high = self.span[0], self.span[1] + 1
        while row > before and high - low > 1:
            width, counts = -(-(high - low) // _BUCKETS), np.zeros(_BUCKETS, np.int64)
            near = {
                digest: {date: replace(day, first=low, last=high - 1) for date, day in own.items()}
                for digest, own in self.counted.items()
            }
            for buckets, sizes in self._with(near).scan(partial(_histogram, low, high, width)):
                counts[buckets] += sizes
            bucket = int(np.searchsorted(np.cumsum(counts), row - before, "right"))
            before += int(counts[:bucket].sum())
            low, high = low + bucket * width, min(low + (bucket + 1) * width, high)
        return low, before

    def _days_where(self, rule: RowRule, *answers: bool | None) -> dict[str, dict[str, DayRows]]:
        """Each file's days for which ``rule.holds`` gives one of the answers."""
        found: dict[str, dict[str, DayRows]] = {}
        for digest in filter(rule.ranges.get, self.counted):
            for date, day in self.counted[digest].items():
                if rule.holds(digest, 0, self.files[digest].rows, (day.first, day.last)) in answers:
                    found.setdefault(digest, {})[date] = day
        return found

    def _with(self, counted: dict[str, dict[str, DayRows]]) -> Self:
        files = {digest: self.files[digest] for digest in counted}
        return replace(self, rule=self.rule.of_files(files), files=files, counted=counted)

    @cached_property
    def _files_on(self) -> dict[str, list[str]]:
        """By date, the digests of the files that have rows on it."""
        digests: dict[str, list[str]] = {}
        for digest, days in self.counted.items():
            for date in days:
                digests.setdefault(date, []).append(digest)
        return digests


def _scan(work: Callable[[Iterator[Chosen]], T], shards: Shards, rule: RowRule) -> T:
    def chosen() -> Iterator[Chosen]:
        for block in shards.walk(range(len(shards)), all_columns=False):
            if len(picks := np.flatnonzero(shards.inside(rule, block))):
                digest = shards.shard_of[block].digest
                yield digest, shards.read(block), picks, shards.times(block)[picks]

    return work(chosen())


def _count(timezone: str, blocks: Iterator[Chosen]) -> dict[tuple[str, str], DayRows]:
    return add_up(
        {(digest, date): day}
        for digest, batch, picks, times in blocks
        for date, day in count_days(times, batch[0].to_numpy()[picks], timezone).items()
    )


def _histogram(low: int, high: int, width: int, blocks: Iterator[Chosen]) -> tuple[np.ndarray, ...]:
    times = np.concatenate([np.empty(0, np.int64), *(times for *_, times in blocks)])
    return np.unique((times[(times >= low) & (times < high)] - low) // width, return_counts=True)


def typical_day(sizes: Sequence[int]) -> int:
    """The size of the median row's day, as days of a few rows may outnumber the others."""
    ordered = np.sort(sizes)
    return int(ordered[np.searchsorted(np.cumsum(ordered), ordered.sum() / 2)])


def whole_files(files: Iterable[ParsedFile]) -> RowRule:
    """The rule that selects every row of these files."""
    return RowRule({file.digest: [[0, file.rows]] for file in files})


@dataclass(frozen=True, eq=False)
class FileOrder:
    """A ``Chronology`` in which a row's moment is its number, counted through the files.

    ``only`` takes a subset of the rows. If that has parts of files, only ``rows`` and cuts apply.
    """

    by_time: ClassVar[bool] = False
    shards: Shards
    rule: RowRule
    #: By digest, oldest first.
    files: dict[str, ParsedFile]

    @classmethod
    def of(cls, shards: Shards, files: Iterable[ParsedFile]) -> Self:
        """Every row of these files."""
        by_digest = {file.digest: file for file in files}
        return cls(shards, whole_files(by_digest.values()), by_digest)

    @cached_property
    def rows(self) -> int:
        return sum(box[1] - box[0] for boxes in self.rule.ranges.values() for box in boxes)

    @property
    def clicks(self) -> int:
        return sum(file.clicks for file in self.files.values())

    @property
    def span(self) -> tuple[int, int]:
        return 0, self.rows - 1

    @property
    def dates(self) -> list[str]:
        return sorted({file.date for file in self.files.values() if file.date})

    @property
    def day_sizes(self) -> list[int]:
        return [day.rows for day in self.by_day()]

    def by_day(self) -> list[Self]:
        days = groupby(self.files.values(), lambda file: file.day)
        return [self.of(self.shards, files) for _, files in days]

    def day(self, date: str) -> Self:
        return self.of(self.shards, (file for file in self.files.values() if file.date == date))

    def only(self, rule: RowRule) -> Self:
        files = {digest: file for digest, file in self.files.items() if digest in rule.ranges}
        return replace(self, rule=rule.of_files(files), files=files)

    def cut_at(self, row: int) -> tuple[int, int]:
        return row, row

    def rule_between(self, since: int, until: int) -> RowRule:
        ranges: dict[str, list[Box]] = {}
        for digest, boxes in self.rule.ranges.items():
            for low, high, *others in sorted(boxes):
                first, last = low + max(since, 0), min(low + until, high)
                if first < last:
                    ranges.setdefault(digest, []).append([first, last, *others])
                since, until = since - (high - low), until - (high - low)
        return RowRule(ranges, self.rule.hashes)

    def blocks(self) -> np.ndarray:
        return np.concatenate([self.shards.blocks_by_file[digest] for digest in self.files])

    def blocks_to_sample(self, count: int) -> np.ndarray:
        return evenly_spaced(self.blocks(), count)

    def moments(self, block: int) -> np.ndarray:
        digest, positions = self.shards.origin(block)
        return self._rows_before[digest] + positions

    def hours(self, moments: np.ndarray) -> np.ndarray:
        """Without event times, 24 equal parts of a day's rows stand in for its hours."""
        return moments * 24 // self.rows

    @cached_property
    def _rows_before(self) -> dict[str, int]:
        starts = accumulate((file.rows for file in self.files.values()), initial=0)
        return dict(zip(self.files, starts, strict=False))


#: Rows ordered from oldest to newest. Each row has a "moment" in that order: its event time, or
#: else its number in the files. Both classes have the same members, which ``Timeline`` describes.
Chronology = Timeline | FileOrder
