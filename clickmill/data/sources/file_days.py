"""Groups files into days, puts the days in order, and tells which are still being written."""

import os
import time
from collections.abc import Container, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from clickmill.config.data import DataConfig
from clickmill.config.operations import ScheduleConfig
from clickmill.core import urls
from clickmill.core.findings import Effect, Finding
from clickmill.data.files import delta, listing, partitions
from clickmill.data.files.listing import SUCCESS, ListedFile, Lister, status
from clickmill.data.files.partitions import hour_of, is_time_key, partition_values, table_root

#: A day whose hours reach this share of those of the day before counts as whole.
WHOLE_DAY = 0.9
#: The share of a day's bytes that undated files may have, and be left out.
_NEGLIGIBLE = 0.01
#: A copy may bring a table's marker a little ahead of its files.
_MARKER_SLACK_SECONDS = 60
_EMPTY = "it is empty"
#: The nearest folder that has a marker, and that marker's time.
_Marker = tuple[str, float] | None


@dataclass(frozen=True)
class FileDay:
    """The files of one date, or else of one partition, Spark folder or table, or one file."""

    name: str
    date: str | None
    files: list[ListedFile] = field(default_factory=list)


@dataclass(frozen=True)
class Survey:
    """The files that a scheduled run may read, and those that it must wait for."""

    #: The ready files' modification times, by path, in the order of reading.
    ready: dict[str, float]
    #: Why each other file is left out, by path.
    left_out: dict[str, str]


def into_days(
    matched: Sequence[Sequence[ListedFile]], root: str, by_rows: bool
) -> tuple[list[FileDay], list[Finding]]:
    """The days of each pattern's files, oldest first, and the findings on their paths.

    Dates are read below ``root``. With ``by_rows``, a time column will place undated files.
    """
    dates = {file.path: date_in(file, root) for files in matched for file in files}
    kept: dict[str, ListedFile] = {}
    findings: list[Finding] = []
    left_out: list[ListedFile] = []
    for files in matched:
        plain = [file.path for file in files if not partition_values(file.path[len(root) :])]
        dated = [path for path in plain if dates[path]]
        # A name may hold a date by chance, but several dates among few files are meant.
        is_chance = len({dates[path] for path in dated}) == 1 or len(dated) < len(plain) / 10
        if 0 < len(dated) < len(plain) / 2 and is_chance:
            dates |= dict.fromkeys(dated)
            if not by_rows:
                evidence = (
                    f"{dated[0]} has a date in its path, but most files beside it have none, so "
                    "they are all taken in the order of their names."
                )
                findings.append(Finding("day order", "note", evidence))
    any_date = any(dates.values())
    for files in matched:
        has_date = any(dates[file.path] for file in files)
        for file in files:
            below = file.path[len(root) :]
            needs_date = not by_rows and (has_date or (any_date and partition_values(below)))
            if not dates[file.path] and (needs_date or partitions.has_null_day(below)):
                left_out.append(file)
            else:
                kept.setdefault(file.path, file)
    days = _in_order(group([*kept.values()], dates), root)
    return days, [*findings, _undated(left_out, days)] if left_out else findings


def unfinished_day(days: Sequence[FileDay], root: str, today: str | None) -> Finding | None:
    """A note if the newest day is still being written, going by its hours or else by its size.

    Only a schedule gives ``today``. A small day of that date has just begun.
    """
    if len(days) < 2 or not (days[-1].date and days[-2].date):
        return None
    newest, before = days[-1], days[-2]
    ours, theirs = (hour_of(day.files[-1].path[len(root) :]) for day in (newest, before))
    if ours is not None and theirs is not None and len(before.files) > 1:
        is_early = ours < theirs if newest.date == today else ours + 1 < WHOLE_DAY * (theirs + 1)
        evidence = f"Its files end with hour {ours}, and those of {before.date} with {theirs}."
    else:
        is_early = newest.date == today and 2 * _bytes(newest.files) < _bytes(before.files)
        evidence = f"So far it is less than half the size of {before.date}."
    if not is_early:
        return None
    return Finding("unfinished day", "note", f"{newest.date} waits until it is whole. {evidence}")


