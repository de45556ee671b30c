"""Reading a parsed side table's rows by their numbers."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from clickmill import storage
from clickmill.data.joins.matching import NO_MATCH, KeyedRows, blocks_of
from clickmill.data.shards.blocks import Shards
from clickmill.formats.manifests import Shard, SideTable

_DENSE = 16


@dataclass(frozen=True)
class SideRows:
    """A side table, and the folder that its paths are relative to."""

    folder: str
    table: SideTable

    @property
    def keyed(self) -> KeyedRows:
        return KeyedRows(self.folder, self.table.shards, self.table.keys, self.table.time)

    @property
    def unmatched(self) -> pa.RecordBatch:
        """The added columns of an event without a match, as one row."""
        return self._defaults.take([0])

    def scan(self, rows: np.ndarray | None, columns: Mapping[str, str]) -> Iterator[pa.RecordBatch]:
        """The rows of these rising numbers, or all. ``columns`` has the table's by new names."""
        # Local blocks are verified once for all threads. Remote ones are fetched ahead for one.
        is_local = storage.is_local(self.folder)
        blocks = self._blocks if is_local else blocks_of(self.folder, self.table.shards)
        starts = np.append(0, np.cumsum(blocks.block_rows))
        edges = starts if rows is None else rows.searchsorted(starts)
        wanted = np.flatnonzero(np.diff(edges)).tolist()
        for block in wanted if is_local else blocks.walk(wanted):
            read, flags = blocks.read(block), self._defaults
            batch = pa.record_batch(
                {
                    name: read[own] if own else pa.repeat(flags[name][1], len(read))
                    for name, own in columns.items()
                }
            )
            if rows is not None and edges[block + 1] - edges[block] < len(batch):
                batch = batch.take(rows[edges[block] : edges[block + 1]] - starts[block])
            yield batch

    def pick(self, rows: np.ndarray, names: list[str]) -> tuple[pa.RecordBatch, np.ndarray]:
        """These added columns of the distinct rows, and the place of each row among those."""
        distinct, places = _distinct(np.append(rows, NO_MATCH))
        found = self.scan(distinct[1:], {name: self.table.columns[name] for name in names})
        return pa.concat_batches([self.unmatched.select(names), *found]), places[:-1]

    @cached_property
    def _defaults(self) -> pa.RecordBatch:
        return blocks_of(self.folder, [Shard(self.table.unmatched, 2, "", 0)]).read(0)

    @cached_property
    def _blocks(self) -> Shards:
        return blocks_of(self.folder, self.table.shards)

    def __reduce__(self) -> tuple[type, tuple[str, SideTable]]:
        return SideRows, (self.folder, self.table)  # Open files cannot go to another machine.


def _distinct(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """``np.unique`` with its inverse. Numbers that lie close together need no sort."""
    low, high = rows.min(), rows.max()
    if high - low > _DENSE * len(rows):
        return np.unique(rows, return_inverse=True)
    present = np.zeros(high - low + 1, bool)
    present[rows - low] = True
    return np.flatnonzero(present) + low, np.cumsum(present, dtype=np.int32)[rows - low] - 1
