"""Parsing input files into shards.

Each file has its own output in the store, and each part of a file leaves a record, so nothing is
parsed twice.
"""

import os
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import xxhash

from clickmill import storage
from clickmill.config.data import DataConfig
from clickmill.core import workers
from clickmill.core.errors import ClickmillError, UserError
from clickmill.core.events import Events
from clickmill.core.hashing import fingerprint
from clickmill.core.resources import cores, describe_bytes
from clickmill.data.files.unpacking import Enough, is_plain
from clickmill.data.readers.parsing import Parser, Piece
from clickmill.data.readers.reader import Log, in_order, open_log
from clickmill.data.readers.rejects import Reject
from clickmill.data.shards.blocks import to_rows, write_shard
from clickmill.data.shards.timeline import add_up, count_days
from clickmill.data.sources.digests import check_unchanged, is_on_disk, local_source
from clickmill.formats.manifests import DayRows, Source
from clickmill.schema.columns import Schema
from clickmill.scorer.times import rival_formats
from clickmill.storage.spec import Spec
from clickmill.storage.store import Output, Store

#: Raise this when the same file would give other rows, or be cut into other parts.
PARSER_VERSION = 2
PART_FORMAT_VERSION = 1
_OPENING_ROWS = 1000
#: No real log's shards are more times its size, so with that much room nothing is measured.
_MOST_GROWTH = 50
#: The same ratio for Criteo's plain text. It is assumed where measuring would take a download.
_LEAST_GROWTH = 0.65

#: A progress callback, which gets the number of a file's bytes that have been parsed.
Advance = Callable[[int], None]


def shared_rivals(records: list[dict[str, Any]]) -> list[str]:
    """The date formats under which the times of all these files or parts also read."""
    return sorted(set.intersection(*({*record["rival_formats"]} for record in records)))


def days_in(record: dict[str, Any]) -> dict[str, DayRows]:
    """A parsed file's or part's rows by day, oldest first."""
    return {date: DayRows(**day) for date, day in sorted(record.get("days", {}).items())}


def parse_all(spec: Spec, schema: Schema, events: Events) -> list[Output]:
    """Each source's parse output. Only the files that the store lacks are parsed."""
    config, store = spec.recipe.data, Store(spec.store)
    settings = config.parse_key(schema)
    keys = {
        source: fingerprint(["parse", PARSER_VERSION, source.content, settings])
        for source in spec.sources
    }
    check_space(store, keys, config, schema, spec.redo is not None)
    # Gzip can only be unpacked from its start, so several files are read at once. The spare
    # readers keep the cores busy while others wait for the disk to confirm their records.
    readers = min(workers.slots() + 3, len(spec.sources))
    ahead, on_cluster = (workers.slots() + 1) // readers + 2, workers.is_remote()
    done = dict.fromkeys(spec.sources, 0)
    stopping = threading.Event()

    def output_of(source: Source) -> Output:
        def advance(offset: int) -> None:
            if stopping.is_set():
                raise InterruptedError
            done[source] = offset

        def build(folder: str) -> dict[str, Any]:
            if on_cluster:
                return _parse_on_cluster(source, config, schema, folder, parsers, ahead, advance)
            return _parse(source, config, schema, folder, parsers, ahead, advance)

        output = store.produce("parse", keys[source], build, spec.redo)
        done[source] = source.size
        return output

    with workers.executor() as parsers, ThreadPoolExecutor(readers) as pool:
        futures = [pool.submit(output_of, source) for source in spec.sources]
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


def _parse(
    source: Source,
    config: DataConfig,
    schema: Schema,
    folder: str,
    pool: Executor,
    ahead: int,
    advance: Advance,
) -> dict[str, Any]:
    try:
        with (
            local_source(source, config) as path,
            open_log(path, source.path, config, schema, training=True) as log,
        ):
            return write_parts(log, source, folder, pool, ahead, advance)
    except (UserError, FileNotFoundError):
        check_unchanged(source)  # A file that is still being written looks cut off.
        raise


def _parse_on_cluster(
    source: Source,
    config: DataConfig,
    schema: Schema,
    folder: str,
    cluster: Executor,
    ahead: int,
    advance: Advance,
) -> dict[str, Any]:
    """Have workers parse spans of a file, or all of it, so no rows pass through the scheduler."""
    manifest = None
    if is_on_disk(source) and is_plain(source.path):
        with open_log(source.path, source.path, config, schema, training=True) as log:
            if log.spanned:
                manifest = write_parts(log, source, folder, cluster, ahead, advance)
    if manifest is None:
        job = cluster.submit(_parse_on_worker, source, config, schema, folder)
        try:
            while wait([job], timeout=0.25).not_done:
                advance(0)
        finally:
            job.cancel()
        manifest = job.result()
    if {shard["path"] for shard in manifest["shards"]} - set(storage.names(folder)):
        raise UserError(
            f"What the Dask workers wrote to {folder} cannot be seen from here. Put the work "
            "folder on a disk that they share, or set CLICKMILL_STORE to an s3:// address."
        )
    return manifest


