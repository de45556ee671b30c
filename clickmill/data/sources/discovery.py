"""Turns a recipe's patterns into its sources.

Patterns are expanded to files, which are grouped into days. A schedule keeps the days that are
ready, the recipe chooses among them, and each file that remains gets a digest.
"""

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import date, datetime, timedelta
from zoneinfo import ZoneInfo

import pyarrow.compute as pc

from clickmill import storage
from clickmill.config.data import DataConfig
from clickmill.config.joins import JoinConfig
from clickmill.config.operations import ScheduleConfig
from clickmill.core import urls
from clickmill.core.errors import UserError
from clickmill.core.events import Events
from clickmill.core.findings import Finding
from clickmill.core.hashing import fingerprint
from clickmill.data.files import remote
from clickmill.data.files.listing import ListedFile, Lister, common_root, is_named, status
from clickmill.data.files.partitions import date_of, partition_values, values_named
from clickmill.data.files.remote import DateWindow
from clickmill.data.sources import file_days
from clickmill.data.sources.digests import identify
from clickmill.data.sources.file_days import FileDay, Survey
from clickmill.formats.manifests import Source
from clickmill.schema.columns import Schema
from clickmill.schema.derived import Past

_MOST_NAMED = 10
#: With a time column, rows may lie this many dates away from their path's, by arriving late or
#: through another time zone.
_SLACK_DAYS = 2
_SILENT = Events()


@dataclass(frozen=True)
class Found:
    """The days that the patterns match, before the recipe chooses among them."""

    days: list[FileDay]
    #: The date from which the listing is complete.
    since: str
    findings: list[Finding]
    #: Dates are read in the paths below this folder.
    root: str
    survey: Survey = field(default_factory=lambda: Survey({}, {}))


def find_sources(
    config: DataConfig,
    store_root: str,
    schedule: ScheduleConfig | None = None,
    events: Events = _SILENT,
    repaired: Container[str] = (),
    past: Past | None = None,
) -> tuple[Source, ...]:
    """The recipe's files in order: those of ``data.paths``, then validation, then test.

    If the recipe has a ``past``, the files before ``data.last_days`` follow. Side tables are last.

    With a schedule, only ready files of ``data.paths`` count, and there may be none to read.
    Files that are ``repaired`` need not wait for ``schedule.quiet_minutes``.
    """
    val, test = (_given_split(paths) for paths in (config.val_paths, config.test_paths))
    if both := sorted(_paths(val) & _paths(test)):
        raise UserError(f"{both[0]} is in data.val_paths and data.test_paths. Take it out of one.")
    sides = [_side_table(join, schedule, repaired) for join in config.joins]
    # A log may be its own side table. Any other table's files are no part of it.
    apart = (
        s for s, j in zip(sides, config.joins, strict=True) if {*j.paths}.isdisjoint(config.paths)
    )
    held_out = _paths(val) | _paths(test) | {path for s in apart for path in _paths(s.days)}

    for window in (None if past else _window(config), None):
        found = _find(config, held_out, schedule, window, repaired)
        found = _with_ready_sides(found, sides)
        if (days := _choose(found, config, store_root, schedule is not None)) is not None:
            break
    assert days is not None
    events.report_all([*found.findings, *file_days.doubts(found.days, config)])
    for path, reason in [*found.survey.left_out.items()][:_MOST_NAMED]:
        events.info(f"Leaving out {path}: {reason}.")
    if len(found.survey.left_out) > _MOST_NAMED:
        events.info(f"In all, {len(found.survey.left_out):,} files are left out.")
    if not days and schedule:
        return ()
    if not days and found.days:
        raise UserError(
            f"The first day of data.paths is {found.days[0].name}, and data.as_of and "
            "data.label_delay_hours leave no whole day. Give a later time, or earlier data."
        )
    if not days:
        causes = " ".join(finding.evidence for finding in found.findings)
        raise UserError(
            "data.exclude, data.val_paths and data.test_paths leave no file of data.paths to "
            f"train on. {causes or 'Narrow them.'}"
        )
    if not config.time or days[0].date:  # Otherwise only the rows tell the days.
        events.info(_describe(days))

    events.report_all(file_days.rewritten_tables(days, config))
    chosen = {day.name for day in days}
    older = [day for day in found.days if day.name not in chosen] if past else []
    by_role = {"data": days, "val": val, "test": test, "past": older}
    return (*_sources(by_role, config, store_root, past), *_side_sources(sides, config, store_root))


