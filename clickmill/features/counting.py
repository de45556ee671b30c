"""Counting ids exactly."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from clickmill.events import Events
from clickmill.features.rows import RowSet
from clickmill.resources import cores

_BLOCKS_AT_ONCE = 256
Counts = tuple[np.ndarray, np.ndarray]


@dataclass
class _Counter:
    missing: int = 0
    #: Sorted ids with their counts. Runs of like size are merged, so no id is merged often.
    runs: list[Counts] = field(default_factory=list)

    def add(self, column: pa.ChunkedArray) -> None:
        self.missing += column.null_count
        self.runs.append(np.unique(column.drop_null().to_numpy(), return_counts=True))
        while len(self.runs) > 1 and len(self.runs[-2][0]) <= 2 * len(self.runs[-1][0]):
            self.runs[-2:] = [_merge(self.runs[-2:])]

    def frequent(self, min_count: int) -> np.ndarray:
        ids, counts = _merge([(np.array([-1]), np.array([self.missing])), *self.runs])
        return ids[counts >= min_count]


def frequent_ids(rows: RowSet, min_count: int, events: Events) -> list[np.ndarray]:
    """For each category, the sorted ids seen often enough. A missing value counts as id -1."""
    names = rows.shards.schema.categories
    counters = [_Counter() for _ in names]
    done = 0
    with ThreadPoolExecutor(cores()) as pool:
        for table in _tables(rows):
            list(pool.map(_Counter.add, counters, (table[name] for name in names)))
            done += table.num_rows
            events.progress("count ids", done, rows.rows)
        return list(pool.map(lambda counter: counter.frequent(min_count), counters))


def _tables(rows: RowSet) -> Iterator[pa.Table]:
    blocks = np.flatnonzero(rows.counts)
    for start in range(0, len(blocks), _BLOCKS_AT_ONCE):
        batches, group = [], blocks[start : start + _BLOCKS_AT_ONCE]
        rows.shards.prefetch(group)
        for block in group:
            batch = rows.shards.read(block).select(rows.shards.schema.categories)
            if rows.counts[block] < batch.num_rows:
                batch = batch.filter(rows.selection.mask(rows.shards, block))
            batches.append(batch)
        yield pa.Table.from_batches(batches)


def _merge(runs: list[Counts]) -> Counts:
    ids, counts = (np.concatenate(parts) for parts in zip(*runs, strict=True))
    if not len(ids):
        return ids, counts
    order = np.argsort(ids, kind="stable")
    ids = ids[order]
    starts = np.flatnonzero(np.concatenate([[True], ids[1:] != ids[:-1]]))
    return ids[starts], np.add.reduceat(counts[order], starts)
