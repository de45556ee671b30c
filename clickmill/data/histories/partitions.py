"""Sorting a log's events into partitions by key, through scratch files."""

import os
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from clickmill import storage
from clickmill.core import workers
from clickmill.core.hashing import scramble
from clickmill.core.resources import cores
from clickmill.data.histories.cuts import Cuts
from clickmill.data.histories.event_log import EventLog, span_of
from clickmill.data.histories.groupings import Grouping
from clickmill.data.histories.summaries import Summary
from clickmill.data.shards.blocks import Shards
from clickmill.formats.manifests import Shard

#: About so many events are in memory for each thread: those of a partition, or of some shards.
EVENTS_AT_ONCE = 2**20
#: An event takes as much memory as so many of a summary's ids.
_IDS_PER_EVENT = 8
_MOST_THREADS = 8
#: Fewer events are not worth sharing among the workers.
_FEWEST_SHARED = 2**16
#: The number of a row that is only an event, and whose own features are not wanted.
UNASKED = -1


@dataclass(frozen=True)
class Partitions:
    """The events from ``since`` up to ``until`` by key, and the summary of the earlier ones."""

    groupings: tuple[Grouping, ...]
    cuts: Cuts
    summary: Summary | None
    since: int
    until: int
    count: int
    #: The rows of the shards that were read.
    rows: int
    #: The stems of scratch files. Each grouping has its own, with a batch for each partition.
    files: tuple[str, ...] = ()

    def tasks(self) -> list[range]:
        """The partitions, in bunches for one worker each."""
        return bunches([-(-self.rows // self.count)] * self.count)

    def chunks(self, grouping: int, partition: int) -> Iterator[tuple[dict[str, np.ndarray], bool]]:
        """A partition's events in the order of the shards, with each one's ``row`` number.

        They come in one chunk, which says that it is all, unless some key has very many.
        """
        batches: list[pa.RecordBatch] = []
        for number, stem in enumerate(self.files, 1):
            batches += read_batches(f"{stem}-{grouping}", [partition])
            if number == len(self.files) or sum(map(len, batches)) > 1.25 * EVENTS_AT_ONCE:
                chunk, is_all = pa.concat_batches(batches), len(batches) == len(self.files)
                batches = []
                yield {name: chunk[name].to_numpy() for name in chunk.column_names}, is_all

    def earlier(self, grouping: int, partition: int) -> pa.RecordBatch | None:
        """The summary's totals for a partition's keys."""
        if self.summary is None:
            return None
        totals = self.summary.read(grouping, partition)
        if self.summary.partitions == self.count:
            return totals
        return totals.filter(_partition_of(totals["key"].to_numpy(), self.count) == partition)


def pool_of_workers() -> AbstractContextManager[Executor]:
    """The cluster's executor, or else ``local_threads``."""
    return workers.executor() if workers.is_remote() else local_threads()


@contextmanager
def local_threads() -> Iterator[Executor]:
    """Few enough threads that memory stays bounded."""
    pool = ThreadPoolExecutor(min(cores() + 1, _MOST_THREADS))  # One more waits for the disk.
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def partitioned(
    log: EventLog,
    summary: Summary | None,
    until: int,
    first_rows: Mapping[Shard, int],
    scratch: str,
    pool: Executor,
) -> Partitions:
    """Partition the events from the summary's instant up to ``until``, and the pending rows.

    ``first_rows`` has the shards of those rows, each with the number of its first.
    """
    since = summary.until if summary else 0
    shards = [
        shard
        for shard in log.rows.shards
        if shard in first_rows or (span_of(shard)[1] >= since and span_of(shard)[0] < until)
    ] or log.rows.shards[-1:]  # Even no events need their columns' types.
    rows = sum(shard.rows for shard in shards)
    plan = Partitions(log.groupings, log.cuts, summary, since, until, _count(summary, rows), rows)
    groups = [shards[each.start : each.stop] for each in bunches([s.rows for s in shards])]
    blocks = [Shards.listed(log.folder, replace(log.rows, shards=group)) for group in groups]
    firsts = [[first_rows.get(shard, UNASKED) for shard in group] for group in groups]
    stems = [storage.join(scratch, f"events-{number}") for number in range(len(groups))]
    return replace(plan, files=(*pool.map(partial(_scatter, plan), blocks, firsts, stems),))


def bunches(sizes: Sequence[int]) -> list[range]:
    """Consecutive items in bunches that are each worth one task, going by their events."""
    most = min(EVENTS_AT_ONCE, max(-(-sum(sizes) // workers.slots()), _FEWEST_SHARED))
    numbers = (np.cumsum(sizes) - sizes) // most
    ends = [*(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(sizes)]
    return [range(start, end) for start, end in zip([0, *ends], ends, strict=False)]


def write_batches(location: str, batches: Iterable[pa.RecordBatch], schema: pa.Schema) -> None:
    """Write a scratch file."""
    with _created(location) as file:
        sink = pa.BufferedOutputStream(pa.PythonFile(file, "w"), 2**20)
        with pa.ipc.new_file(sink, schema) as writer:
            for batch in batches:
                writer.write_batch(batch)
        sink.detach()


def read_batches(location: str, numbers: Iterable[int]) -> Iterator[pa.RecordBatch]:
    """Some batches of a scratch file."""
    opened = pa.OSFile if storage.is_local(location) else storage.open_ranges
    with opened(location) as file:
        yield from map(pa.ipc.open_file(file).get_batch, numbers)


@contextmanager
def _created(location: str) -> Iterator[BinaryIO]:
    """As ``storage.create``, without waiting for the disk: no scratch file outlives a crash."""
    if not storage.is_local(location):
        with storage.create(location) as file:
            yield file
        return
    unfinished = f"{location}.{uuid.uuid4().hex[:8]}"  # A cluster may run a call twice.
    with storage.explain_full_disk(location):
        os.makedirs(os.path.dirname(location), exist_ok=True)
        with open(unfinished, "wb") as file:
            yield file
        os.replace(unfinished, location)


def _scatter(plan: Partitions, shards: Shards, firsts: Sequence[int], location: str) -> str:
    names = sorted({name for grouping in plan.groupings for name in grouping.reads.values()})
    blocks = shards.walk(range(len(shards)), all_columns=False)
    rows = pa.concat_batches([shards.columns(block, names) for block in blocks])
    sizes = [shard.rows for shard in shards.shard_of[shards.index_in_shard == 0]]
    numbers = np.concatenate(
        [
            np.full(size, UNASKED) if first == UNASKED else np.arange(first, first + size)
            for first, size in zip(firsts, sizes, strict=True)
        ]
    )
    for number, grouping in enumerate(plan.groupings):
        events = grouping.events(rows) | {"row": numbers}
        key, time = events["key"], events["time"]
        is_seen = (time >= plan.since) & (time < plan.until)
        kept = np.flatnonzero((key >= 0) & (is_seen | (numbers != UNASKED)))
        partition = _partition_of(key[kept], plan.count)
        ordered = pa.record_batch(events).take(kept[np.argsort(partition, kind="stable")])
        counts = np.bincount(partition, minlength=plan.count)
        parts = map(ordered.slice, np.cumsum(counts) - counts, counts)
        write_batches(f"{location}-{number}", parts, ordered.schema)
    return location


def _count(summary: Summary | None, events: int) -> int:
    """How many partitions: a power of two, so that each lies within one of the summary's."""
    load = events + (summary.size // _IDS_PER_EVENT if summary else 0)
    wanted = max(-(-load // EVENTS_AT_ONCE), min(workers.slots(), events // _FEWEST_SHARED), 1)
    return max(1 << (wanted - 1).bit_length(), summary.partitions if summary else 1)


def _partition_of(keys: np.ndarray, count: int) -> np.ndarray:
    # NumPy sorts the narrowest types by their digits, which is quickest.
    return (scramble(keys, "past") & np.uint64(count - 1)).astype(np.min_scalar_type(count))