def expand(patterns: Sequence[str]) -> list[str]:
    """The files behind paths, folders and globs. Each pattern's files are in natural order."""
    matched = _match(patterns, Lister())
    return [*dict.fromkeys(file.path for files in matched.values() for file in files)]


def survey(patterns: Sequence[str], schedule: ScheduleConfig) -> Survey:
    """Find which files are ready. No match at all is a feed that has not begun, not an error."""
    return _find(DataConfig(paths=[*patterns]), set(), schedule, None).survey


def _match(
    patterns: Sequence[str], lister: Lister, window: DateWindow | None = None, waits: bool = False
) -> dict[str, list[ListedFile]]:
    """Each pattern's files. One without any is an error, unless a schedule ``waits`` for all."""
    if not (patterns or waits):
        raise UserError("There is no data to read. Give --data PATH, or data.paths in the recipe.")
    patterns = urls.conceal(patterns)
    root = common_root(patterns)
    matched = {pattern: lister.files(pattern, window, root) for pattern in patterns}
    # A pattern whose files are all older than the window is no mistake.
    if lister.since:
        matched = {pattern: files or lister.files(pattern) for pattern, files in matched.items()}
    empty = [pattern for pattern, files in matched.items() if not files]
    if empty and not (waits and len(empty) == len(matched)):
        missing = ", so part of the data is missing" if waits else ""
        raise UserError(f"No file matches {empty[0]}{missing}. Check the path.")
    return matched


def _root(matched: dict[str, list[ListedFile]]) -> str:
    return common_root([*matched], [file.path for files in matched.values() for file in files])


def _given_split(patterns: Sequence[str]) -> list[FileDay]:
    """The days of ``val_paths`` or ``test_paths``: all their files, in the order given."""
    matched = _match(patterns, Lister()) if patterns else {}
    files, root = {f.path: f for files in matched.values() for f in files}, _root(matched)
    return file_days.group([*files.values()], {path: date_of(path[len(root) :]) for path in files})


def _paths(days: Sequence[FileDay]) -> set[str]:
    return {file.path for day in days for file in day.files}


def _side_table(
    join: JoinConfig, schedule: ScheduleConfig | None, repaired: Container[str]
) -> Found:
    """All of a side table's files. With a schedule, its survey says which are ready."""
    lister = Lister()
    matched = _match(join.paths, lister, waits=schedule is not None)
    root = _root(matched)
    files = {file.path: file for files in matched.values() for file in files}
    days = file_days.group([*files.values()], {p: file_days.date_in(files[p], root) for p in files})
    if schedule is None:
        return Found(days, "", [], root, Survey(dict.fromkeys(files, 0.0), {}))
    state = file_days.survey_days(days, matched, lister, schedule, repaired)
    if not (state.ready or state.left_out):
        state.left_out[join.paths[0]] = "it matches no file yet"
    return Found(days, "", [], root, state)


def _with_ready_sides(found: Found, sides: Sequence[Found]) -> Found:
    """The days whose side rows are ready. Joined without those, their rows would be wrong.

    A dated part that is not ready keeps back the days from its date on, and any other all days.
    """
    days, left_out = found.days, dict(found.survey.left_out)
    for side in sides:
        waiting = [day.date or "" for day in side.days if file_days.is_awaited(day, side.survey)]
        if waiting or not side.survey.ready:
            first = min(waiting) if side.survey.ready else ""
            days = [day for day in days if day.date and day.date < first]
            left_out |= side.survey.left_out
    for path in sorted(_paths(found.days) - _paths(days)):
        left_out[path] = "a side table is not ready"
    return replace(found, days=days, survey=replace(found.survey, left_out=left_out))


