"""Reading days for their profiles: a bounded sample of each, and exact counts of its labels.

With event times, a file may hold many days in any order, so those are read in one pass.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickmill.data.quality.checked_days import CheckedDay
from clickmill.data.shards.blocks import BLOCK_ROWS, Shards, to_rows
from clickmill.data.shards.row_sets import Selection
from clickmill.schema.rows import Rows

HOURS = 24
_SAMPLE_BLOCKS, _MOST_BLOCKS = 16, 256
#: A sample stops growing at this many rows.
_ENOUGH_ROWS = _SAMPLE_BLOCKS * BLOCK_ROWS // 2
_ROWS_AT_ONCE = 2**19


@dataclass(frozen=True)
class DaySample:
    """A sample of a day's rows."""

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


def _whole_days(
    shards: Shards, days: Sequence[CheckedDay]
) -> Iterator[tuple[CheckedDay, DaySample]]:
    parts, owners = [], []
    for block, picks, own, _ in _rows_by_hour(shards, days):
        parts.append(_part(shards, shards.read(block), picks))
        owners.append(own)
    every, order = _joined(parts), np.argsort(np.concatenate(owners), kind="stable")
    edges = np.cumsum([day.rows for day in days])[:-1]
    for day, own in zip(days, np.split(order, edges), strict=True):
        yield day, DaySample(every.rows[own], every.written and every.written.take(own))


def _sample(shards: Shards, day: CheckedDay) -> DaySample:
    """Read the day's rows from a few blocks at a time, until there are enough of them."""
    blocks, selection = day.source.blocks_to_sample(_SAMPLE_BLOCKS), Selection(day.source.rule)
    parts: list[DaySample] = []
    for start in range(0, len(blocks), _SAMPLE_BLOCKS):
        group = selection.read(shards, blocks[start : start + _SAMPLE_BLOCKS])
        parts += [_part(shards, batch, picks) for batch, picks in group]
        rows = sum(len(part.rows) for part in parts)
        if rows >= _ENOUGH_ROWS or (rows and len(parts) >= _MOST_BLOCKS):
            break
    return _joined(parts)


def _part(shards: Shards, batch: pa.RecordBatch, picks: np.ndarray) -> DaySample:
    text = shards.schema.columns[0].stored_text
    written = pa.chunked_array([batch[text].take(picks)]) if text in batch.schema.names else None
    return DaySample(to_rows(batch, shards.schema, picks), written)


def _joined(parts: Sequence[DaySample]) -> DaySample:
    texts = [chunk for part in parts if part.written is not None for chunk in part.written.chunks]
    written = pa.chunked_array([pa.concat_arrays(texts)]) if texts else None
    return DaySample(Rows.concatenate([part.rows for part in parts]), written)
