"""The days that the data checks compare."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from clickmill.config.data import DataConfig
from clickmill.data.shards.blocks import Shards
from clickmill.data.shards.timeline import Timeline, TimeWindow, now_of, share_passed
from clickmill.formats.manifests import DayRows, ParsedFile
from clickmill.storage.store import Manifests


@dataclass(frozen=True, eq=False)
class CheckedDay:
    """A file, the files of one partition, or the rows whose times lie in one day."""

    path: str
    name: str
    role: str
    digests: tuple[str, ...]
    #: The ids of its files' parse outputs. Unlike digests, they change with the parse settings.
    outputs: tuple[str, ...]
    rows: int
    clicks: int
    date: str | None
    #: Without a time column: the blocks of its shards. With one: its rows.
    blocks: tuple[int, ...] = ()
    timeline: Timeline | None = None
    #: How much of the day has passed by its last row. Only the newest can be unfinished.
    passed: float = 1.0

    @property
    def by_time(self) -> bool:
        """Whether it is a day of the rows' times, and so may share its files with other days."""
        return self.timeline is not None and self.role == "data"

    @property
    def key(self) -> str:
        """What records know it by."""
        return self.name if self.by_time else self.digests[0]

    @property
    def place(self) -> str:
        """What messages call it."""
        return self.path if self.path.endswith(f"/{self.name}") else f"{self.name} in {self.path}"

    def is_named(self, patterns: Iterable[str]) -> bool:
        """Whether one of these names, dates or globs matches it."""
        return any(
            pattern == self.name
            or fnmatchcase(self.path, os.path.join("*", pattern))
            or (self.date is not None and fnmatchcase(self.date, pattern))
            for pattern in patterns
        )


def days_of(manifests: Manifests, config: DataConfig) -> list[CheckedDay]:
    """The days in the order of the data. A file of validation or test rows is one too."""
    manifest = manifests.preprocess
    grouped: dict[tuple[str, int], list[ParsedFile]] = {}
    for file in manifest.files:
        grouped.setdefault((file.role, file.day), []).append(file)
    if config.time:
        return _days_by_time(TimeWindow.of(manifests, config).timeline, grouped.values(), config)
    blocks, days = Shards.of(manifests).blocks_by_file, []
    for files in grouped.values():
        own = (block for file in files for block in blocks[file.digest])
        days.append(replace(_day(files, files), blocks=(*own,)))
    # Where days lie below regions, or side by side in a folder, their path is the whole table's.
    paths = Counter(day.path for day in days)
    return [replace(d, name=d.date) if d.date and paths[d.path] > 1 else d for d in days]


def _days_by_time(
    data: Timeline, groups: Iterable[list[ParsedFile]], config: DataConfig
) -> list[CheckedDay]:
    def of(rows: Timeline) -> CheckedDay:
        return replace(_day([*rows.files.values()], [*rows.days.values()]), timeline=rows)

    days = [replace(of(data.day(date)), name=date, date=date) for date in data.days]
    days[-1] = replace(days[-1], passed=share_passed(data.days, config.timezone))
    held_out = (Timeline.of(data.shards, files) for files in groups if files[0].role != "data")
    seen = (rows.between(0, now_of(config)) for rows in held_out)
    return [*days, *(of(rows) for rows in seen if rows.rows)]


def _day(files: Sequence[ParsedFile], counts: Sequence[ParsedFile | DayRows]) -> CheckedDay:
    digests, outputs = zip(*((file.digest, file.output) for file in files), strict=True)
    rows, clicks = sum(each.rows for each in counts), sum(each.clicks for each in counts)
    path, first = os.path.commonpath([file.path for file in files]), files[0]
    return CheckedDay(
        path, os.path.basename(path), first.role, digests, outputs, rows, clicks, first.date
    )