def _find(
    config: DataConfig,
    held_out: set[str],
    schedule: ScheduleConfig | None,
    window: DateWindow | None,
    repaired: Container[str] = (),
) -> Found:
    lister, notes = Lister(), []
    matched = _match(config.paths, lister, window, waits=schedule is not None)
    root = _root(matched)
    if markers := lister.folder_markers:
        more = f" and {len(markers) - 1:,} more like it" if markers[1:] else ""
        notes.append(f"Leaving out the folder marker {markers[0]}{more}.")
    paths = {file.path for files in matched.values() for file in files}
    for pattern in config.exclude:
        excluded = {path for path in paths if is_named(path, pattern)}
        if len(pattern) == len("YYYY-MM-DD"):
            excluded |= {path for path in paths if date_of(path[len(root) :]) == pattern}
        # No error, because an excluded day is deleted in the end, and a schedule must keep running.
        if not (excluded or lister.since):
            notes.append(f"data.exclude has {pattern!r}, which matches no file.")
        paths -= excluded
    paths -= held_out
    matched = {p: [file for file in files if file.path in paths] for p, files in matched.items()}
    days, findings = file_days.into_days([*matched.values()], root, by_rows=bool(config.time))
    days = [day for day in days if not day.date or day.date >= lister.since]
    findings += [Finding("files", "note", note) for note in notes]
    if schedule is None:
        return Found(days, lister.since, findings, root)
    state = file_days.survey_days(days, matched, lister, schedule, repaired)
    days = [replace(day, files=[f for f in day.files if f.path in state.ready]) for day in days]
    return Found([day for day in days if day.files], lister.since, findings, root, state)


def _window(config: DataConfig) -> DateWindow | None:
    """The dates that can hold the rows of ``data.last_days``."""
    if not config.last_days:
        return None
    days = config.last_days + math.ceil(config.label_delay_hours / 24)
    until = config.as_of_time.date().isoformat() if config.as_of_time else None
    return DateWindow(days + (2 * _SLACK_DAYS + 1 if config.time else 0), until)


def _choose(found: Found, config: DataConfig, store: str, scheduled: bool) -> list[FileDay] | None:
    """The days to read, or None if the listing was cut too short to tell."""
    if config.time:
        window = _window(config)
        seen = [d for d in found.days if d.date and window and d.date <= (window.until or d.date)]
        if window and len(seen) >= window.days + (not found.since):
            kept = seen[-window.days :]
            if _rows_follow_paths(kept, config, store):
                return [day for day in found.days if not day.date or day.date >= kept[0].name]
            evidence = (
                f"The times in {config.time} are not those of the dates in the paths, so every "
                "file is read to find the rows of data.last_days."
            )
            found.findings.append(Finding("files", "note", evidence))
        return None if found.since else found.days
    days = found.days
    today = f"{datetime.now(ZoneInfo(config.timezone)):%Y-%m-%d}" if scheduled else None
    if not config.as_of and (unfinished := file_days.unfinished_day(days, found.root, today)):
        found.findings.append(unfinished)
        days = days[:-1]
    days = _ended(days, config)[-(config.last_days or 0) :]
    is_whole = len(days) == config.last_days and days[0].date
    return days if is_whole or not found.since else None


def _ended(days: list[FileDay], config: DataConfig) -> list[FileDay]:
    """The days whose labels had arrived by ``as_of``, or else by the newest day's end."""
    if not (days and (config.as_of or config.label_delay_hours)):
        return days
    if undated := [day for day in days if not day.date]:
        raise UserError(
            f"{'--as-of' if config.as_of else 'data.label_delay_hours'} needs to know when rows "
            f"happened, and {undated[0].files[0].path} has no date in its path. Set data.time to "
            "the column of event times, or put dates such as 2030-02-01 in the paths."
        )

    def end(day: FileDay) -> float:
        start = datetime.fromisoformat(day.name).replace(tzinfo=ZoneInfo(config.timezone))
        return (start + timedelta(days=1)).timestamp()

    now = config.as_of_time.timestamp() if config.as_of_time else end(days[-1])
    return [day for day in days if end(day) + config.label_delay_hours * 3600 <= now]


