"""Summaries in the store: each key's last ids and its sums, from the events before an instant.

A row whose cut is no earlier needs only the summary and the later events.
"""

from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa
import xxhash

from clickmill import storage
from clickmill.data.histories.event_log import EventLog, span_of
from clickmill.storage.store import Output, Store

KIND = "past_summary"
#: Reading an event again on each of a few nights costs about as much as rewriting so many ids.
_IDS_PER_EVENT = 12


@dataclass(frozen=True)
class Summary:
    """A stored summary. It has a file for each grouping and partition of the keys."""

    output: Output
    until: int
    partitions: int
    #: How many ids and keys it holds.
    size: int
    checksums: dict[str, str]

    @classmethod
    def of(cls, output: Output) -> Self:
        record = output.manifest
        return cls(output, *(record[key] for key in ("until", "partitions", "size", "checksums")))

    def is_due(self, log: EventLog) -> bool:
        """Whether to store a newer one. Until then, reading the later events again costs less."""
        later = sum(shard.rows for shard in log.rows.shards if span_of(shard)[1] >= self.until)
        return later * _IDS_PER_EVENT >= self.size

    def read(self, grouping: int, partition: int) -> pa.RecordBatch:
        """The totals of a partition's keys. If there are now more partitions, of others' too."""
        name = _name(grouping, partition % self.partitions)
        location = storage.join(self.output.path, name)
        with (
            storage.checked_copy(location, self.checksums[name]) as path,
            pa.memory_map(path) as file,
        ):
            return pa.ipc.open_stream(file.read_buffer()).read_next_batch()


@dataclass(frozen=True)
class SummaryFile:
    """One written file of a summary."""

    name: str
    checksum: str
    size: int


def summary_key(log: EventLog, until: int) -> str:
    """The store's key of a summary. It begins with the instant, so that a listing shows that."""
    return f"{until}_{log.key_before(until)}"


def newest_summary(store: Store, log: EventLog, cut: int) -> Summary | None:
    """The latest summary that is true of this log, and that a row with this cut can use."""
    listed = {*storage.names(storage.join(store.root, KIND))}
    starts = (name.partition("_")[0] for name in listed)
    for until in sorted({int(start) for start in starts if start.isdecimal()}, reverse=True):
        key = summary_key(log, until)
        if until <= cut and key in listed and (output := store.find(KIND, key)):
            return Summary.of(output)
    return None


def write_totals(folder: str, grouping: int, partition: int, totals: pa.RecordBatch) -> SummaryFile:
    """Write one file of a summary."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, totals.schema) as writer:
        writer.write_batch(totals)
    name, content = _name(grouping, partition), sink.getvalue()
    storage.write_bytes(storage.join(folder, name), content)
    return SummaryFile(name, xxhash.xxh3_128_hexdigest(content), len(content) // 8)


def summary_manifest(until: int, partitions: int, files: list[SummaryFile]) -> dict[str, Any]:
    """What ``Summary.of`` reads."""
    size, checksums = sum(file.size for file in files), {f.name: f.checksum for f in files}
    return {"until": until, "partitions": partitions, "size": size, "checksums": checksums}


def _name(grouping: int, partition: int) -> str:
    return f"{grouping}-{partition:05d}.arrow"
