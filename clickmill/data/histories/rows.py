"""The features of the rows that lack them: computed by key, and put back in the rows' order."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, repeat, starmap
from typing import Self

import numpy as np
import pyarrow as pa

from clickmill import storage
from clickmill.data.histories.earlier import Earlier, Moment
from clickmill.data.histories.groupings import Grouping
from clickmill.data.histories.partitions import UNASKED, Partitions, read_batches, write_batches
from clickmill.data.histories.summaries import SummaryFile, write_totals
from clickmill.data.histories.windows import Engine
from clickmill.data.joins.engine import connected
from clickmill.data.shards.blocks import BLOCK_ROWS, write_shard
from clickmill.formats.manifests import Shard

#: The lists of a piece hold at most so many ids, unless one block's do.
_IDS_AT_ONCE = 2**23
_ROW = pa.field("", pa.int64())  # No feature has this name.


@dataclass(frozen=True)
class Pieces:
    """The pending rows, numbered in order, and cut into pieces whose lists fit in memory."""

    #: Each piece's first row, and at last the number of rows.
    edges: np.ndarray
    of_shard: dict[Shard, range]

    @classmethod
    def of(cls, shards: Sequence[Shard], groupings: Sequence[Grouping]) -> Self:
        width = 1 + sum(history.last for each in groupings for history in each.histories)
        step = max(_IDS_AT_ONCE // width // BLOCK_ROWS, 1) * BLOCK_ROWS
        edges, of_shard = [0], {}
        for shard in shards:
            first, end = len(edges) - 1, edges[-1] + shard.rows
            edges += [*range(edges[-1] + step, end, step), end]
            of_shard[shard] = range(first, len(edges) - 1)
        return cls(np.array(edges), of_shard)

    @property
    def first_rows(self) -> dict[Shard, int]:
        return {shard: int(self.edges[pieces[0]]) for shard, pieces in self.of_shard.items()}


@dataclass(frozen=True)
class PassPlan:
    """One pass over partitioned events. It writes the pending rows' features to scratch files."""

    events: Partitions
    edges: np.ndarray
    scratch: str
    #: If the pass also makes a summary: its instant, and its folder.
    summary: tuple[int, str] | None = None


def compute(job: PassPlan, partitions: range) -> list[SummaryFile]:
    """Compute some partitions of every grouping."""
    groupings = range(len(job.events.groupings))
    with connected(threads=1) as engine:
        made = [_compute(engine, job, g, partition) for g in groupings for partition in partitions]
    return [*filter(None, made)]


def write_features(job: PassPlan, pieces: range, location: str) -> None:
    """Write the shard that holds the features of these pieces."""
    columns = pa.unify_schemas([grouping.columns for grouping in job.events.groupings])
    each = [_in_order(job, number, pieces) for number in range(len(job.events.groupings))]
    whole = ([c for part in parts for c in part] for parts in zip(*each, strict=True))
    write_shard(location, (pa.record_batch(arrays, schema=columns) for arrays in whole))


def _compute(engine: Engine, job: PassPlan, number: int, partition: int) -> SummaryFile | None:
    moment = Moment(job.summary[0], job.summary[0]) if job.summary else None
    earlier = Earlier.of(engine, job.events, number, partition, moment)
    batches = _features(job, earlier, job.events.chunks(number, partition))
    schema = earlier.grouping.columns.append(_ROW)
    write_batches(_scratch_file(job, number, partition), batches, schema)
    if job.summary and moment:
        return write_totals(job.summary[1], number, partition, earlier.totals_at(moment))
    return None


def _features(
    job: PassPlan, earlier: Earlier, chunks: Iterable[tuple[dict[str, np.ndarray], bool]]
) -> Iterator[pa.RecordBatch]:
    """For each piece, the features and the numbers of its rows in one partition."""
    done, grouping = 0, earlier.grouping
    for events, _ in chunks:
        pending = events["row"] != UNASKED
        keys, times, rows = (events[name][pending] for name in ("key", "time", "row"))
        if len(rows):
            seen = earlier.seen_by(keys, job.events.cuts.of(times), times)
            end = int(np.searchsorted(job.edges, rows[-1], "right"))
            for own in starmap(slice, pairwise(np.searchsorted(rows, job.edges[done : end + 1]))):
                yield grouping.features(seen.totals(own)).append_column(_ROW, rows[own])
            done = end
    nothing = pa.RecordBatch.from_pylist([], grouping.columns.append(_ROW))
    yield from repeat(nothing, len(job.edges) - 1 - done)


def _in_order(job: PassPlan, number: int, pieces: range) -> Iterator[list[pa.Array]]:
    """Each piece's columns of one grouping. No partition has the rows whose key is missing."""
    unmatched = job.events.groupings[number].unmatched()
    files = [_scratch_file(job, number, partition) for partition in range(job.events.count)]
    for piece in pieces:
        parts = [batch for file in files for batch in read_batches(file, [piece])]
        rows = np.concatenate([part.column(unmatched.num_columns).to_numpy() for part in parts])
        start, end = job.edges[piece : piece + 2]
        order = np.full(end - start, len(rows))
        order[rows - start] = np.arange(len(rows))
        yield [
            pa.concat_arrays([*(part.column(place) for part in parts), blank]).take(order)
            for place, blank in enumerate(unmatched.columns)
        ]


def _scratch_file(job: PassPlan, grouping: int, partition: int) -> str:
    return storage.join(job.scratch, f"features-{grouping}-{partition}")