def _rows_follow_paths(days: Sequence[FileDay], config: DataConfig, store: str) -> bool:
    """Whether the rows of the first and the last day are about as old as their paths say."""
    oldest, newest = (_latest_row(day, config, store) for day in (days[0], days[-1]))
    if oldest is None or newest is None:
        return False
    return oldest <= days[_SLACK_DAYS].name and newest >= days[-1 - _SLACK_DAYS].name


def _latest_row(day: FileDay, config: DataConfig, store: str) -> str | None:
    """The latest date among the first rows of the day's largest file."""
    from clickmill.data.readers.layout import UNLABELLED
    from clickmill.data.readers.reader import first_piece

    states = {file.path: file.status or status(file.path) for file in day.files}
    path = max(states, key=lambda each: states[each].size)
    schema = config.columns
    if config.joins or config.where:  # The file may lack the other columns, or their values.
        schema = Schema.of(UNLABELLED).with_clock(schema.clock)
        config = config.model_copy(update={"label": UNLABELLED, "positive": None})
    name = fingerprint(["latest", path, vars(states[path]), config.parse_key(schema)])
    cache = storage.join(store, "digests", f"{name}.json")
    if known := storage.read_optional(cache, 1):
        return known["date"]
    with remote.local_file(config.address_of(path)) as local:
        first = first_piece(local, path, config, schema)
    latest = pc.max(first[0][config.time]).as_py() if first else None
    if latest is not None:
        latest = datetime.fromtimestamp(latest / 1e6, ZoneInfo(config.timezone)).date().isoformat()
    storage.write_json(cache, {"format_version": 1, "date": latest})
    return latest


def _describe(days: Sequence[FileDay]) -> str:
    files, dates = len(_paths(days)), [date.fromisoformat(d.date) for d in days if d.date]
    first, last = (day.name.rpartition("/")[2] for day in (days[0], days[-1]))
    text = f"Found {len(days):,} {'days' if len(days) > 1 else 'day'}"
    text += f" in {files:,} {'files' if files > 1 else 'file'}"
    text += f": {first} to {last}." if len(days) > 1 else f": {first}."
    if not dates:
        return f"{text} The paths have no dates."
    span = (dates[0] + timedelta(days=n) for n in range((dates[-1] - dates[0]).days))
    if gaps := sorted({*span} - {*dates}):
        more = f" or {len(gaps) - 1:,} more" if gaps[1:] else ""
        return f"{text} There is no file of {gaps[0]}{more}."
    return text


def _sources(
    by_role: dict[str, list[FileDay]], config: DataConfig, store: str, past: Past | None
) -> Iterator[Source]:
    days = [(role, day) for role, own in by_role.items() for day in own]
    known = identify([file for _, day in days for file in day.files], store, config.paths)
    columns = [config.label, *config.columns.names, *config.where]
    columns += (key for join in config.joins for key in join.on)
    columns += [*past.keys, *(each.column for each in past.conditions)] if past else []
    for number, (role, day) in enumerate(days):
        for file in file_days.in_reading_order(day.files):
            values = values_named(file.path, columns)
            yield replace(known[file.path], day=number, role=role, date=day.date, values=values)


def _side_sources(sides: Sequence[Found], config: DataConfig, store: str) -> Iterator[Source]:
    for number, (side, join) in enumerate(zip(sides, config.joins, strict=True)):
        dates = {file.path: day.date for day in side.days for file in day.files}
        files = [file for day in side.days for file in day.files if file.path in side.survey.ready]
        for path, source in identify(files, store, join.paths).items():
            values = partition_values(path)
            yield replace(source, day=number, role="join", date=dates[path], values=values)
