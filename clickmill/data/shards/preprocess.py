"""The preprocess stage: parse every input file, and list the files' shards."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from clickmill import storage
from clickmill.core.errors import UserError
from clickmill.core.events import Events
from clickmill.data.readers.rejects import REJECTS_FILE, Reject, write_rejects
from clickmill.data.shards.blocks import Shards
from clickmill.data.shards.copies import refuse_copies
from clickmill.data.shards.file_shards import days_in, parse_all, rejects_of, shared_rivals
from clickmill.data.shards.time_outliers import outlier_days, time_limits
from clickmill.data.shards.timeline import add_up
from clickmill.formats.manifests import ParsedFile, PreprocessManifest, Shard, Source
from clickmill.schema.columns import Schema
from clickmill.storage.checksums import write_checksum
from clickmill.storage.spec import Spec
from clickmill.storage.store import Output

_MOST_NOTICES = 10

#: A file, the output that holds its shards, and that output's manifest.
FileShards = tuple[Source, Output, dict[str, Any]]


def run(spec: Spec, events: Events) -> PreprocessManifest:
    """Parse the files that the store lacks, and list every file's shards."""
    return list_shards(spec, spec.recipe.columns, parse_without_outliers(spec, events), events)


def parse_files(spec: Spec, schema: Schema, events: Events) -> list[FileShards]:
    """Each source with its shards. Only the files that the store lacks are parsed."""
    outputs = parse_all(spec, schema, events)
    return [(s, o, o.manifest) for s, o in zip(spec.sources, outputs, strict=True)]


def parse_without_outliers(spec: Spec, events: Events) -> list[FileShards]:
    """As ``parse_files``, but a row whose time is an outlier is a bad row.

    Only all files together show the outliers, so a file that has any is parsed twice.
    """
    schema = spec.recipe.columns
    parsed = parse_files(spec, schema, events)
    days = {source: days_in(manifest) for source, _, manifest in parsed if source.role == "data"}
    early, late = outlier_days(add_up(days.values()))
    limits = {source: time_limits(own, early, late) for source, own in days.items()}
    if not (limited := {s: replace(s, times=times) for s, times in limits.items() if times}):
        return parsed
    _refuse_ambiguous_times(schema, parsed)
    again = parse_files(replace(spec, sources=(*limited.values(),)), schema, events)
    replaced = dict(zip(limited, again, strict=True))
    return [replaced.get(entry[0], entry) for entry in parsed]


def list_shards(
    spec: Spec, schema: Schema, parsed: list[FileShards], events: Events
) -> PreprocessManifest:
    """The manifest of these files, after checking for bad rows and for copies."""
    notices = [f"{source.path}: {notice}." for source, _, m in parsed for notice in m["notices"]]
    if notices:
        more = len(notices) - _MOST_NOTICES
        ending = [f"There are {more:,} more such notices."] if more > 0 else []
        events.note("files", "\n".join([*notices[:_MOST_NOTICES], *ending]))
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
    refuse_copies(Shards.listed(spec.folder, listed), files, [m["opening"] for _, _, m in filled])
    return listed


def _record_rejects(spec: Spec, parsed: list[FileShards], events: Events) -> int:
    """Write the bad rows to a file and return their number, or raise if they are too many."""

    def rejects() -> Iterator[tuple[str, Reject]]:
        return ((s.path, reject) for s, o, m in parsed for reject in rejects_of(o.path, m))

    rejected = sum(manifest["rejected"] for _, _, manifest in parsed)
    limit, location = spec.recipe.data.max_bad_rows, spec.path(REJECTS_FILE)
    if rejected > limit:
        file, reject = next(islice(rejects(), limit, None))
        raise reject.error(file, limit)
    if rejected:
        write_rejects(location, rejects())
        with storage.local_copy(location) as path:
            write_checksum(location, storage.digest(path))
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
