"""Adding one side table's columns to the log's shards, as shards of their own.

An added shard is a ``joined`` output, whose key is a hash of its values. So its path stays the
same for as long as its values do, whatever becomes of the side table. A ``matches`` output lists
those of one log file, under a key of its inputs, so that only what may have changed is joined.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, islice
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import xxhash

from clickmill import storage
from clickmill.core import workers
from clickmill.core.errors import ClickmillError
from clickmill.core.events import Events
from clickmill.core.hashing import fingerprint
from clickmill.data.joins import spreading
from clickmill.data.joins.matching import NO_MATCH, KeyedRows, blocks_of, match
from clickmill.data.joins.side_rows import SideRows
from clickmill.data.joins.sides import JOIN_VERSION, Side
from clickmill.data.shards.blocks import BLOCK_ROWS, write_shard
from clickmill.data.shards.timeline import group_by_day
from clickmill.formats.manifests import ParsedFile, Shard
from clickmill.schema.columns import Clock, Schema
from clickmill.storage.store import Output, Spec, Store

T = TypeVar("T")
#: The names of a shard's added files: the columns that histories need, and the others.
FOR_PAST, OTHERS = "past.arrow", "joined.arrow"
#: By those names, the columns of each file.
Groups = Mapping[str, list[str]]
_STEP_ROWS = 4 * BLOCK_ROWS
_READS_AT_ONCE = 16


@dataclass(frozen=True)
class LogFile:
    """A file of the log, its shards, and the outputs that hold what was added to them."""

    file: ParsedFile
    shards: list[Shard]
    uses: tuple[Output, ...] = ()


def with_side(
    spec: Spec, schema: Schema, side: Side, for_past: set[str], logs: list[LogFile], events: Events
) -> list[LogFile]:
    """The files with the side table's columns. One that only histories read gets ``for_past``."""
    store, table = Store(spec.store), side.rows.table
    keys = [schema.key_column(name) for name in side.join.settings.on]
    settings = [JOIN_VERSION, keys, table.keys, table.columns, _hash([side.rows.unmatched])]
    side_before = _versions(table.shards)

    def groups_of(log: LogFile) -> Groups:
        others = [] if log.file.role == "past" else [n for n in table.columns if n not in for_past]
        groups = {FOR_PAST: [name for name in table.columns if name in for_past], OTHERS: others}
        return {name: columns for name, columns in groups.items() if columns}

    def key_of(log: LogFile) -> str:
        paths = [[s.path, *(s.added if side.join.is_chained else ())] for s in log.shards]
        last = max(shard.times[1] for shard in log.shards if shard.times) if table.time else None
        return fingerprint([settings, groups_of(log), paths, side_before(last)])

    def stored(log: LogFile) -> LogFile | None:
        if not groups_of(log):
            return log
        output = None if spec.redo else store.find("matches", key_of(log))
        return output and _with_added(spec, table.name, log, output)

    def record(log: LogFile, parts: list[dict[str, Any]]) -> LogFile | None:
        output = store.produce("matches", key_of(log), lambda _: _summary(parts), spec.redo)
        if output.manifest["shards"] != (summary := _summary(parts))["shards"]:
            store.discard(output.path)  # Another release of Arrow may give other bytes.
            output = store.produce("matches", key_of(log), lambda _: summary)
        return _with_added(spec, table.name, log, output)

    with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
        found = [*pool.map(stored, logs)]
        waiting = {number: log for number, log in enumerate(logs) if found[number] is None}
        jobs = [(shard, groups_of(log)) for log in waiting.values() for shard in log.shards]
        adder = _Adder(store.root, spec.redo, side.rows, side.most_picks, schema.clock)
        parts = _joined_shards(adder, keys, jobs, events)
        done = {
            n: pool.submit(record, log, [*islice(parts, len(log.shards))])
            for n, log in waiting.items()
        }
        found = [
            done[number].result() if number in done else log for number, log in enumerate(found)
        ]
    return [log or _lost(spec, table.name) for log in found]


def _lost(spec: Spec, name: str) -> LogFile:
    raise ClickmillError(f"The join of {name} was deleted from {spec.store} just now. Run again.")


def _versions(shards: Sequence[Shard]) -> Callable[[int | None], str]:
    """The function from a time to a hash of the shards that have a row before it, or of all."""
    ordered = sorted((shard.times[0] if shard.times else 0, shard.path) for shard in shards)
    hashes = [*accumulate(ordered, lambda *both: fingerprint(both), initial="")]
    return lambda time: hashes[-1 if time is None else bisect_left(ordered, (time, ""))]


