"""Counting ids exactly in bounded memory: sorted runs go to the store, and are merged in passes."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial

import numba
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickmill import storage
from clickmill.core.events import Events
from clickmill.core.workers import executor, slots
from clickmill.data.shards.blocks import Shards
from clickmill.data.shards.row_sets import RowSet, Selection
from clickmill.scorer.kinds.multi_hot import to_slots

_BLOCKS_PER_RUN = 128
_IDS_PER_BATCH = 2**14
_RUNS_PER_MERGE = 16
_SCHEMA = pa.schema([("id", pa.int64()), ("count", pa.int64())])
_SLOT_BITS = 16
_DIGIT_BITS = 11
_SPREAD = np.uint64(0x9E3779B97F4A7C15)

#: Sorted, distinct ids, and how often each was seen.
Counts = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Wanted:
    """The features that read a table, and which of their ids to keep."""

    features: Sequence[str]
    min_count: int
    most: int | None
    #: Sorted ids that are kept if they are seen at all.
    known: np.ndarray


@dataclass(frozen=True)
class _Run:
    """Sorted counts of one table, stored as consecutive batches of an Arrow file."""

    location: str
    batches: range


def count_ids(rows: RowSet, wanted: Sequence[Wanted], scratch: str, events: Events) -> list[Counts]:
    """Count each table's wanted ids. A missing value counts as id -1, and an empty list as none."""
    blocks = np.flatnonzero(rows.counts)
    size = min(_BLOCKS_PER_RUN, -(-len(blocks) // slots()))
    parts = rows.shards.parts(blocks, size)
    selections = [rows.selection.within(part) for part in parts]
    locations = [f"{scratch}/0/{number}" for number in range(len(parts))]
    spill, spilled, done = partial(_spill, [each.features for each in wanted]), [], 0
    with executor() as pool:
        for number, runs in enumerate(pool.map(spill, parts, selections, locations)):
            spilled.append(runs)
            done += int(rows.counts[blocks[number * size :][:size]].sum())
            events.progress("count ids", done, rows.rows)
        columns = _merge_down(pool, [[*runs] for runs in zip(*spilled, strict=True)], scratch)
        counts = list(pool.map(_choose, columns, wanted))
    storage.remove(scratch)
    return counts


def most_frequent(counted: Counts, most: int | None) -> Counts:
    """The ``most`` commonest ids. Ties go to the lower id, so the result is deterministic."""
    ids, counts = counted
    if most is None or len(ids) <= most:
        return counted
    kept = np.sort(np.argsort(-counts, kind="stable")[:most])
    return ids[kept], counts[kept]


def add_up(parts: Sequence[Counts]) -> Counts:
    """Merge several counts into one."""
    nothing = np.empty(0, np.int64)
    ids, counts = (np.concatenate(each) for each in zip((nothing, nothing), *parts, strict=True))
    if not len(ids):
        return ids, counts
    order = np.argsort(ids, kind="stable")
    ids = ids[order]
    starts = np.flatnonzero(np.concatenate([[True], ids[1:] != ids[:-1]]))
    return ids[starts], np.add.reduceat(counts[order], starts)


def _spill(
    tables: Sequence[Sequence[str]], shards: Shards, selection: Selection, location: str
) -> list[_Run]:
    blocks, widths = range(len(shards)), shards.schema.slots
    shards.prefetch(blocks)
    batches = [shards.read(block) for block in blocks]
    masks = [selection.mask(shards, block) for block in blocks]
    filters = [None if mask.all() else pa.array(mask) for mask in masks]

    def counted(name: str, width: int) -> list[Counts]:
        chosen = zip((batch[name] for batch in batches), filters, strict=True)
        column = pa.chunked_array([a if mask is None else a.filter(mask) for a, mask in chosen])
        missing = column.null_count
        if name in shards.schema.keep_last:
            padded = (to_slots(lists, width, last=True) for lists in column.chunks)
            column, missing = pa.chunked_array([ids[ids >= 0] for ids in padded], pa.int64()), 0
        elif name not in shards.schema.sparse:
            column, missing = pc.list_flatten(pc.list_slice(column, 0, width)), 0
        present = tally(column.combine_chunks().drop_null().to_numpy())
        return [(np.array([-1]), np.array([missing])), present] if missing else [present]

    def of_table(names: Sequence[str]) -> list[Counts]:
        parts = [part for name in names for part in counted(name, widths[name])]
        return [add_up(parts)] if len(names) > 1 else parts

    return _write(location, map(of_table, tables))


def _merge_down(pool: Executor, columns: list[list[_Run]], scratch: str) -> list[list[_Run]]:
    level = 0
    while len(columns[0]) > _RUNS_PER_MERGE:
        level += 1
        futures = [
            [
                pool.submit(_merge, runs[n : n + _RUNS_PER_MERGE], f"{scratch}/{level}/{c}-{n}")
                for n in range(0, len(runs), _RUNS_PER_MERGE)
            ]
            for c, runs in enumerate(columns)
        ]
        columns = [[future.result() for future in column] for column in futures]
        storage.remove(f"{scratch}/{level - 1}")
    return columns


def _merge(runs: Sequence[_Run], location: str) -> _Run:
    return _write(location, [_merged(runs)])[0]


def _choose(runs: Sequence[_Run], wanted: Wanted) -> Counts:
    kept, held = [], 0
    for ids, counts in _merged(runs):
        near = wanted.known[slice(*np.searchsorted(wanted.known, [ids[0] - 1, ids[-1]], "right"))]
        chosen = (counts >= wanted.min_count) | np.isin(ids, near)
        kept.append((ids[chosen], counts[chosen]))
        held += len(kept[-1][0])
        if wanted.most is not None and held > 2 * wanted.most:
            kept, held = [most_frequent(add_up(kept), wanted.most)], wanted.most
    return most_frequent(add_up(kept), wanted.most)


def _merged(runs: Sequence[_Run]) -> Iterator[Counts]:
    """Merge the runs, yielding counts in order of id. One batch of each run is in memory."""
    readers = [_read(run) for run in runs]
    heads = {reader: head for reader in readers if (head := next(reader, None))}
    while heads:
        bound, taken = min(ids[-1] for ids, _ in heads.values()), []
        for reader, (ids, counts) in [*heads.items()]:
            end = np.searchsorted(ids, bound, "right")
            taken.append((ids[:end], counts[:end]))
            if rest := (ids[end:], counts[end:]) if end < len(ids) else next(reader, None):
                heads[reader] = rest
            else:
                del heads[reader]
        yield add_up(taken)


def _write(location: str, runs: Iterable[Iterable[Counts]]) -> list[_Run]:
    written, batches = [], 0
    with storage.create(location) as file, pa.ipc.new_file(file, _SCHEMA) as writer:
        for run in runs:
            first = batches
            for ids, counts in run:
                for start in range(0, len(ids), _IDS_PER_BATCH):
                    part = slice(start, start + _IDS_PER_BATCH)
                    writer.write_batch(pa.record_batch([ids[part], counts[part]], _SCHEMA))
                    batches += 1
            written.append(_Run(location, range(first, batches)))
    return written


def _read(run: _Run) -> Iterator[Counts]:
    with storage.open_ranges(run.location) as file:
        reader = pa.ipc.open_file(file)
        for index in run.batches:
            batch = reader.get_batch(index)
            yield batch["id"].to_numpy(), batch["count"].to_numpy()


@numba.njit(nogil=True, cache=True)
def tally(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct ids in rising order, and their counts. No id may be negative."""
    ids, counts = _sorted(*_bunched(ids))
    distinct, totals = np.empty(len(ids), np.int64), np.zeros(len(ids), np.int64)
    last = -1
    for index in range(len(ids)):
        last += index == 0 or ids[index] != ids[index - 1]
        distinct[last] = ids[index]
        totals[last] += counts[index]
    return distinct[: last + 1], totals[: last + 1]


@numba.njit(nogil=True, cache=True)
def _bunched(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pre-count ids in a small hash table. A collision evicts an id, so the result has repeats."""
    held, times = np.zeros(2**_SLOT_BITS, ids.dtype), np.zeros(2**_SLOT_BITS, np.uint32)
    out, counts = np.empty(len(ids) + 1, ids.dtype), np.empty(len(ids) + 1, np.uint32)
    end = np.uint64(0)
    for each in ids:
        slot = np.uint64(each) * _SPREAD >> np.uint64(64 - _SLOT_BITS)
        other, count = held[slot], times[slot]
        out[end], counts[end] = other, count  # Written always, because a branch would cost more.
        end += np.uint64((other != each) & (count > 0))
        held[slot], times[slot] = each, count * (other == each) + 1
    for index in range(len(held)):
        out[end], counts[end] = held[index], times[index]
        end += np.uint64(times[index] > 0)
    return out[:end], counts[:end]


@numba.njit(nogil=True, cache=True)
def _sorted(ids: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Radix-sort the ids together with their counts."""
    next_ids, next_counts, mask = np.empty_like(ids), np.empty_like(counts), 2**_DIGIT_BITS - 1
    for shift in range(0, 8 * ids.itemsize, _DIGIT_BITS):
        places = np.zeros(mask + 2, np.int64)
        for each in ids:
            places[(each >> shift & mask) + 1] += 1
        for digit in range(mask):
            places[digit + 1] += places[digit]
        for index in range(len(ids)):
            digit = ids[index] >> shift & mask
            next_ids[places[digit]], next_counts[places[digit]] = ids[index], counts[index]
            places[digit] += 1
        ids, next_ids, counts, next_counts = next_ids, ids, next_counts, counts
    return ids, counts
