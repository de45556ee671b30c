"""Shards: Arrow IPC files of raw values, read in blocks of a fixed number of rows."""

import functools
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from clickmill import storage
from clickmill.core.errors import DamagedError
from clickmill.core.manifests import PreprocessManifest
from clickmill.core.schema import Rows, Schema
from clickmill.ingest.columns import to_slots
from clickmill.storage.store import load_manifest

FORMAT_VERSION = 1
#: Rows in each record batch but a shard's last. Part of the format: readers seek by it.
BLOCK_ROWS = 4096
_PARALLEL_FETCHES = 16


def write_shard(location: str, batch: pa.RecordBatch) -> None:
    """Write rows of raw values as one shard."""
    schema = batch.schema.with_metadata({"clickmill.format_version": str(FORMAT_VERSION)})
    with storage.create(location) as file:
        # Without the buffer, each column of each block would take the GIL and a system call.
        sink = pa.BufferedOutputStream(pa.PythonFile(file, "w"), 2**20)
        with pa.ipc.new_file(sink, schema) as writer:
            writer.write_table(pa.table(batch), BLOCK_ROWS)
        sink.detach()


class Shards:
    """The blocks of a preprocess output, numbered in the order of the data."""

    def __init__(self, folder: str) -> None:
        manifest = load_manifest(folder, PreprocessManifest)
        self.folder, self.schema, self._shards = folder, manifest.schema, manifest.shards
        sizes = np.array([shard.rows for shard in self._shards])
        blocks = -(-sizes // BLOCK_ROWS)
        self._shard_of = np.repeat(np.arange(len(sizes)), blocks)
        self._index_in_shard = np.concatenate([np.arange(count) for count in blocks])
        self.block_rows = np.minimum(
            sizes[self._shard_of] - self._index_in_shard * BLOCK_ROWS, BLOCK_ROWS
        )
        self._reader = functools.lru_cache(maxsize=256)(self._open)
        self._fetched: dict[int, pa.RecordBatch] = {}

    def origin(self, block: int) -> tuple[str, np.ndarray]:
        """What the block's rows are known by: their file's digest and their positions in it."""
        shard = self._shards[self._shard_of[block]]
        first = shard.position + self._index_in_shard[block] * BLOCK_ROWS
        return shard.digest, np.arange(first, first + self.block_rows[block])

    def read(self, block: int) -> pa.RecordBatch:
        """A block's columns. From a local disk, only those that are used get read."""
        if (batch := self._fetched.get(block)) is not None:
            return batch
        return self._reader(int(self._shard_of[block])).get_batch(self._index_in_shard[block])

    def prefetch(self, blocks: Iterable[int]) -> None:
        """Fetch remote blocks side by side, and keep these in memory in place of earlier ones."""
        if storage.is_local(self.folder):
            return
        wanted = [*dict.fromkeys(blocks)]
        self._fetched = {block: self._fetched[block] for block in wanted if block in self._fetched}
        with ThreadPoolExecutor(_PARALLEL_FETCHES) as pool:
            self._fetched = dict(zip(wanted, pool.map(self.read, wanted), strict=True))

    def _open(self, shard: int) -> pa.ipc.RecordBatchFileReader:
        location = storage.join(self.folder, self._shards[shard].path)
        try:
            opener = pa.memory_map if storage.is_local(location) else storage.open_ranges
            return pa.ipc.open_file(opener(location))
        except (FileNotFoundError, pa.ArrowInvalid) as error:
            raise DamagedError(
                f"The shard {location} is gone or damaged ({error}). "
                "Run again with --redo preprocess."
            ) from None


def to_rows(batch: pa.RecordBatch, schema: Schema, index: np.ndarray) -> Rows:
    """The indexed rows, as the arrays that models take."""
    rows = Rows.blank(schema, len(index))
    copy_rows(batch, schema, index, rows, np.arange(len(index)))
    return rows


def copy_rows(
    batch: pa.RecordBatch, schema: Schema, picks: np.ndarray, into: Rows, targets: np.ndarray
) -> None:
    """Put the picked rows in the target places."""
    # Imported here, because a run with nothing to do should not load Numba.
    from clickmill.dataset.gather import gather

    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
    into.labels[targets] = columns[schema.label].to_numpy()[picks]
    gather([columns[name] for name in schema.dense], picks, into.dense, targets)
    gather([columns[name] for name in schema.sparse], picks, into.ids, targets)
    for name, values in into.extras.items():
        gather([columns[name]], picks, values[:, None], targets)
    start = len(schema.sparse)
    for name, slots in schema.multi_hot:
        into.ids[targets, start : start + slots] = to_slots(columns[name].take(picks), slots)
        start += slots
