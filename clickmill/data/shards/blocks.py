"""Shards: Arrow IPC files of raw values, read in blocks of a fixed number of rows."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import Self

import numpy as np
import pyarrow as pa
import xxhash

from clickmill import storage
from clickmill.core.errors import ClickmillError, DamagedError, LaterFormat
from clickmill.formats.manifests import Shard
from clickmill.schema.columns import Schema
from clickmill.schema.rows import Rows
from clickmill.schema.rules import RowRule
from clickmill.scorer.id_lists import to_slots
from clickmill.storage.store import Manifests

FORMAT_VERSION = 1
#: Rows in each record batch but a shard's last. Part of the format: readers seek by it.
BLOCK_ROWS = 4096
_PARALLEL_FETCHES = 16
#: The sampler's 256 lanes open about 800 shards before the first one comes back to its own.
_OPEN_SHARDS = 2048
#: Read around a block's estimated place, and at the end of its shard for the footer.
_MARGIN_BYTES = 2**15
_VERSION = b"clickmill.format_version"
#: In each block's metadata: 16 hex digits for each column, so that one can be verified alone.
_CHECKSUMS = b"clickmill.checksums"


def write_shard(location: str, batch: pa.RecordBatch) -> None:
    """Write rows of raw values as one shard."""
    header = {_VERSION: str(FORMAT_VERSION), _CHECKSUMS: "xxh3"}
    schema = batch.schema.with_metadata(header)
    with storage.create(location) as file:
        # Without the buffer, each column of each block would take the GIL and a system call.
        sink = pa.BufferedOutputStream(pa.PythonFile(file, "w"), 2**20)
        with pa.ipc.new_file(sink, schema) as writer:
            for start in range(0, batch.num_rows, BLOCK_ROWS):
                # A slice shares its buffers with other blocks; this has those that readers get.
                message = batch.slice(start, BLOCK_ROWS).serialize()
                block = pa.ipc.read_record_batch(message, schema)
                checksums = "".join(map(_checksum, block.columns))
                writer.write_batch(block, custom_metadata={_CHECKSUMS: checksums})
        sink.detach()


def _checksum(column: pa.Array) -> str:
    hashed = xxhash.xxh3_64(seed=len(column))
    for buffer in filter(None, column.buffers()):
        hashed.update(buffer)
    return hashed.hexdigest()


@dataclass(eq=False)
class Shards:
    """The blocks of a preprocess output, numbered in the order of the data."""

    folder: str
    schema: Schema
    #: For each block: its ``Shard``, its number within that, and its rows.
    shard_of: np.ndarray
    index_in_shard: np.ndarray
    block_rows: np.ndarray
    _fetched: dict[int, pa.RecordBatch | None] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, manifests: Manifests) -> Self:
        """All the blocks of a run."""
        folder, manifest = manifests.folders["preprocess"], manifests.preprocess
        sizes = np.array([shard.rows for shard in manifest.shards])
        blocks = -(-sizes // BLOCK_ROWS)
        index = np.arange(blocks.sum()) - np.repeat(np.cumsum(blocks) - blocks, blocks)
        rows = np.minimum(np.repeat(sizes, blocks) - index * BLOCK_ROWS, BLOCK_ROWS)
        return cls(folder, manifest.schema, np.array(manifest.shards).repeat(blocks), index, rows)

    def __len__(self) -> int:
        return len(self.block_rows)

    def part(self, blocks: np.ndarray) -> "Shards":
        """Only these blocks, numbered from 0. That is all a task needs, and is cheap to send."""
        arrays = self.shard_of, self.index_in_shard, self.block_rows
        return Shards(self.folder, self.schema, *(array[blocks] for array in arrays))

    def origin(self, block: int) -> tuple[str, np.ndarray]:
        """What the block's rows are known by: their file's digest and their positions in it."""
        shard: Shard = self.shard_of[block]
        first = shard.position + self.index_in_shard[block] * BLOCK_ROWS
        return shard.digest, np.arange(first, first + self.block_rows[block])

    def inside(self, rule: RowRule, block: int) -> np.ndarray:
        """Which of a block's rows are in the rule."""
        digest, positions = self.origin(block)
        if self.schema.clock and rule.goes_by_time(digest):
            return rule.contains(digest, positions, self.times(block))
        return rule.contains(digest, positions)

    def held_by(self, rule: RowRule, block: int) -> bool | None:
        """As ``RowRule.holds``, for a block's rows. This reads nothing."""
        shard: Shard = self.shard_of[block]
        first = shard.position + int(self.index_in_shard[block]) * BLOCK_ROWS
        return rule.holds(shard.digest, first, first + int(self.block_rows[block]), shard.times)

    def times(self, block: int) -> np.ndarray:
        """The event times of a block's rows."""
        assert self.schema.clock is not None
        return self.column(block, self.schema.clock.column)

    @property
    def timezone(self) -> str:
        return self.schema.clock.timezone if self.schema.clock else "UTC"

    @cached_property
    def blocks_by_file(self) -> dict[str, list[int]]:
        """Each file's blocks, by its digest."""
        found: dict[str, list[int]] = {}
        for block, shard in enumerate(self.shard_of):
            found.setdefault(shard.digest, []).append(block)
        return found

    @cached_property
    def spans(self) -> dict[str, np.ndarray]:
        """By file, a row for each shard: its first and last time, its first block, its blocks."""
        found: dict[str, list[tuple[int, ...]]] = {}
        for block in np.flatnonzero(self.index_in_shard == 0).tolist():
            shard = self.shard_of[block]
            row = (*shard.times, block, -(-shard.rows // BLOCK_ROWS))
            found.setdefault(shard.digest, []).append(row)
        return {digest: np.array(rows) for digest, rows in found.items()}

    def read(self, block: int) -> pa.RecordBatch:
        """A block's columns, verified."""
        if (batch := self._fetched.get(block)) is not None:
            return batch
        return self._load(block, None)

    def column(self, block: int, name: str) -> np.ndarray:
        """One column without nulls, verified. From a local disk, no other gets read."""
        batch = self._fetched.get(block)
        return (self._load(block, name) if batch is None else batch)[name].to_numpy()

    def _load(self, block: int, only: str | None) -> pa.RecordBatch:
        path, index = self.shard_of[block].path, self.index_in_shard[block]
        try:
            reader = self._reader(path)
            if self._verified[block]:
                return reader.get_batch(index)
            batch, metadata = reader.get_batch_with_custom_metadata(index)
            _verify(batch, metadata, self.block_rows[block], only)
        except (pa.ArrowException, OSError, ValueError, KeyError) as error:
            location = storage.join(self.folder, path)
            if isinstance(error, FileNotFoundError):
                raise DamagedError.missing(location) from None
            # Arrow's own OSError has no number. Any other is the fault of a disk or a network.
            if isinstance(error, MemoryError | ClickmillError | ConnectionError) or getattr(
                error, "errno", None
            ):
                raise
            raise DamagedError.at(location, error) from None
        self._verified[block] = only is None and storage.is_local(self.folder)
        return batch

    def prefetch(self, blocks: Iterable[int], all_columns: bool = True) -> None:
        """Say which blocks are read next. Remote ones stay in memory, in place of earlier ones."""
        wanted = dict.fromkeys(blocks)
        new = [block for block in wanted if block not in self._fetched]
        self._fetched = {block: self._fetched.get(block) for block in wanted}
        if not storage.is_local(self.folder):
            with ThreadPoolExecutor(_PARALLEL_FETCHES) as pool:
                self._fetched |= dict(zip(new, pool.map(self.read, new), strict=True))
        elif all_columns:
            for block in new:
                self._read_ahead(block)

    def _read_ahead(self, block: int) -> None:
        """Have the kernel start reading. A block's exact place would take a read to find."""
        shard: Shard = self.shard_of[block]
        with suppress(FileNotFoundError), open(f"{self.folder}/{shard.path}", "rb", 0) as file:
            size = file.seek(0, os.SEEK_END)
            length = size * BLOCK_ROWS // shard.rows
            for start, count in ((size, 0), (int(self.index_in_shard[block]) * length, length)):
                stretch = max(start - _MARGIN_BYTES, 0), count + 2 * _MARGIN_BYTES
                os.posix_fadvise(file.fileno(), *stretch, os.POSIX_FADV_WILLNEED)

    @cached_property
    def _verified(self) -> np.ndarray:
        """Training comes back to a block many times while it is mapped."""
        return np.zeros(len(self), bool)

    @cached_property
    def _reader(self) -> Callable[[str], pa.ipc.RecordBatchFileReader]:
        return lru_cache(_OPEN_SHARDS)(partial(_open, self.folder))


def _open(folder: str, path: str) -> pa.ipc.RecordBatchFileReader:
    location = storage.join(folder, path)
    if storage.is_local(location):
        with pa.memory_map(location) as file:  # The mapping outlives the file descriptor.
            reader = pa.ipc.open_file(file.read_buffer())
    else:
        reader = pa.ipc.open_file(storage.open_ranges(location))
    LaterFormat.refuse(location, int((reader.schema.metadata or {})[_VERSION]), FORMAT_VERSION)
    return reader


def _verify(
    batch: pa.RecordBatch, metadata: pa.KeyValueMetadata | None, rows: int, only: str | None
) -> None:
    if batch.num_rows != rows:
        raise ValueError("a block has lost rows")
    if _CHECKSUMS not in (batch.schema.metadata or {}) and not metadata:
        return  # Release 0.1.0 wrote it.
    stored = (metadata or {}).get(_CHECKSUMS, b"").decode()
    if only is None:
        found = "".join(map(_checksum, batch.columns))
    else:
        found, stored = _checksum(batch[only]), stored[16 * batch.schema.names.index(only) :][:16]
    if found != stored:
        raise ValueError("it does not match its checksum")


def to_rows(batch: pa.RecordBatch, schema: Schema, index: np.ndarray) -> Rows:
    """The indexed rows, as the arrays that models take."""
    rows, each = Rows.blank(schema, len(index)), np.arange(len(index))
    copy_rows(batch.take(index), schema, each, rows, each)
    return rows


def copy_rows(
    batch: pa.RecordBatch, schema: Schema, picks: np.ndarray, into: Rows, targets: np.ndarray
) -> None:
    """Put picked rows of a batch that is no slice in the target places, unless negative."""
    # Imported here, because a run with nothing to do should not load Numba.
    from clickmill.data.shards.gather import gather

    batch.validate()
    gather(batch, schema.dense, picks, into.dense, targets)
    gather(batch, schema.sparse, picks, into.ids, targets)
    for name, values in ((schema.label, into.labels), *into.extras.items()):
        gather(batch, (name,), picks, values[:, None], targets)
    start = len(schema.sparse)
    for name, slots in schema.multi_hot:
        picks, targets = picks[targets >= 0], targets[targets >= 0]
        ids = to_slots(batch[name].take(picks), slots, name in schema.keep_last)
        into.ids[targets, start : start + slots] = ids
        start += slots
