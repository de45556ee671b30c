"""The preprocess stage: parse each input file into an output of its own, and list the shards."""

import os
import shutil
import threading
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from datetime import date, timedelta
from itertools import islice
from typing import Any

import numpy as np
import xxhash

from clickmill import storage
from clickmill.config.data import DataConfig
from clickmill.core import workers
from clickmill.core.errors import ClickmillError, UserError
from clickmill.core.events import Events
from clickmill.core.hashing import fingerprint
from clickmill.core.resources import describe_bytes
from clickmill.data.readers.reader import first_piece
from clickmill.data.readers.rejects import REJECTS_FILE, write_rejects
from clickmill.data.shards import file_shards
from clickmill.data.shards.blocks import Shards, to_rows
from clickmill.data.shards.days import YEAR_AHEAD
from clickmill.data.shards.file_shards import FileJob, days_in, rejects_of, shared_rivals
from clickmill.data.shards.timeline import add_up
from clickmill.data.sources.digests import is_on_disk
from clickmill.formats.manifests import ParsedFile, PreprocessManifest, Shard, Source
from clickmill.schema.columns import Schema
from clickmill.schema.rules import END, DayRows
from clickmill.storage.store import Output, Spec, Store

_MOST_NOTICES = 10
#: No real log's shards are more times its size, so with that much room nothing is measured.
_MOST_GROWTH = 50
#: The same ratio for Criteo's plain text. It is assumed where measuring would take a download.
_LEAST_GROWTH = 0.65
#: Smaller files can have the same rows by chance.
_FEWEST_ROWS = 10

#: A file, the output that holds its shards, and that output's manifest.
FileShards = tuple[Source, Output, dict[str, Any]]

#: For outliers in time: a gap before a log, in days, that is too long to be an outage.
_YEARS_BEFORE = 1000
#: Rows beyond a gap are few if they are at most this share of a day's, or of all rows.
_FEW = 0.01
#: Times that were read in too fine a unit lie in 1970.
_FIRST_YEAR = 1971
_USUAL_OF_DAYS = 7
#: After a pause of a weekend, this many rows are the start of a real day.
_PAUSE_DAYS, _FIRST_ROWS = 3, 4


def run(spec: Spec, events: Events) -> PreprocessManifest:
    """Parse the files that the store lacks, and list every file's shards."""
    return list_shards(spec, spec.recipe.columns, parse_without_outliers(spec, events), events)


def parse_files(spec: Spec, schema: Schema, events: Events) -> list[FileShards]:
    """Each source with its shards. Only the files that the store lacks are parsed."""
    config, store = spec.recipe.data, Store(spec.store)
    version, settings = file_shards.PARSER_VERSION, config.parse_key(schema)
    keys = {s: fingerprint(["parse", version, s.content, settings]) for s in spec.sources}
    _check_space(spec, schema, keys)
    # Gzip can only be unpacked from its start, so several files are read at once. The spare
    # readers keep the cores busy while others wait for the disk to confirm their records.
    readers = min(workers.slots() + 3, len(spec.sources))
    ahead = (workers.slots() + 1) // readers + 2
    parse = file_shards.parse_on_cluster if workers.is_remote() else file_shards.parse_here
    done, stopping = dict.fromkeys(spec.sources, 0), threading.Event()

    def shards_of(source: Source) -> FileShards:
        def advance(offset: int) -> None:
            if stopping.is_set():
                raise InterruptedError
            done[source] = offset

        def build(folder: str) -> dict[str, Any]:
            return parse(FileJob(source, config, schema, folder), parsers, ahead, advance)

        output = store.produce("parse", keys[source], build, spec.redo)
        done[source] = source.size
        return source, output, output.manifest

    with workers.executor() as parsers, ThreadPoolExecutor(readers) as pool:
        futures = [pool.submit(shards_of, source) for source in spec.sources]
        total = sum(source.size for source in spec.sources)
        try:
            for future in futures:
                while wait([future], timeout=0.25).not_done:
                    events.progress("preprocess", sum(done.values()), total, "bytes")
                future.result()
        finally:
            stopping.set()
            pool.shutdown(cancel_futures=True)
    events.progress("preprocess", total, total, "bytes")
    return [future.result() for future in futures]


def parse_without_outliers(spec: Spec, events: Events) -> list[FileShards]:
    """As ``parse_files``, but a row whose time is an outlier is a bad row.

    Only all files together show the outliers, so a file that has any is parsed twice.
    """
    schema = spec.recipe.columns
    parsed = parse_files(spec, schema, events)
    days = {source: days_in(manifest) for source, _, manifest in parsed if source.role == "data"}
    if not (limits := _time_limits(days)):
        return parsed
    _refuse_ambiguous_times(schema, parsed)
    limited = tuple(replace(source, times=times) for source, times in limits.items())
    again = parse_files(replace(spec, sources=limited), schema, events)
    replaced = dict(zip(limits, again, strict=True))
    return [replaced.get(entry[0], entry) for entry in parsed]