def _parse_on_worker(
    source: Source, config: DataConfig, schema: Schema, folder: str
) -> dict[str, Any]:
    # The cluster gave this call one core; a second thread keeps it busy while the disk works.
    threads = min(cores(), 2)
    with ThreadPoolExecutor(threads) as pool:
        return _parse(source, config, schema, folder, pool, threads + 1, lambda offset: None)


def write_parts(
    log: Log, source: Source, folder: str, pool: Executor, ahead: int, advance: Advance
) -> dict[str, Any]:
    """Parse a file's pieces into shards, skipping finished ones, and return its manifest."""
    finished, parser = set(storage.names(folder)), replace(log.parser, times=source.times)

    def submit(stem: str, piece: Piece) -> Future[dict[str, Any]]:
        if not {f"{stem}.json", f"{stem}.arrow"} <= finished:
            return pool.submit(_write_part, parser, piece, source, folder, stem)
        kept: Future[dict[str, Any]] = Future()
        kept.set_result(_read_record(folder, stem))
        return kept

    jobs = ((submit(f"part-{i:05d}", piece), end) for i, (piece, end) in enumerate(log.pieces))
    limit, line = log.parser.config.max_bad_rows, log.parser.layout.top + 1
    totals = dict.fromkeys(("rows", "clicks", "rejected", "padded"), 0)
    shards, with_rejects, opening = [], [], None
    timed: dict[str, Any] = {}
    days: dict[str, DayRows] = {}
    for part, offset in in_order(jobs, ahead):
        if totals["rejected"] + part["rejected"] > limit:
            reject = _placed(part["rejects"][limit - totals["rejected"]], line)
            raise reject.error(source.path, limit)
        if part["rows"]:
            shards.append({"path": f"{part['stem']}.arrow", "rows": part["rows"]})
            opening = opening or part["opening"]
        if own := [*days_in(part).values()]:
            shards[-1]["times"] = [own[0].first, own[-1].last]
            days = add_up([days, days_in(part)])
            timed["rival_formats"] = shared_rivals([timed or part, part])
        if part["rejected"]:
            with_rejects.append({"stem": part["stem"], "line": line})
        totals = {name: count + part[name] for name, count in totals.items()}
        line += part["lines"]
        advance(offset)
    check_unchanged(source)
    notices = log.parser.layout.describe(totals.pop("padded"))
    if timed:
        timed["days"] = {date: asdict(day) for date, day in days.items()}
    found = {"opening": opening, "notices": notices, "shards": shards, "spoilt": with_rejects}
    return {**totals, **timed, **found}


def rejects_of(folder: str, manifest: dict[str, Any]) -> Iterator[Reject]:
    """A parsed file's bad rows. The manifest lists the parts that have any under "spoilt"."""
    for part in manifest["spoilt"]:
        for record in _read_record(folder, part["stem"])["rejects"]:
            yield _placed(record, part["line"])


def _write_part(
    parser: Parser, piece: Piece, source: Source, folder: str, stem: str
) -> dict[str, Any]:
    try:
        parsed = parser.parse(piece)
    finally:
        # A file that has changed is the real cause of any error, and its part must not be kept.
        check_unchanged(source)
    batch, schema = parsed.batch, parser.schema
    first = batch.slice(0, _OPENING_ROWS)
    rows = to_rows(first, schema.as_parsed(), np.arange(first.num_rows))
    record = {
        "format_version": PART_FORMAT_VERSION,
        "stem": stem,
        "rows": batch.num_rows,
        "clicks": int(np.count_nonzero(batch[schema.label].to_numpy())),
        "lines": parsed.lines,
        "padded": parsed.padded,
        "opening": xxhash.xxh3_128_hexdigest(
            b"".join(a.tobytes() for a in (rows.labels, rows.dense, rows.ids))
        ),
        "rejected": len(parsed.rejects),
        "rejects": [asdict(reject) for reject in parsed.rejects[: parser.config.max_bad_rows + 1]],
    }
    if clock := schema.clock:
        times, labels = (batch[name].to_numpy() for name in (clock.column, schema.label))
        days = count_days(times, labels, clock.timezone)
        record["days"] = {date: asdict(day) for date, day in days.items()}
        record["rival_formats"] = [] if clock.format else rival_formats(times)
    if record["rejected"] <= parser.config.max_bad_rows:
        write_shard(storage.join(folder, f"{stem}.arrow"), batch)
        storage.write_json(storage.join(folder, f"{stem}.json"), record)
    return record


def _read_record(folder: str, stem: str) -> dict[str, Any]:
    return storage.read_required(storage.join(folder, f"{stem}.json"), PART_FORMAT_VERSION)


def _placed(record: dict[str, Any], first_line: int) -> Reject:
    return Reject(**record | {"line": record["line"] + first_line})


def check_space(
    store: Store, keys: Mapping[Source, str], config: DataConfig, schema: Schema, redo: bool
) -> None:
    """Refuse to start on files whose shards would not fit on the local disk."""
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
    growth = _LEAST_GROWTH
    if is_on_disk(source):
        with (
            suppress(Enough),
            open_log(source.path, source.path, config, schema, training=True) as log,
        ):
            for piece, offset in log.pieces:
                growth = log.parser.parse(piece).batch.nbytes / max(offset, 1)
                raise Enough
    return growth
