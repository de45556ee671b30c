"""Parsing each input file into an output of its own, and listing the shards."""

import os
import shutil
import threading
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from itertools import islice
from typing import Any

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
from clickmill.data.shards.file_shards import FileJob, days_in, rejects_of
from clickmill.data.shards.time_checks import outlier_limits, refuse_ambiguous_times, with_traits
from clickmill.data.sources.digests import is_on_disk
from clickmill.formats.manifests import ParsedFile, PreprocessManifest, Shard, Source
from clickmill.schema.columns import Role, Schema
from clickmill.schema.derived import Condition
from clickmill.storage.store import Output, Spec, Store

_MOST_NOTICES = 10
_BY_DAY = ("data", "past")
#: No real log's shards are more times its size, so with that much room nothing is measured.
_MOST_GROWTH = 50
#: The same ratio for Criteo's plain text. It is assumed where measuring would take a download.
_LEAST_GROWTH = 0.65
#: Smaller files can have the same rows by chance.
_FEWEST_ROWS = 10

#: A file, the output that holds its shards, and that output's manifest.
FileShards = tuple[Source, Output, dict[str, Any]]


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


def parse_without_outliers(spec: Spec, schema: Schema, events: Events) -> list[FileShards]:
    """As ``parse_files``, but a row whose time is an outlier is a bad row.

    Only all files together show the outliers, so a file that has any is parsed twice.
    """
    parsed = parse_files(spec, schema, events)
    days = {source: days_in(manifest) for source, _, manifest in parsed if source.role in _BY_DAY}
    if not (limits := outlier_limits(days)):
        return parsed
    refuse_ambiguous_times(schema.clock, [manifest for _, _, manifest in parsed])
    limited = tuple(replace(source, times=times) for source, times in limits.items())
    again = parse_files(replace(spec, sources=limited), schema, events)
    replaced = dict(zip(limits, again, strict=True))
    return [replaced.get(entry[0], entry) for entry in parsed]


def list_shards(
    spec: Spec,
    schema: Schema,
    parsed: list[FileShards],
    events: Events,
    sides: Sequence[FileShards] = (),
) -> PreprocessManifest:
    """The manifest of these files, after checking for bad rows and for copies.

    The files of ``sides`` are not listed, but their notices and bad rows count.
    """
    every = [*parsed, *sides]
    notices = [f"{source.path}: {notice}." for source, _, m in every for notice in m["notices"]]
    if more := notices[_MOST_NOTICES:]:
        notices[_MOST_NOTICES:] = [f"There are {len(more):,} more such notices."]
    if notices:
        events.note("files", "\n".join(notices))
    rejected = _record_rejects(spec, every, events)
    filled = _with_rows(parsed, spec.recipe.data, events)
    if schema.clock:
        manifests = {source.path: manifest for source, _, manifest in filled}
        refuse_ambiguous_times(schema.clock, [*manifests.values()])
        schema = replace(schema, clock=with_traits(schema.clock, manifests))
    files = [_parsed_file(*entry, schema) for entry in filled]
    shards = [shard for entry in filled for shard in shards_in(entry, spec.folder)]
    rows, clicks = sum(file.rows for file in files), sum(file.clicks for file in files)
    dropped = sum(m.get("dropped", 0) for source, _, m in parsed if source.role != "past")
    listed = PreprocessManifest(schema, rows, clicks, rejected, files, shards, dropped=dropped)
    _refuse_copies(Shards.listed(spec.folder, listed), files, [m["opening"] for _, _, m in filled])
    return listed


def shards_in(entry: FileShards, folder: str) -> Iterator[Shard]:
    """A parsed file's shards, with paths that are relative to a folder."""
    source, output, manifest = entry
    own, position = storage.relative(output.path, folder), 0
    for part in manifest["shards"]:
        path, times = f"{own}/{part['path']}", tuple(part.get("times", ())) or None
        yield Shard(path, part["rows"], source.digest, position, times)
        position += part["rows"]


def none_kept(path: str, config: DataConfig) -> UserError:
    """The error for a split of which ``data.where`` leaves nothing."""
    tests = " and ".join(map(str, Condition.all_of(config.where)))
    return UserError(
        f"data.where drops every row of {path}, and of any files beside it: none has {tests}. "
        "Check it against the values as they are written."
    )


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


def _with_rows(parsed: list[FileShards], config: DataConfig, events: Events) -> list[FileShards]:
    """The files that have rows. A day that has none is a missing day."""
    filled = [entry for entry in parsed if entry[2]["rows"]]
    roles, days = ({getattr(source, key) for source, _, _ in filled} for key in ("role", "day"))
    # Spark writes a part file for an empty partition too, so only whole days are remarked on.
    without = [entry for entry in parsed if entry[0].day not in days and entry[0].role != "past"]
    filtered = {source.day for source, _, manifest in without if manifest.get("dropped")}
    for source, _, _ in sorted(without, key=lambda entry: not entry[2].get("dropped")):
        if source.role not in roles:
            if source.day in filtered:
                raise none_kept(source.path, config)
            raise UserError(f"{source.path} has no rows. Leave it out, or fill it.")
    empty = {source.day: source for source, _, _ in without if source.day not in filtered}
    if paths := [source.path for source in empty.values()]:
        more = f" So do {len(paths) - 1:,} earlier day(s)." if paths[1:] else ""
        events.note("missing day", f"{paths[-1]} has no rows, and counts as a missing day.{more}")
    return filled


def _parsed_file(
    source: Source, output: Output, manifest: dict[str, Any], schema: Schema
) -> ParsedFile:
    dropped = manifest.get("dropped", 0)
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
        dropped=dropped,
        kept=fingerprint([*map(str, schema.filters)]) if dropped else "",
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
    keys = [column.stored for column in shards.schema.columns if column.role == Role.KEY]
    for block in shards.walk(shards.blocks_by_file[file.digest]):
        rows = to_rows(batch := shards.read(block), shards.schema)
        arrays = [rows.labels, rows.dense, rows.ids, *rows.extras.values()]
        arrays += (batch[name].fill_null(-1).to_numpy() for name in keys)
        for index, array in enumerate(arrays):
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