def list_shards(
    spec: Spec, schema: Schema, parsed: list[FileShards], events: Events
) -> PreprocessManifest:
    """The manifest of these files, after checking for bad rows and for copies."""
    notices = [f"{source.path}: {notice}." for source, _, m in parsed for notice in m["notices"]]
    if more := notices[_MOST_NOTICES:]:
        notices[_MOST_NOTICES:] = [f"There are {len(more):,} more such notices."]
    if notices:
        events.note("files", "\n".join(notices))
    rejected = _record_rejects(spec, parsed, events)
    filled = _with_rows(parsed, events)
    _refuse_ambiguous_times(schema, filled)
    files, shards = [], []
    for source, output, manifest in filled:
        files.append(_parsed_file(source, output, manifest))
        folder, position = storage.relative(output.path, spec.folder), 0
        for part in manifest["shards"]:
            path, times = f"{folder}/{part['path']}", tuple(part.get("times", ())) or None
            shards.append(Shard(path, part["rows"], source.digest, position, times))
            position += part["rows"]
    rows, clicks = sum(file.rows for file in files), sum(file.clicks for file in files)
    listed = PreprocessManifest(schema, rows, clicks, rejected, files, shards)
    _refuse_copies(Shards.listed(spec.folder, listed), files, [m["opening"] for _, _, m in filled])
    return listed


def _record_rejects(spec: Spec, parsed: list[FileShards], events: Events) -> int:
    """Write the bad rows to a file and return their number, or raise if they are too many."""
    rejects = ((s.path, reject) for s, o, m in parsed for reject in rejects_of(o.path, m))
    rejected = sum(manifest["rejected"] for _, _, manifest in parsed)
    limit, location = spec.recipe.data.max_bad_rows, spec.path(REJECTS_FILE)
    if rejected > limit:
        file, reject = next(islice(rejects, limit, None))
        raise reject.error(file, limit)
    if rejected:
        write_rejects(location, rejects)
        with storage.local_copy(location) as path:
            storage.write_checksum(location, storage.digest(path))
        events.note("bad rows", f"{rejected:,} bad rows were left out. See {location}")
    return rejected


def _with_rows(parsed: list[FileShards], events: Events) -> list[FileShards]:
    """The files that have rows. A day that has none is a missing day."""
    filled = [entry for entry in parsed if entry[2]["rows"]]
    roles, days = ({getattr(source, key) for source, _, _ in filled} for key in ("role", "day"))
    # Spark writes a part file for an empty partition too, so only whole days are remarked on.
    empty = {source.day: source for source, _, _ in parsed if source.day not in days}
    for source in empty.values():
        if source.role not in roles:
            raise UserError(f"{source.path} has no rows. Leave it out, or fill it.")
    if paths := [source.path for source in empty.values()]:
        more = f" So do {len(paths) - 1:,} earlier day(s)." if paths[1:] else ""
        events.note("missing day", f"{paths[-1]} has no rows, and counts as a missing day.{more}")
    return filled


def _parsed_file(source: Source, output: Output, manifest: dict[str, Any]) -> ParsedFile:
    return ParsedFile(
        path=source.path,
        digest=source.digest,
        day=source.day,
        role=source.role,
        rows=manifest["rows"],
        clicks=manifest["clicks"],
        rejected=manifest["rejected"],
        output=output.id,
        parsed=not output.reused,
        date=source.date,
        days=days_in(manifest),
        times=source.times,
    )


def _refuse_ambiguous_times(schema: Schema, parsed: list[FileShards]) -> None:
    """Raise if every time reads both as Unix seconds and as a date. A few may do so by chance."""
    if schema.clock and (rivals := shared_rivals([m for _, _, m in parsed if m["rows"]])):
        raise UserError(
            f"Every value in the column {schema.clock.column} reads both as Unix seconds and as a "
            f'date in the form {rivals[0]}. Set data.time_format to "{rivals[0]}", or to "s".'
        )


def _check_space(spec: Spec, schema: Schema, keys: Mapping[Source, str]) -> None:
    """Refuse to start on files whose shards would not fit on the local disk."""
    store, config, redo = Store(spec.store), spec.recipe.data, spec.redo is not None
    if not storage.is_local(store.root):
        return
    waiting = [source for source, key in keys.items() if redo or not store.find("parse", key)]
    size, free = sum(source.size for source in waiting), shutil.disk_usage(store.root).free
    if size * _MOST_GROWTH <= free:
        return
    needed = size * _growth(max(waiting, key=lambda source: source.size), config, schema)
    for source in [] if redo else waiting:
        if os.path.isdir(begun := storage.join(store.root, "parse", keys[source])):
            needed -= storage.size(begun)
    if needed > free:
        raise ClickmillError(
            f"The shards need about {describe_bytes(needed)}, and the disk of {store.root} has "
            f"{describe_bytes(free)} free. Free some space (`clickmill gc`), choose another "
            "--workdir, or read less with data.last_days."
        )


