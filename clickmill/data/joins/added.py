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
from functools import cached_property, partial
from itertools import accumulate, chain, islice, starmap
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import xxhash

from clickmill import storage
from clickmill.core import workers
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
_HELD_BYTES = 2**25
_READS_AT_ONCE = 16


@dataclass(frozen=True)
class LogFile:
    """A file of the log, its shards, and the outputs that hold what was added to them."""

    file: ParsedFile
    shards: list[Shard]
    uses: tuple[Output, ...] = ()


@dataclass(frozen=True)
class _Added:
    """A shard's added shards by their names, and by date its rows and those with a match."""

    outputs: dict[str, Output]
    rows: Counter[str]
    matched: Counter[str]


def with_side(
    spec: Spec, schema: Schema, side: Side, for_past: set[str], logs: list[LogFile], events: Events
) -> list[LogFile]:
    """The files with the side table's columns. One that only histories read gets ``for_past``."""
    keys = [schema.key_column(name) for name in side.join.settings.on]
    records = _Records(spec, side, keys, for_past)
    with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
        stored = [*pool.map(records.find, logs)]
        waiting = [log for log, found in zip(logs, stored, strict=True) if found is None]
        jobs = [(shard, records.groups(log)) for log in waiting for shard in log.shards]
        adder = _Adder(spec.store, spec.redo, side.rows, side.most_picks, schema.clock)
        parts = _joined_shards(adder, keys, jobs, events)
        made = pool.map(records.add, waiting, ([*islice(parts, len(w.shards))] for w in waiting))
        return [found or next(made) for found in stored]


@dataclass(frozen=True)
class _Records:
    """The ``matches`` outputs of one join."""

    spec: Spec
    side: Side
    #: The log's columns of the keys, and the added columns that histories need.
    keys: list[str]
    for_past: set[str]

    def groups(self, log: LogFile) -> Groups:
        """The columns to add to a file's shards."""
        names = [*self.side.rows.table.columns]
        groups = {FOR_PAST: [name for name in names if name in self.for_past]}
        if log.file.role != "past":
            groups[OTHERS] = [name for name in names if name not in self.for_past]
        return {name: columns for name, columns in groups.items() if columns}

    def find(self, log: LogFile) -> LogFile | None:
        """The file with its added shards, if the store has them all."""
        if not self.groups(log):
            return log
        store = Store(self.spec.store)
        if self.spec.redo or not (output := store.find("matches", self._key(log))):
            return None
        manifest, shards = output.manifest, []
        for keys in manifest["shards"]:
            found = {name: store.find("joined", key) for name, key in keys.items()}
            if not all(found.values()):
                store.discard(output.path)
                return None
            shards.append({name: each for name, each in found.items() if each})
        return self._with_added(log, output, shards, manifest["days"])

    def add(self, log: LogFile, parts: Sequence[_Added]) -> LogFile:
        """Record what was added to each of a file's shards."""
        rows = sum((part.rows for part in parts), Counter[str]())
        matched = sum((part.matched for part in parts), Counter[str]())
        days = {date: [rows[date], matched[date]] for date in sorted(rows)}
        keys = [{name: each.key for name, each in part.outputs.items()} for part in parts]
        output = Store(self.spec.store).produce(
            "matches", self._key(log), lambda _: {"shards": keys, "days": days}, self.spec.redo
        )
        return self._with_added(log, output, [part.outputs for part in parts], days)

    def _with_added(
        self, log: LogFile, record: Output, added: Sequence[Mapping[str, Output]], days: Any
    ) -> LogFile:
        def path(name: str, output: Output) -> str:
            return f"{storage.relative(output.path, self.spec.folder)}/{name}"

        shards = [
            replace(shard, added=(*shard.added, *starmap(path, sorted(own.items()))))
            for shard, own in zip(log.shards, added, strict=True)
        ]
        counts = {date: (rows, matched) for date, (rows, matched) in days.items()}
        file = replace(log.file, matches=log.file.matches | {self.side.join.name: counts})
        return LogFile(
            file, shards, (*log.uses, record, *(o for own in added for o in own.values()))
        )

    def _key(self, log: LogFile) -> str:
        paths = [[s.path, *(s.added if self.side.join.is_chained else ())] for s in log.shards]
        is_timed = self.side.rows.table.time is not None
        last = max(shard.times[1] for shard in log.shards if shard.times) if is_timed else None
        return fingerprint([self._settings, self.groups(log), paths, self._side_before(last)])

    @cached_property
    def _settings(self) -> str:
        table, unmatched = self.side.rows.table, _hash([self.side.rows.unmatched])
        return fingerprint([JOIN_VERSION, self.keys, table.keys, table.columns, unmatched])

    @cached_property
    def _side_before(self) -> Callable[[int | None], str]:
        return _versions(self.side.rows.table.shards)


def _versions(shards: Sequence[Shard]) -> Callable[[int | None], str]:
    """The function from a time to a hash of the shards that have a row before it, or of all."""
    ordered = sorted((shard.times[0] if shard.times else 0, shard.path) for shard in shards)
    hashes = [*accumulate(ordered, lambda *both: fingerprint(both), initial="")]
    return lambda time: hashes[-1 if time is None else bisect_left(ordered, (time, ""))]


@dataclass(frozen=True)
class _Adder:
    """Writes added shards, in any process."""

    store: str
    redo: str | None
    side: SideRows
    most_picks: int
    clock: Clock | None

    def add(self, jobs: Sequence[tuple[Shard, Groups, np.ndarray]]) -> list[_Added]:
        """Write the added shards of each shard, given the number of each event's side row."""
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
            outputs = {name: self._write(name, partial(own, each)) for name, each in groups.items()}
            results.append(_Added(outputs, *self._count(shard, rows != NO_MATCH)))
        return results

    def _write(self, name: str, batches: Callable[[], Iterator[pa.RecordBatch]]) -> Output:
        """Hash the values, and write them if the store lacks them. Large ones are made twice."""
        rest, held, size = batches(), [], 0
        while size < _HELD_BYTES and (batch := next(rest, None)) is not None:
            held.append(batch)
            size += batch.get_total_buffer_size()

        def build(folder: str) -> dict[str, Any]:
            write_shard(storage.join(folder, name), held if size < _HELD_BYTES else batches())
            return {}

        key = fingerprint([JOIN_VERSION, name, _hash(chain(held, rest))])
        return Store(self.store).produce("joined", key, build, self.redo)

    def _count(self, shard: Shard, matched: np.ndarray) -> tuple[Counter[str], Counter[str]]:
        days: Mapping[str, Any] = {"": slice(None)}
        if self.clock and shard.times:
            days = {
                d: slice(None) for d, _ in group_by_day(np.array(shard.times), self.clock.timezone)
            }
        if self.clock and len(days) > 1:
            blocks = blocks_of(self.side.folder, [replace(shard, added=())])
            each = blocks.walk(range(len(blocks)), all_columns=False)
            times = np.concatenate([blocks.column(block, self.clock.column) for block in each])
            days = dict(group_by_day(times, self.clock.timezone))
        rows = Counter({date: len(matched[own]) for date, own in days.items()})
        return rows, Counter({date: int(matched[own].sum()) for date, own in days.items()})


def _joined_shards(
    adder: _Adder, keys: list[str], jobs: Sequence[tuple[Shard, Groups]], events: Events
) -> Iterator[_Added]:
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
            results = [*pool.map(adder.add, [*_runs(matched, size, lambda job: job[0].rows)])]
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
