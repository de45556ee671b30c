"""Parsing one file into shards. Each part leaves a record, so that it is not parsed again."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import xxhash

from clickmill import storage
from clickmill.data.parsing import Parser, Piece
from clickmill.data.reader import Log, in_order
from clickmill.data.rejects import Reject
from clickmill.data.shards import to_rows, write_shard
from clickmill.data.sources import Source

FORMAT_VERSION = 1
_OPENING_ROWS = 1000


def write_parts(
    log: Log,
    source: Source,
    folder: str,
    pool: Executor,
    ahead: int,
    advance: Callable[[int], None] = lambda offset: None,
) -> dict[str, Any]:
    """Returns the body of the file's manifest."""
    finished = set(storage.names(folder))

    def submit(stem: str, piece: Piece) -> Future[dict[str, Any]]:
        if not {f"{stem}.json", f"{stem}.arrow"} <= finished:
            return pool.submit(_write_part, log.parser, piece, source, folder, stem)
        kept: Future[dict[str, Any]] = Future()
        kept.set_result(_read_record(folder, stem))
        return kept

    jobs = ((submit(f"part-{i:05d}", piece), end) for i, (piece, end) in enumerate(log.pieces))
    limit, line = log.parser.config.max_bad_rows, log.parser.layout.top + 1
    totals = dict.fromkeys(("rows", "clicks", "rejected", "padded"), 0)
    shards, spoilt, opening = [], [], None
    for part, offset in in_order(jobs, ahead):
        if totals["rejected"] + part["rejected"] > limit:
            raise _placed(part["rejects"][limit - totals["rejected"]], line).error(
                source.path, limit
            )
        if part["rows"]:
            shards.append({"path": f"{part['stem']}.arrow", "rows": part["rows"]})
            opening = opening or part["opening"]
        if part["rejected"]:
            spoilt.append({"stem": part["stem"], "line": line})
        totals = {name: count + part[name] for name, count in totals.items()}
        line += part["lines"]
        advance(offset)
    source.check_unchanged()
    notices = log.parser.layout.describe(totals.pop("padded"))
    return {**totals, "opening": opening, "notices": notices, "shards": shards, "spoilt": spoilt}


def rejects_of(folder: str, manifest: dict[str, Any]) -> Iterator[Reject]:
    for part in manifest["spoilt"]:
        for record in _read_record(folder, part["stem"])["rejects"]:
            yield _placed(record, part["line"])


def _write_part(
    parser: Parser, piece: Piece, source: Source, folder: str, stem: str
) -> dict[str, Any]:
    try:
        parsed = parser.parse(piece)
    finally:
        # Also the true cause of any error; and a part of other content must never be kept.
        source.check_unchanged()
    batch, schema = parsed.batch, parser.config.columns
    # With one slot for each list, because the number of slots may change after parsing.
    narrow = replace(schema, lists=tuple((name, 1) for name, _ in schema.lists))
    first = batch.slice(0, _OPENING_ROWS)
    rows = to_rows(first, narrow, np.arange(first.num_rows))
    record = {
        "format_version": FORMAT_VERSION,
        "stem": stem,
        "rows": batch.num_rows,
        "clicks": int(np.count_nonzero(batch[schema.label].to_numpy())),
        "lines": parsed.lines,
        "padded": parsed.padded,
        "opening": xxhash.xxh3_128_hexdigest(b"".join(a.tobytes() for a in vars(rows).values())),
        "rejected": len(parsed.rejects),
        "rejects": [asdict(reject) for reject in parsed.rejects[: parser.config.max_bad_rows + 1]],
    }
    if record["rejected"] <= parser.config.max_bad_rows:
        write_shard(storage.join(folder, f"{stem}.arrow"), batch)
        storage.write_json(storage.join(folder, f"{stem}.json"), record)
    return record


def _read_record(folder: str, stem: str) -> dict[str, Any]:
    return storage.read_versioned(storage.join(folder, f"{stem}.json"), FORMAT_VERSION)


def _placed(record: dict[str, Any], first_line: int) -> Reject:
    return Reject(**record | {"line": record["line"] + first_line})