def _growth(source: Source, config: DataConfig, schema: Schema) -> float:
    """Bytes of shards for each byte of the file, going by its first piece."""
    first = is_on_disk(source) and first_piece(source.path, source.path, config, schema)
    return first[0].nbytes / max(first[1], 1) if first else _LEAST_GROWTH


def _refuse_copies(shards: Shards, files: Sequence[ParsedFile], openings: Sequence[str]) -> None:
    """Raise if two files have the same bytes, or the same rows in every column that is read.

    ``openings`` has the hash that parsing made of each file's first rows. Files are compared in
    full only if those hashes and their counts agree.
    """
    # A row is identified by its file's digest, so even tiny files cannot share one.
    _refuse_equal((file.path, file.digest) for file in files)
    marks = [(file.rows, file.clicks, each) for file, each in zip(files, openings, strict=True)]
    counts = Counter(marks)
    alike = (file for file, mark in zip(files, marks, strict=True) if counts[mark] > 1)
    _refuse_equal((f.path, _hash_rows(shards, f)) for f in alike if f.rows >= _FEWEST_ROWS)


def _hash_rows(shards: Shards, file: ParsedFile) -> tuple[bytes, ...]:
    """A hash of each array of the file's rows, whichever way the file was cut into blocks."""
    hashes: dict[int, xxhash.xxh3_128] = defaultdict(xxhash.xxh3_128)
    for block in shards.walk(shards.blocks_by_file[file.digest]):
        rows = to_rows(shards.read(block), shards.schema)
        for index, array in enumerate((rows.labels, rows.dense, rows.ids, *rows.extras.values())):
            hashes[index].update(array.tobytes())
    return tuple(hashed.digest() for hashed in hashes.values())


def _refuse_equal(contents: Iterable[tuple[str, Hashable]]) -> None:
    first: dict[Hashable, str] = {}
    for path, content in contents:
        if first.setdefault(content, path) != path:
            raise UserError(
                f"{path} has the same content as {first[content]}, so training rows would leak "
                "into validation. Leave one of them out."
            )


def _time_limits(files: Mapping[Source, Mapping[str, DayRows]]) -> dict[Source, tuple[int, int]]:
    """For each file that has outliers, the half-open range of times that leaves them out."""
    early, late = _outlier_days(add_up(files.values()))
    limits = {}
    for source, days in files.items():
        if days.keys() & (early | late):
            since = max((days[name].last + 1 for name in early & days.keys()), default=0)
            until = min((days[name].first for name in late & days.keys()), default=END)
            limits[source] = since, until
    return limits


def _outlier_days(days: Mapping[str, DayRows]) -> tuple[set[str], set[str]]:
    """The dates far before the rest of a log, and far after it, as a wrong clock or unit gives.

    The log's own days decide, because logs may be of any year.
    """
    if len(days) < 2:
        return set(), set()
    names, rows = [*days], np.array([day.rows for day in days.values()])
    dates = [*map(date.fromisoformat, names)]
    # The search goes outwards from the day of the median row, ignoring rows of 1970.
    dated = np.where([day.year >= _FIRST_YEAR for day in dates], rows, 0)
    counted = dated if dated.sum() > _FEW * rows.sum() else rows
    middle = int(np.searchsorted(np.cumsum(counted), counted.sum() / 2))
    start = _first_real_day(dates, rows, middle)
    end = start + _after_last_real_day(dates[start:], rows[start:], middle - start)
    return {*names[:start]}, {*names[end:]}


def _first_real_day(dates: Sequence[date], rows: np.ndarray, middle: int) -> int:
    for first in range(middle, 0, -1):
        is_few = rows[:first].sum() <= max(_FEW * rows.sum(), 1)
        is_far = (dates[first] - dates[first - 1]).days > _YEARS_BEFORE
        if is_far and (is_few or dates[first - 1].year < _FIRST_YEAR):
            return first
    return 0


def _after_last_real_day(dates: Sequence[date], rows: np.ndarray, middle: int) -> int:
    gaps = np.diff([day.toordinal() for day in dates])
    after = np.cumsum(rows[::-1])[::-1]
    tomorrow = date.today() + timedelta(days=1)
    for end in range(middle + 1, len(dates)):
        gap, to_come = gaps[end - 1], dates[end] > tomorrow
        if gap > 1 and to_come and dates[end - 1] <= tomorrow:
            return end
        if gap > YEAR_AHEAD and (to_come or after[end] <= _FEW * after[0]):
            return end
        # A log that thins out has ever longer gaps, and one that has paused begins a new day.
        is_longest = gap > gaps[middle : end - 1].max(initial=1)
        has_resumed = gap <= _PAUSE_DAYS and rows[end] >= _FIRST_ROWS
        usual = np.median(rows[max(end - _USUAL_OF_DAYS, 0) : end])
        if is_longest and not has_resumed and after[end] <= _FEW * usual:
            return end
    return len(dates)