def _undated(files: Sequence[ListedFile], days: Sequence[FileDay]) -> Finding:
    """Files without a date belong to no day. Unless they are tiny, that would lose rows."""
    more = f" and {len(files) - 1:,} more files have" if files[1:] else " has"
    evidence = f"{files[0].path}{more} no date in the path, and so no day."
    day = max((_bytes(day.files) for day in days[-2:]), default=0)
    if _bytes(files) <= _NEGLIGIBLE * day:
        remedy = f"That is under {_NEGLIGIBLE:.0%} of a day's bytes, and is left out."
        return Finding("undated files", "note", evidence, remedy)
    remedy = "Move it to the day of its rows, or leave it out with data.exclude."
    return Finding("undated files", "stop", evidence, remedy)


def _bytes(files: Sequence[ListedFile]) -> int:
    return sum((file.status or status(file.path)).size for file in files)


def group(files: Sequence[ListedFile], dates: dict[str, str | None]) -> list[FileDay]:
    """The days, in the order in which the files first name them."""
    days: dict[str, FileDay] = {}
    for file in files:
        date, table = dates.get(file.path), file.table
        if table and not any(map(is_time_key, table.partition_columns)):
            name = date or table.root
        else:
            name = date or partitions.day_of(file.path)
        days.setdefault(name, FileDay(name, date)).files.append(file)
    return [*days.values()]


def doubts(days: Sequence[FileDay], config: DataConfig) -> list[Finding]:
    """Where the order of the days decides something, and the paths do not seem to give it."""
    undated = [day for day in days if not day.date]
    if config.time or not undated or (config.split == "random" and not config.last_days):
        return []
    first, advice = undated[0].files[0], "Put dates such as 2030-02-01 in the paths"
    keys = partition_values(first.path)
    spelling = partitions.ambiguous_date(undated[0].name.rpartition("/")[2])
    effect: Effect = "note"
    if len(undated) < len(days):
        place = "before" if days[0] is undated[0] else "after"
        doubt = f"{undated[0].name} has no date, so it is taken to come {place} the dated files"
    elif len(days) > 1 and spelling:
        doubt = f"The date {spelling} has its year last, so the days are in the order of names"
        effect = "stop" if config.last_days else "note"  # It would keep other days than the last.
    elif len(days) > 1 and keys and not any(map(is_time_key, keys)) and "=" in days[0].name:
        if all((value or "").isdigit() for value in keys.values()):
            return []
        doubt = f"No partition is a date, so each one such as {days[0].name} counts as a day"
    elif len(days) == 1 and first.table and config.last_days:
        doubt = f"{first.table.root} is not partitioned by date, so data.last_days reads all of it"
        advice = "Partition it by date"
    else:
        return []
    return [Finding("day order", effect, f"{doubt}.", f"{advice}, or set data.time.")]


def rewritten_tables(days: Sequence[FileDay], config: DataConfig) -> list[Finding]:
    """A note on each rewritten table whose held-out rows are chosen by their places in files."""
    if config.time:
        return []
    by_place = (day for day in days if not day.date or config.split == "random")
    roots = {file.table.root for day in by_place for file in day.files if file.table}
    doubt = "so the rows that are held out need not be its newest, nor new to the champion"
    return [
        Finding("day order", "note", f"{root} has rewritten its files, {doubt}.", "Set data.time.")
        for root in sorted(filter(delta.was_rewritten, roots))
    ]


def in_reading_order(files: Sequence[ListedFile]) -> list[ListedFile]:
    """A day's files. A table's have random names, so they go by hour, then by time of writing."""
    tables = [*dict.fromkeys(file.table for file in files)]

    def key(file: ListedFile) -> tuple[int, ...]:
        if not (file.table and file.status):
            return (tables.index(file.table),)
        hour = hour_of(f"{os.path.dirname(file.path)[len(file.table.root) :]}/")
        return tables.index(file.table), hour or 0, file.status.mtime_ns

    return sorted(files, key=key)


def date_in(file: ListedFile, root: str) -> str | None:
    """The date that a file's path names below the root."""
    # A table's files have whatever names its writer liked.
    path = f"{os.path.dirname(file.path)}/" if file.table else file.path
    return partitions.date_of(path[len(root) :])


