"""The days that the data checks compare."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from clickmill.data.shards.days import Chronology, RunDays


@dataclass(frozen=True, eq=False)
class CheckedDay:
    """A file, the files of one partition, or the rows whose times lie in one day."""

    path: str
    name: str
    role: str
    rows: int
    date: str | None
    source: Chronology
    #: Whether it is a day of the rows' event times, which may share its files with other days.
    by_time: bool
    #: How much of the day has passed by its last row. Only the newest can be unfinished.
    passed: float = 1.0

    @property
    def key(self) -> str:
        """The day's key in stored records."""
        return self.name if self.by_time else next(iter(self.source.files))

    @property
    def place(self) -> str:
        """The day's name and path, for messages."""
        return self.path if self.path.endswith(f"/{self.name}") else f"{self.name} in {self.path}"

    def is_named(self, patterns: Iterable[str]) -> bool:
        """Whether one of these names, dates or globs matches the day."""
        return any(
            pattern == self.name
            or fnmatchcase(self.path, os.path.join("*", pattern))
            or (self.date is not None and fnmatchcase(self.date, pattern))
            for pattern in patterns
        )


def days_of(run: RunDays) -> list[CheckedDay]:
    """The run's days in order, and then each file or partition of validation or test rows."""
    days = [*map(_checked, run.data.by_day())]
    days[-1] = replace(days[-1], passed=run.passed)
    for rows in run.held_out.values():
        groups: dict[int, list[str]] = {}
        for digest, file in rows.files.items():
            groups.setdefault(file.day, []).append(digest)
        days += [_checked(rows.only(rows.rule.of_files(groups[day]))) for day in sorted(groups)]
    # Where days lie below regions, or side by side in a folder, their path is the whole table's.
    paths = Counter(day.path for day in days)
    return [
        replace(day, name=day.date) if day.date and (day.by_time or paths[day.path] > 1) else day
        for day in days
    ]


def _checked(rows: Chronology) -> CheckedDay:
    files = [*rows.files.values()]
    path = os.path.commonpath([file.path for file in files])
    by_time = rows.by_time and files[0].role == "data"
    return CheckedDay(
        path=path,
        name=os.path.basename(path),
        role=files[0].role,
        rows=rows.rows,
        date=rows.dates[0] if by_time else files[0].date,
        source=rows,
        by_time=by_time,
    )
