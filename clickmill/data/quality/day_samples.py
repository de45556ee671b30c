"""Reading days for their profiles: a bounded sample of each, and exact counts of its labels.

Days that go by event times may lie all over one file, so many are read in one pass.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickmill.core.hashing import permutation
from clickmill.data.quality.checked_days import CheckedDay
from clickmill.data.shards.blocks import BLOCK_ROWS, Shards, to_rows
from clickmill.schema.rows import Rows
from clickmill.scorer.times import to_calendar

HOURS = 24
_SAMPLE_BLOCKS, _MOST_BLOCKS = 16, 256
#: A day of event times with no more rows is its own sample.
_ENOUGH_ROWS = _SAMPLE_BLOCKS * BLOCK_ROWS // 2
_ROWS_AT_ONCE = 2**19


@dataclass(frozen=True)
class DaySample:
    """Some of a day's rows."""

    rows: Rows
    #: With ``data.positive``: each row's label as it was written.
    written: pa.ChunkedArray | None

    def written_counts(self) -> Counter[str]:
        found = pc.value_counts(self.written).to_pylist() if self.written is not None else []
        return Counter({each["values"]: each["counts"] for each in found})


def samples_of(
    shards: Shards, days: Sequence[CheckedDay]
) -> Iterator[tuple[CheckedDay, DaySample]]:
    """Each day with its sample, in no set order."""
    small = [day for day in days if day.by_time and day.rows <= _ENOUGH_ROWS]
    batches = np.cumsum([day.rows for day in small]) // _ROWS_AT_ONCE
    for _, batch in groupby(zip(batches, small, strict=True), key=lambda each: each[0]):
        yield from _whole_days(shards, [day for _, day in batch])
    for day in days:
        if not (day.by_time and day.rows <= _ENOUGH_ROWS):
            yield day, _joined([*_drawn(shards, day)])


def label_counts(shards: Shards, days: Sequence[CheckedDay]) -> dict[CheckedDay, np.ndarray]:
    """[labels, 2, hours] for each day: the rows in which a label is known, and those where it is 1.

    Without event times, the hours are equal parts of the day's rows, in their order.
    """
    found: dict[CheckedDay, np.ndarray] = {}
    timed = [day for day in days if day.by_time]
    for group in filter(None, [timed, *([day] for day in days if not day.by_time)]):
        counts = np.zeros((len(group), len(shards.schema.labels), 2, HOURS), np.int64)
        for block, picks, owners, hours in _placed(shards, group):
            for label, name in enumerate(shards.schema.labels):
                values = shards.column(block, name)[picks]
                for kind, chosen in enumerate((values >= 0, values == 1)):
                    sums = np.bincount((owners * HOURS + hours)[chosen], None, len(group) * HOURS)
                    counts[:, label, kind] += sums.reshape(-1, HOURS)
        found |= dict(zip(group, counts, strict=True))
    return found


def _placed(
    shards: Shards, days: Sequence[CheckedDay]
) -> Iterator[tuple[int, np.ndarray, np.ndarray, np.ndarray]]:
    """Each block of the days, with the places of their rows, and each such row's day and hour."""
    timelines = [day.timeline for day in days if day.timeline]
    spans, done = np.array([timeline.span for timeline in timelines]), 0
    blocks = np.array(days[0].blocks)
    if timelines:
        blocks = np.unique(np.concatenate([timeline.blocks() for timeline in timelines]))
    for start in range(0, len(blocks), _MOST_BLOCKS):
        shards.prefetch(some := blocks[start : start + _MOST_BLOCKS], all_columns=False)
        for block in some:
            if timelines:
                times = shards.times(block)
                owners = np.searchsorted(spans[:, 0], times, "right") - 1
                picks = np.flatnonzero((owners >= 0) & (times <= spans[owners, 1]))
                hours = to_calendar(times[picks], "hour", shards.timezone)
                yield block, picks, owners[picks], hours
            else:
                picks = np.arange(shards.block_rows[block])
                yield block, picks, np.zeros_like(picks), (done + picks) * HOURS // days[0].rows
                done += len(picks)


def _whole_days(
    shards: Shards, days: Sequence[CheckedDay]
) -> Iterator[tuple[CheckedDay, DaySample]]:
    parts, owners = [], []
    for block, picks, own, _ in _placed(shards, days):
        parts.append(_part(shards, block, picks))
        owners.append(own)
    every, order = _joined(parts), np.argsort(np.concatenate(owners), kind="stable")
    edges = np.cumsum([day.rows for day in days])[:-1]
    for day, own in zip(days, np.split(order, edges), strict=True):
        yield day, DaySample(every.rows[own], every.written and every.written.take(own))


def _drawn(shards: Shards, day: CheckedDay) -> Iterator[DaySample]:
    if day.timeline is None:
        places = np.linspace(0, len(day.blocks) - 1, _SAMPLE_BLOCKS).round().astype(int)
        shards.prefetch(some := [day.blocks[place] for place in np.unique(places)])
        yield from (_part(shards, block, np.arange(shards.block_rows[block])) for block in some)
        return
    # A block may hold few of the day's rows or none, so blocks are drawn until there are enough.
    blocks = day.timeline.blocks()
    blocks, rows = blocks[permutation(len(blocks), "profile")], 0
    for start in range(0, len(blocks), _SAMPLE_BLOCKS):
        shards.prefetch(some := blocks[start : start + _SAMPLE_BLOCKS].tolist())
        for block in some:
            picks = np.flatnonzero(shards.inside(day.timeline.rule, block))
            rows += len(picks)
            yield _part(shards, block, picks)
        if rows >= _ENOUGH_ROWS or (rows and start + _SAMPLE_BLOCKS >= _MOST_BLOCKS):
            break


def _part(shards: Shards, block: int, picks: np.ndarray) -> DaySample:
    batch, text = shards.read(block), shards.schema.columns[0].stored_text
    written = pa.chunked_array([batch[text].take(picks)]) if text in batch.schema.names else None
    return DaySample(to_rows(batch, shards.schema, picks), written)


def _joined(parts: Sequence[DaySample]) -> DaySample:
    texts = [chunk for part in parts if part.written is not None for chunk in part.written.chunks]
    written = pa.chunked_array([pa.concat_arrays(texts)]) if texts else None
    return DaySample(Rows.concatenate([part.rows for part in parts]), written)