def _summary(parts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The manifest of a ``matches`` output, from the results for a file's shards."""
    rows, matched = (sum((part[n] for part in parts), Counter[str]()) for n in ("rows", "matched"))
    days = {date: [rows[date], matched[date]] for date in sorted(rows)}
    return {"shards": [part["keys"] for part in parts], "days": days}


def _with_added(spec: Spec, table: str, log: LogFile, matches: Output) -> LogFile | None:
    """The file with the added shards that the output lists. None if one of them is gone."""
    store, manifest = Store(spec.store), matches.manifest
    shards, uses = [], [*log.uses, matches]
    for shard, keys in zip(log.shards, manifest["shards"], strict=True):
        added = [*shard.added]
        for name, key in sorted(keys.items()):
            if not (output := store.find("joined", key)):
                return None
            uses.append(output)
            added.append(f"{storage.relative(output.path, spec.folder)}/{name}")
        shards.append(replace(shard, added=(*added,)))
    days = {date: (rows, matched) for date, (rows, matched) in manifest["days"].items()}
    return LogFile(replace(log.file, matches=log.file.matches | {table: days}), shards, (*uses,))


@dataclass(frozen=True)
class _Adder:
    """Writes added shards, in any process."""

    store: str
    redo: str | None
    side: SideRows
    most_picks: int
    clock: Clock | None

    def add(self, jobs: Sequence[tuple[Shard, Groups, np.ndarray]]) -> list[dict[str, Any]]:
        """For each shard and its events' side rows: its outputs' keys, and its counts by date."""
        names = [*dict.fromkeys(n for _, groups, _ in jobs for own in groups.values() for n in own)]
        every = np.concatenate([rows for _, _, rows in jobs])
        # A task has several shards only if all their side rows fit in memory together.
        shared = self.side.pick(every, names) if len(every) <= self.most_picks else None

        def batches(start: int, stop: int, columns: list[str]) -> Iterator[pa.RecordBatch]:
            for first in range(start, stop, self.most_picks):
                span = slice(first, min(first + self.most_picks, stop))
                picked, places = shared or self.side.pick(every[span], columns)
                picked, places = picked.select(columns), places[span] if shared else places
                for step in range(0, len(places), _STEP_ROWS):
                    yield picked.take(places[step : step + _STEP_ROWS])

        results, start = [], 0
        for shard, groups, rows in jobs:
            own = partial(batches, start, start := start + shard.rows)
            keys = {name: self._write(name, partial(own, each)) for name, each in groups.items()}
            results.append({"keys": keys, **self._count(shard, rows != NO_MATCH)})
        return results

    def _write(self, name: str, batches: Callable[[], Iterator[pa.RecordBatch]]) -> str:
        def build(folder: str) -> dict[str, Any]:
            write_shard(storage.join(folder, name), batches())
            return {}

        key = fingerprint([JOIN_VERSION, name, _hash(batches())])
        return Store(self.store).produce("joined", key, build, self.redo).key

    def _count(self, shard: Shard, matched: np.ndarray) -> dict[str, Counter[str]]:
        days: Mapping[str, Any] = {"": slice(None)}
        if self.clock:
            blocks = blocks_of(self.side.folder, [replace(shard, added=())])
            each = blocks.walk(range(len(blocks)), all_columns=False)
            times = np.concatenate([blocks.column(block, self.clock.column) for block in each])
            days = dict(group_by_day(times, self.clock.timezone))
        return {
            "rows": Counter({date: len(matched[own]) for date, own in days.items()}),
            "matched": Counter({date: int(matched[own].sum()) for date, own in days.items()}),
        }


def _joined_shards(
    adder: _Adder, keys: list[str], jobs: Sequence[tuple[Shard, Groups]], events: Events
) -> Iterator[dict[str, Any]]:
    """What ``_Adder.add`` gives for each shard. Many shards are matched in one query."""
    side, total, done = adder.side, sum(shard.rows for shard, _ in jobs), 0
    time = adder.clock.column if adder.clock and side.table.time else None
    at_once = spreading.PART_ROWS * (workers.slots() if workers.is_remote() else 1)
    for wave in _runs(jobs, at_once, lambda job: job[0].rows):
        shards = [shard for shard, _ in wave]
        found = match(KeyedRows(side.folder, shards, keys, time), side.keyed)
        each = np.split(found, np.cumsum([shard.rows for shard in shards])[:-1])
        matched = [(*job, rows) for job, rows in zip(wave, each, strict=True)]
        size = min(adder.most_picks, max(len(found) // workers.slots(), _STEP_ROWS))
        with workers.executor() as pool:
            results = [*pool.map(adder.add, _runs(matched, size, lambda job: job[0].rows))]
        events.progress(f"join {side.table.name}", done := done + len(found), total)
        yield from (result for own in results for result in own)


def _runs(items: Iterable[T], most: int, size: Callable[[T], int]) -> Iterator[list[T]]:
    """Runs of consecutive items whose sizes add up to at most ``most``, or that have one item."""
    run: list[T] = []
    total = 0
    for item in items:
        if run and total + size(item) > most:
            yield run
            run, total = [], 0
        run.append(item)
        total += size(item)
    if run:
        yield run


def _hash(batches: Iterable[pa.RecordBatch]) -> str:
    hashed = xxhash.xxh3_128()
    for batch in batches:
        hashed.update(batch.schema.remove_metadata().serialize())
        hashed.update(batch.serialize())
    return hashed.hexdigest()
