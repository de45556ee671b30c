"""Parsing an input file into shards. Each part leaves a record, so that none is parsed twice."""

from collections.abc import Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import xxhash

from clickmill import storage
from clickmill.config.data import DataConfig
from clickmill.core.errors import UserError
from clickmill.core.resources import cores
from clickmill.data.files.unpacking import is_plain
from clickmill.data.files.web import Advance
from clickmill.data.readers.event_times import FORMS
from clickmill.data.readers.parsing import Parser, Piece
from clickmill.data.readers.reader import Log, in_order, open_log
from clickmill.data.readers.rejects import Reject
from clickmill.data.shards.blocks import to_rows, write_shard
from clickmill.data.shards.timeline import add_up, count_days
from clickmill.data.sources.digests import check_unchanged, is_on_disk, local_source
from clickmill.formats.manifests import Source
from clickmill.schema.columns import Schema
from clickmill.schema.rules import DayRows
from clickmill.scorer.times import rival_formats, traits_of

#: Raise this when the same file would give other rows, or be cut into other parts.
PARSER_VERSION = 3
PART_FORMAT_VERSION = 1
_OPENING_ROWS = 1000


@dataclass(frozen=True)
class FileJob:
    """A file to parse, its settings, and the folder for its shards."""

    source: Source
    config: DataConfig
    schema: Schema
    folder: str


def shared_rivals(records: list[dict[str, Any]]) -> list[str]:
    """The date formats under which the times of all these files or parts also read."""
    return sorted(set.intersection(*({*record["rival_formats"]} for record in records)))


def days_in(record: dict[str, Any]) -> dict[str, DayRows]:
    """A parsed file's or part's rows by day, oldest first."""
    return {date: DayRows(**day) for date, day in sorted(record.get("days", {}).items())}


def parse_here(job: FileJob, pool: Executor, ahead: int, advance: Advance) -> dict[str, Any]:
    """Read a file in this process, and return its manifest."""
    try:
        with (
            local_source(job.source, job.config) as path,
            open_log(path, job.source.path, job.config, job.schema, training=True) as log,
        ):
            return _write_parts(log, job, pool, ahead, advance)
    except (UserError, FileNotFoundError):
        check_unchanged(job.source)  # A file that is still being written looks cut off.
        raise


def parse_on_cluster(job: FileJob, pool: Executor, ahead: int, advance: Advance) -> dict[str, Any]:
    """Have workers parse spans of a file, or all of it, so no rows pass through the scheduler."""
    manifest, path, folder = None, job.source.path, job.folder
    if is_on_disk(job.source) and is_plain(path):
        with open_log(path, path, job.config, job.schema, training=True) as log:
            if log.spanned:
                manifest = _write_parts(log, job, pool, ahead, advance)
    if manifest is None:
        whole = pool.submit(_parse_on_worker, job)
        try:
            while wait([whole], timeout=0.25).not_done:
                advance(0)
        finally:
            whole.cancel()
        manifest = whole.result()
    if {shard["path"] for shard in manifest["shards"]} - set(storage.names(folder)):
        raise UserError(
            f"What the Dask workers wrote to {folder} cannot be seen from here. Put the work "
            "folder on a disk that they share, or set CLICKMILL_STORE to an s3:// address."
        )
    return manifest


def _parse_on_worker(job: FileJob) -> dict[str, Any]:
    # The cluster gave this call one core; a second thread keeps it busy while the disk works.
    threads = min(cores(), 2)
    with ThreadPoolExecutor(threads) as pool:
        return parse_here(job, pool, threads + 1, lambda offset: None)


def _write_parts(
    log: Log, job: FileJob, pool: Executor, ahead: int, advance: Advance
) -> dict[str, Any]:
    """Parse a file's pieces into shards, skipping finished ones, and return its manifest."""
    finished = set(storage.names(job.folder))
    parser = replace(log.parser, times=job.source.times, is_side=job.source.role == "join")

    def submit(stem: str, piece: Piece) -> Future[dict[str, Any]]:
        if not {f"{stem}.json", f"{stem}.arrow"} <= finished:
            return pool.submit(_write_part, parser, piece, job, stem)
        kept: Future[dict[str, Any]] = Future()
        kept.set_result(_read_record(job.folder, stem))
        return kept

    parts = ((submit(f"part-{i:05d}", piece), end) for i, (piece, end) in enumerate(log.pieces))
    limit, line = parser.config.max_bad_rows, parser.layout.top + 1
    totals = dict.fromkeys(("rows", "clicks", "rejected", "padded", "dropped"), 0)
    shards, with_rejects, opening = [], [], None
    timed: dict[str, Any] = {}
    days: dict[str, DayRows] = {}
    for part, offset in in_order(parts, ahead):
        if totals["rejected"] + part["rejected"] > limit:
            reject = _placed(part["rejects"][limit - totals["rejected"]], line)
            raise reject.error(job.source.path, limit)
        if part["rows"]:
            shards.append({"path": f"{part['stem']}.arrow", "rows": part["rows"]})
            opening = opening or part["opening"]
        if own := [*days_in(part).values()]:
            shards[-1]["times"] = [own[0].first, own[-1].last]
            days = add_up([days, days_in(part)])
            timed["rival_formats"] = shared_rivals([timed or part, part])
            timed["traits"] = sorted({*timed.get("traits", ()), *part["traits"]})
        if part["rejected"]:
            with_rejects.append({"stem": part["stem"], "line": line})
        totals = {name: count + part.get(name, 0) for name, count in totals.items()}
        line += part["lines"]
        advance(offset)
    check_unchanged(job.source)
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


def _write_part(parser: Parser, piece: Piece, job: FileJob, stem: str) -> dict[str, Any]:
    try:
        parsed = parser.parse(piece)
    finally:
        # A file that has changed is the real cause of any error, and its part must not be kept.
        check_unchanged(job.source)
    batch, schema = parsed.batch, parser.schema
    rows = to_rows(batch.slice(0, _OPENING_ROWS), schema.as_parsed())
    opening = b"".join(array.tobytes() for array in (rows.labels, rows.dense, rows.ids))
    record = {
        "format_version": PART_FORMAT_VERSION,
        "stem": stem,
        "rows": batch.num_rows,
        "clicks": int(np.count_nonzero(batch[schema.label].to_numpy())),
        "lines": parsed.lines,
        "padded": parsed.padded,
        "dropped": parsed.dropped,
        "opening": xxhash.xxh3_128_hexdigest(opening),
        "rejected": len(parsed.rejects),
        "rejects": [asdict(reject) for reject in parsed.rejects[: parser.config.max_bad_rows + 1]],
    }
    if clock := schema.clock:
        times, labels = (batch[name].to_numpy() for name in (clock.column, schema.label))
        days = count_days(times, labels, clock.timezone)
        record["days"] = {date: asdict(day) for date, day in days.items()}
        record["rival_formats"] = [] if clock.format else rival_formats(times)
        traits = traits_of(times, batch[FORMS].to_numpy(), clock.format, clock.timezone)
        record["traits"], batch = sorted(map(str, traits)), batch.drop_columns([FORMS])
    if record["rejected"] <= parser.config.max_bad_rows:
        write_shard(storage.join(job.folder, f"{stem}.arrow"), batch)
        storage.write_json(storage.join(job.folder, f"{stem}.json"), record)
    return record


def _read_record(folder: str, stem: str) -> dict[str, Any]:
    return storage.read_required(storage.join(folder, f"{stem}.json"), PART_FORMAT_VERSION)


def _placed(record: dict[str, Any], first_line: int) -> Reject:
    return Reject(**record | {"line": record["line"] + first_line})
