"""Shards: Arrow IPC files of raw values, read in blocks of a fixed number of rows."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from itertools import chain, islice
from typing import Self

import numpy as np
import pyarrow as pa
import xxhash

from clickmill import storage
from clickmill.core.errors import ClickmillError, DamagedError, LaterFormat
from clickmill.formats.manifests import PreprocessManifest, Shard
from clickmill.schema.columns import Schema
from clickmill.schema.rows import Rows
from clickmill.schema.rules import RowRule
from clickmill.storage.store import Manifests

FORMAT_VERSION = 1
#: Rows in each record batch but a shard's last. Part of the format: readers seek by it.
BLOCK_ROWS = 4096
_PARALLEL_FETCHES = 16
#: ``Shards.walk`` prefetches this many blocks at a time. Remote ones are held in memory.
_PREFETCHED_BLOCKS = 128
#: The sampler's 256 lanes open about 800 shards before the first one comes back to its own.
_OPEN_SHARDS = 2048
#: Read around a block's estimated place, and at the end of its shard for the footer.
_MARGIN_BYTES = 2**15
_VERSION = b"clickmill.format_version"
#: In each block's metadata: 16 hex digits for each column, so that one can be verified alone.
_CHECKSUMS = b"clickmill.checksums"


def write_shard(location: str, rows: pa.RecordBatch | Iterable[pa.RecordBatch]) -> None:
    """Write rows of raw values as one shard. Each batch but the last must fill whole blocks."""
    header = {_VERSION: str(FORMAT_VERSION), _CHECKSUMS: "xxh3"}
    batches = iter([rows] if isinstance(rows, pa.RecordBatch) else rows)
    first = next(batches)
    schema = first.schema.with_metadata(header)
    with storage.create(location) as file:
        # Without the buffer, each column of each block would take the GIL and a system call.
        sink = pa.BufferedOutputStream(pa.PythonFile(file, "w"), 2**20)
        with pa.ipc.new_file(sink, schema) as writer:
            for batch in chain([first], batches):
                for start in range(0, batch.num_rows, BLOCK_ROWS):
                    # Checksum the buffers that a reader gets. A slice shares its own with others.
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
    #: For each block: its ``Shard``, its index within the shard, and its number of rows.
    shard_of: np.ndarray
    index_in_shard: np.ndarray
    block_rows: np.ndarray
    _fetched: dict[int, pa.RecordBatch | None] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, manifests: Manifests) -> Self:
        """All the blocks of a run."""
        return cls.listed(manifests.folders["preprocess"], manifests.preprocess)

    @classmethod
    def listed(cls, folder: str, manifest: PreprocessManifest) -> Self:
        """The blocks of the shards that a manifest lists, relative to its folder."""
        sizes = np.array([shard.rows for shard in manifest.shards])
        blocks = -(-sizes // BLOCK_ROWS)
        index = np.arange(blocks.sum()) - np.repeat(np.cumsum(blocks) - blocks, blocks)
        rows = np.minimum(np.repeat(sizes, blocks) - index * BLOCK_ROWS, BLOCK_ROWS)
        return cls(folder, manifest.schema, np.array(manifest.shards).repeat(blocks), index, rows)

    def __len__(self) -> int:
        return len(self.block_rows)

    def parts(self, blocks: np.ndarray, size: int) -> list["Shards"]:
        """Copies with ``size`` of the blocks each, numbered from 0. They are cheap to send."""
        arrays = self.shard_of, self.index_in_shard, self.block_rows
        groups = (blocks[start : start + size] for start in range(0, len(blocks), size))
        return [Shards(self.folder, self.schema, *(a[group] for a in arrays)) for group in groups]

    def origin(self, block: int) -> tuple[str, np.ndarray]:
        """The identity of a block's rows: their file's digest, and their positions in the file."""
        shard: Shard = self.shard_of[block]
        first = shard.position + self.index_in_shard[block] * BLOCK_ROWS
        return shard.digest, np.arange(first, first + self.block_rows[block])

    def inside(self, rule: RowRule, block: int) -> np.ndarray:
        """A mask of the block's rows that are in the rule."""
        digest, positions = self.origin(block)
        if self.schema.clock and rule.goes_by_time(digest):
            return rule.contains(digest, positions, self.times(block))
        return rule.contains(digest, positions)

    def held_by(self, rule: RowRule, block: int) -> bool | None:
        """Whether the rule has all of a block's rows or none. None if only reading could tell."""
        shard: Shard = self.shard_of[block]
        first = shard.position + int(self.index_in_shard[block]) * BLOCK_ROWS
        return rule.holds(shard.digest, first, first + int(self.block_rows[block]), shard.times)

    def times(self, block: int) -> np.ndarray:
        """The event times of a block's rows. Without a time column, they are all 0."""
        if self.schema.clock is None:
            return np.zeros(self.block_rows[block], np.int64)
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
        """Read a block, and verify its checksums."""
        batch = self._fetched.get(block)
        return self._load(block, None) if batch is None else batch

    def column(self, block: int, name: str) -> np.ndarray:
        """Read and verify a column that has no nulls. On a local disk, only it is read."""
        batch = self._fetched.get(block)
        return (self._load(block, [name]) if batch is None else batch)[name].to_numpy()

    def columns(self, block: int, names: Sequence[str]) -> pa.RecordBatch:
        """Read and verify some of a block's columns. On a local disk, only they are read."""
        batch = self._fetched.get(block)
        return (self._load(block, names) if batch is None else batch).select(names)

    def _load(self, block: int, only: Sequence[str] | None) -> pa.RecordBatch:
        shard: Shard = self.shard_of[block]
        batch = self._load_file(block, shard.path, only)
        for path in shard.added:
            if only and {*only} <= {*batch.schema.names}:
                break
            more = self._load_file(block, path, only)
            names = [*batch.schema.names, *more.schema.names]
            batch = pa.record_batch([*batch.columns, *more.columns], names)
        self._verified[block] |= only is None and storage.is_local(self.folder)
        return batch

    def _load_file(self, block: int, path: str, only: Sequence[str] | None) -> pa.RecordBatch:
        index = self.index_in_shard[block]
        try:
            reader = self._reader(path)
            if self._verified[block]:
                return reader.get_batch(index)
            batch, metadata = reader.get_batch_with_custom_metadata(index)
            if batch.num_rows != self.block_rows[block]:
                raise ValueError("a block has lost rows")
            for name in [None] if only is None else {*only} & {*batch.schema.names}:
                _verify(batch, metadata, name)
        except (pa.ArrowException, OSError, ValueError, KeyError) as error:
            location = storage.join(self.folder, path)
            if isinstance(error, FileNotFoundError):
                raise DamagedError.missing(location) from None
            # Arrow's own OSError has no errno. One that has comes from the disk or the network.
            errno = getattr(error, "errno", None)
            if errno or isinstance(error, MemoryError | ClickmillError | ConnectionError):
                raise
            raise DamagedError.at(location, error) from None
        return batch

    def walk(self, blocks: Iterable[int], all_columns: bool = True) -> Iterator[int]:
        """Yield the blocks in order, prefetching them in groups for the caller to read."""
        remaining = iter(blocks)
        while group := [*islice(remaining, _PREFETCHED_BLOCKS)]:
            self.prefetch(group, all_columns)
            yield from group

    def prefetch(self, blocks: Iterable[int], all_columns: bool = True) -> None:
        """Start loading these blocks. Remote blocks stay in memory until the next call."""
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
        """Have the kernel read around the block's estimated offset: the exact one costs a read."""
        shard: Shard = self.shard_of[block]
        for path in (shard.path, *shard.added):
            with suppress(FileNotFoundError), open(f"{self.folder}/{path}", "rb", 0) as file:
                size = file.seek(0, os.SEEK_END)
                length = size * BLOCK_ROWS // shard.rows
                for start, count in ((size, 0), (int(self.index_in_shard[block]) * length, length)):
                    stretch = max(start - _MARGIN_BYTES, 0), count + 2 * _MARGIN_BYTES
                    os.posix_fadvise(file.fileno(), *stretch, os.POSIX_FADV_WILLNEED)

    @cached_property
    def _verified(self) -> np.ndarray:
        """Which mapped blocks need no second verification. Training reads each many times."""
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