def _in_order(days: list[FileDay], root: str) -> list[FileDay]:
    """Undated days stay before or after the dated ones, as the recipe has them."""
    first = next((number for number, day in enumerate(days) if day.date), None)
    if first is None:
        # Days below regions come region by region, and a region may lack one.
        is_split = any(not day.files[0].path.startswith(day.name) for day in days)
        return sorted(days, key=lambda day: partitions.natural(day.name)) if is_split else days
    dated = sorted((day for day in days if day.date), key=lambda day: day.name)
    for day in dated:
        hours = {file.path: hour_of(file.path[len(root) :]) for file in day.files}
        if None not in hours.values():
            day.files.sort(key=lambda file: hours[file.path] or 0)
    return [*days[:first], *dated, *(day for day in days[first:] if not day.date)]


def survey_days(
    days: Sequence[FileDay],
    matched: dict[str, list[ListedFile]],
    lister: Lister,
    schedule: ScheduleConfig,
    repaired: Container[str],
) -> Survey:
    """Find the files that are ready to read. A day is ready only when all its files are.

    ``matched`` has the same files as ``days``, by pattern.
    """
    markers: dict[str, _Marker] = {}
    if schedule.success_marker != "ignored":
        for pattern, files in matched.items():
            own = _markers(files, table_root(listing.fixed_folder(pattern)), lister)
            if schedule.success_marker == "required" or any(own.values()):
                markers |= own
    found = Survey({}, {})
    for day in days:
        ready, reasons = {}, {}
        for file in day.files:
            # A writer may rename its temporary file between the listing and this look.
            with suppress(FileNotFoundError):
                size, changed = _size_and_time(file)
                # Commits are atomic, so in a table only the newest day can still be growing.
                may_grow = not file.table or (day.date and day is days[-1])
                may_grow = may_grow and file.path not in repaired
                if why := file.path in markers and _unmarked(file, changed, markers[file.path]):
                    reasons[file.path] = why
                elif may_grow and abs(time.time() - changed) < schedule.quiet_minutes * 60:
                    reasons[file.path] = f"it changed within {schedule.quiet_minutes:g} minutes"
                elif size == 0:
                    reasons[file.path] = _EMPTY
                else:
                    ready[file.path] = changed
        if {*reasons.values()} - {_EMPTY}:
            reasons |= dict.fromkeys(ready, "another part of its day is not ready")
        else:
            found.ready.update(ready)
        found.left_out.update(reasons)
    return found


def is_awaited(day: FileDay, survey: Survey) -> bool:
    """Whether a day is still being written. An empty file is not waited for."""
    return any(survey.left_out.get(file.path, _EMPTY) != _EMPTY for file in day.files)


def _markers(files: Sequence[ListedFile], root: str, lister: Lister) -> dict[str, _Marker]:
    """The marker of each file outside a table."""
    nearest: dict[str, _Marker] = {}
    folders = {file.path: os.path.dirname(file.path) for file in files if not file.table}
    for folder in {*folders.values()}:
        top = table_root(folder) if root.startswith(f"{folder}/") else root
        chain = (each for each in listing.folders_up(folder) if len(each) >= len(top))
        times = ((each, lister.success_time(each)) for each in chain)
        nearest[folder] = next(((each, at) for each, at in times if at is not None), None)
    return {path: nearest[folder] for path, folder in folders.items()}


def _unmarked(file: ListedFile, changed: float, marker: _Marker) -> str | None:
    """Why no _SUCCESS marker covers the file, or None if one does."""
    if marker is None:
        return f"its folder has no {SUCCESS}"
    folder, written = marker
    # Last night's marker at the root says nothing of the partition that is being written now.
    if folder != os.path.dirname(file.path) and changed > written + _MARKER_SLACK_SECONDS:
        return f"it is newer than {folder}/{SUCCESS} (see schedule.success_marker)"
    return None


def _size_and_time(file: ListedFile) -> tuple[int | None, float]:
    if not (file.status or urls.is_remote(file.path)):
        return os.path.getsize(file.path), os.path.getmtime(file.path)
    found = file.status or status(file.path)
    # A web server need not say how long a file is.
    return found.size or (None if urls.is_web(file.path) else 0), found.mtime_ns / 1e9
