"""Putting files together as days, and those in order."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count

from clickmill.config.data import DataConfig
from clickmill.core.findings import Effect, Finding
from clickmill.data.files.listing import ListedFile, status
from clickmill.data.files.partitions import (
    ambiguous_date,
    date_of,
    day_of,
    has_null_day,
    hour_of,
    is_time_key,
    natural,
    partition_values,
)

#: A day whose hours reach this share of those of the day before counts as whole.
WHOLE_DAY = 0.9
#: The share of a day's bytes that undated files may have, and be left out.
_NEGLIGIBLE = 0.01


@dataclass(frozen=True)
class FileDay:
    """The files of one date, or else of one partition, Spark folder or table, or one file."""

    name: str
    date: str | None
    files: list[ListedFile] = field(default_factory=list)


def into_days(
    matched: Sequence[Sequence[ListedFile]], root: str, by_rows: bool = False
) -> tuple[list[FileDay], list[Finding]]:
    """The days of each pattern's files, oldest first, and the findings on their paths.

    Dates are read below ``root``. With ``by_rows``, a time column will place undated files.
    """
    dates = {file.path: _date(file, root) for files in matched for file in files}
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
            needs_date = has_date or (any_date and partition_values(below))
            if not dates[file.path] and (has_null_day(below) or (needs_date and not by_rows)):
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
        name = (date := dates.get(file.path)) or _undated_name(file)
        days.setdefault(name, FileDay(name, date)).files.append(file)
    return [*days.values()]


def doubts(days: Sequence[FileDay], config: DataConfig) -> list[Finding]:
    """Where the order of the days decides something, and the paths do not seem to give it."""
    undated = [day for day in days if not day.date]
    if config.time or not undated or (config.split == "random" and not config.last_days):
        return []
    first, advice = undated[0].files[0], "Put dates such as 2030-02-01 in the paths"
    keys = partition_values(first.path)
    effect: Effect = "note"
    if len(undated) < len(days):
        place = "before" if days[0] is undated[0] else "after"
        doubt = f"{undated[0].name} has no date, so it is taken to come {place} the dated files"
    elif len(days) > 1 and (spelling := ambiguous_date(undated[0].name.rpartition("/")[2])):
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


def _date(file: ListedFile, root: str) -> str | None:
    # A table's files have whatever names its writer liked.
    return date_of((f"{os.path.dirname(file.path)}/" if file.table else file.path)[len(root) :])


def _undated_name(file: ListedFile) -> str:
    if file.table and not any(map(is_time_key, file.table.partition_columns)):
        return file.table.root
    return day_of(file.path)


def _in_order(days: list[FileDay], root: str) -> list[FileDay]:
    """Undated days stay before or after the dated ones, as the recipe has them."""
    first = next((number for number, day in enumerate(days) if day.date), None)
    if first is None:
        # Days below regions come region by region, and a region may lack one.
        is_split = any(not day.files[0].path.startswith(day.name) for day in days)
        return sorted(days, key=lambda day: natural(day.name)) if is_split else days
    dated = sorted((day for day in days if day.date), key=lambda day: day.name)
    for day in dated:
        hours = [hour_of(file.path[len(root) :]) for file in day.files]
        if None not in hours:
            day.files[:] = [day.files[n] for _, n in sorted(zip(hours, count()))]
    return [*days[:first], *dated, *(day for day in days[first:] if not day.date)]
