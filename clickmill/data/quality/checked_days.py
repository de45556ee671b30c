"""The days that the data checks compare: a bounded sample of each, and exact counts of its labels.

With event times, a file may hold many days in any order, so those are read in one pass.
"""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import groupby

import numpy as np
import pyarrow as pa

from clickmill.data.shards.blocks import BLOCK_ROWS, Shards, to_rows
from clickmill.data.shards.days import RunDays
from clickmill.data.shards.row_sets import Selection
from clickmill.data.shards.timeline import Chronology
from clickmill.schema.rows import Rows

HOURS = 24
_SAMPLE_BLOCKS, _MOST_BLOCKS = 16, 256
#: A sample stops growing at this many rows.
_ENOUGH_ROWS = _SAMPLE_BLOCKS * BLOCK_ROWS // 2
_ROWS_AT_ONCE = 2**19


@dataclass(frozen=True, eq=False)
class CheckedDay:
    """A file, the files of one partition, or the rows whose times lie in one day."""

    path: str
    name: str
    role: str
    rows: int
    date: str | None
    source: Chronology
    #: Whether it is a day of the rows' event times, which may share its files with other days.
    by_time: bool
    #: How much of the day has passed by its last row. Only the newest can be unfinished.
    passed: float = 1.0

    @property
    def key(self) -> str:
        """The day's key in stored records."""
        return self.name if self.by_time else next(iter(self.source.files))

    @property
    def place(self) -> str:
        """The day's name and path, for messages."""
        return self.path if self.path.endswith(f"/{self.name}") else f"{self.name} in {self.path}"

    def is_named(self, patterns: Iterable[str]) -> bool:
        """Whether one of these names, dates or globs matches the day."""
        return any(
            pattern == self.name
            or fnmatchcase(self.path, os.path.join("*", pattern))
            or (self.date is not None and fnmatchcase(self.date, pattern))
            for pattern in patterns
        )


def days_of(run: RunDays) -> list[CheckedDay]:
    """The run's days in order, and then each file or partition of validation or test rows."""
    days = [*map(_checked, run.data.by_day())]
    days[-1] = replace(days[-1], passed=run.passed)
    for rows in run.held_out.values():
        groups: dict[int, list[str]] = {}
        for digest, file in rows.files.items():
            groups.setdefault(file.day, []).append(digest)
        days += [_checked(rows.only(rows.rule.of_files(groups[day]))) for day in sorted(groups)]
    # Where days lie below regions, or side by side in a folder, their path is the whole table's.
    paths = Counter(day.path for day in days)
    return [
        replace(day, name=day.date) if day.date and (day.by_time or paths[day.path] > 1) else day
        for day in days
    ]


def _checked(rows: Chronology) -> CheckedDay:
    files = [*rows.files.values()]
    path = os.path.commonpath([file.path for file in files])
    by_time = rows.by_time and files[0].role == "data"
    return CheckedDay(
        path=path,
        name=os.path.basename(path),
        role=files[0].role,
        rows=rows.rows,
        date=rows.dates[0] if by_time else files[0].date,
        source=rows,
        by_time=by_time,
    )


def samples_of(shards: Shards, days: Sequence[CheckedDay]) -> Iterator[tuple[CheckedDay, Rows]]:
    """Each day with its sample, in no set order.

    With ``data.positive``, its extras have the label as it was written, under ``stored_text``.
    """
    small = [day for day in days if day.by_time and day.rows <= _ENOUGH_ROWS]
    batches = np.cumsum([day.rows for day in small]) // _ROWS_AT_ONCE
    for _, batch in groupby(zip(batches, small, strict=True), key=lambda each: each[0]):
        yield from _whole_days(shards, [day for _, day in batch])
    for day in days:
        if not (day.by_time and day.rows <= _ENOUGH_ROWS):
            yield day, _sample(shards, day)


def label_counts(shards: Shards, days: Sequence[CheckedDay]) -> dict[CheckedDay, np.ndarray]:
    """Each day's counts as [labels, 2, hours]: rows where a label is known, and where it is 1."""
    found: dict[CheckedDay, np.ndarray] = {}
    timed = [day for day in days if day.by_time]
    for group in filter(None, [timed, *([day] for day in days if not day.by_time)]):
        counts = np.zeros((len(group), len(shards.schema.labels), 2, HOURS), np.int64)
        for block, picks, owners, hours in _rows_by_hour(shards, group):
            for label, name in enumerate(shards.schema.labels):
                values = shards.column(block, name)[picks]
                for kind, chosen in enumerate((values >= 0, values == 1)):
                    sums = np.bincount((owners * HOURS + hours)[chosen], None, len(group) * HOURS)
                    counts[:, label, kind] += sums.reshape(-1, HOURS)
        found |= dict(zip(group, counts, strict=True))
    return found


def _rows_by_hour(
    shards: Shards, days: Sequence[CheckedDay]
) -> Iterator[tuple[int, np.ndarray, np.ndarray, np.ndarray]]:
    """Each block of the days, with the indices of their rows in it, and those rows' day and hour.

    Several days must be of one timeline, oldest first.
    """
    spans, source = np.array([day.source.span for day in days]), days[0].source
    blocks = np.unique(np.concatenate([day.source.blocks() for day in days]))
    for block in shards.walk(blocks, all_columns=False):
        moments = source.moments(block)
        owners = np.searchsorted(spans[:, 0], moments, "right") - 1
        picks = np.flatnonzero((owners >= 0) & (moments <= spans[owners, 1]))
        yield block, picks, owners[picks], source.hours(moments[picks])


def _whole_days(shards: Shards, days: Sequence[CheckedDay]) -> Iterator[tuple[CheckedDay, Rows]]:
    parts, owners = [], []
    for block, picks, own, _ in _rows_by_hour(shards, days):
        parts.append(_part(shards, shards.read(block), picks))
        owners.append(own)
    every, order = Rows.concatenate(parts), np.argsort(np.concatenate(owners), kind="stable")
    edges = np.cumsum([day.rows for day in days])[:-1]
    for day, own in zip(days, np.split(order, edges), strict=True):
        yield day, every[own]


def _sample(shards: Shards, day: CheckedDay) -> Rows:
    """Read the day's rows from a few blocks at a time, until there are enough of them."""
    blocks, selection = day.source.blocks_to_sample(_SAMPLE_BLOCKS), Selection(day.source.rule)
    parts: list[Rows] = []
    for start in range(0, len(blocks), _SAMPLE_BLOCKS):
        group = selection.read(shards, blocks[start : start + _SAMPLE_BLOCKS])
        parts += [_part(shards, batch, picks) for batch, picks in group]
        rows = sum(map(len, parts))
        if rows >= _ENOUGH_ROWS or (rows and len(parts) >= _MOST_BLOCKS):
            break
    return Rows.concatenate(parts)


def _part(shards: Shards, batch: pa.RecordBatch, picks: np.ndarray) -> Rows:
    rows, text = to_rows(batch, shards.schema, picks), shards.schema.columns[0].stored_text
    if text not in batch.schema.names:
        return rows
    written = batch[text].take(picks).to_numpy(zero_copy_only=False)
    return replace(rows, extras={**rows.extras, text: written})