def _verify(batch: pa.RecordBatch, metadata: pa.KeyValueMetadata | None, only: str | None) -> None:
    if _CHECKSUMS not in (batch.schema.metadata or {}) and not metadata:
        return  # The shard has no checksums.
    stored = (metadata or {}).get(_CHECKSUMS, b"").decode()
    if only is None:
        found = "".join(map(_checksum, batch.columns))
    else:
        found, stored = _checksum(batch[only]), stored[16 * batch.schema.names.index(only) :][:16]
    if found != stored:
        raise ValueError("it does not match its checksum")


def to_rows(batch: pa.RecordBatch, schema: Schema, index: np.ndarray | None = None) -> Rows:
    """The indexed rows, or else all, as the arrays that models take."""
    index = np.arange(len(batch)) if index is None else index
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
    for name, values in ((schema.label, into.labels), *into.extras.items()):
        gather(batch, (name,), picks, values[:, None], targets)
    # Single values fill the first slots of each tensor.
    gather(batch, schema.dense, picks, into.dense, targets)
    gather(batch, schema.sparse, picks, into.ids, targets)
    for kind, features in schema.layout.by_kind.items():
        if kind.to_slots:
            picks, targets = picks[targets >= 0], targets[targets >= 0]
            for feature in features:
                into.of(feature)[targets] = kind.to_slots(batch[feature.name].take(picks), feature)
