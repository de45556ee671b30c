"""Which files a scheduled run may read, and which are still being written."""

import os
import time
from collections.abc import Container, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from clickmill.config.operations import ScheduleConfig
from clickmill.core import urls
from clickmill.data.files.listing import (
    SUCCESS,
    ListedFile,
    Lister,
    fixed_folder,
    folders_up,
    status,
)
from clickmill.data.files.partitions import table_root
from clickmill.data.sources.file_days import FileDay

#: A copy may bring a table's marker a little ahead of its files.
_MARKER_SLACK_SECONDS = 60
_EMPTY = "it is empty"


@dataclass(frozen=True)
class Survey:
    """The files that a scheduled run may read, and those that it must wait for."""

    #: The ready files' modification times, by path, in the order of reading.
    ready: dict[str, float]
    #: Why each other file is left out, by path.
    left_out: dict[str, str]

    def of(self, days: Sequence[FileDay]) -> list[FileDay]:
        """The days that have ready files, without their other files."""
        kept = (replace(day, files=[f for f in day.files if f.path in self.ready]) for day in days)
        return [day for day in kept if day.files]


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
    markers: dict[str, tuple[str, float] | None] = {}
    if schedule.success_marker != "ignored":
        for pattern, files in matched.items():
            own = _markers(files, table_root(fixed_folder(pattern)), lister)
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


def _markers(
    files: Sequence[ListedFile], root: str, lister: Lister
) -> dict[str, tuple[str, float] | None]:
    """For each file outside a table, the nearest folder with a marker, and that marker's time."""
    nearest: dict[str, tuple[str, float] | None] = {}
    folders = {file.path: os.path.dirname(file.path) for file in files if not file.table}
    for folder in {*folders.values()}:
        top = table_root(folder) if root.startswith(f"{folder}/") else root
        chain = (each for each in folders_up(folder) if len(each) >= len(top))
        times = ((each, lister.success_time(each)) for each in chain)
        nearest[folder] = next(((each, at) for each, at in times if at is not None), None)
    return {path: nearest[folder] for path, folder in folders.items()}


def _unmarked(file: ListedFile, changed: float, marker: tuple[str, float] | None) -> str | None:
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
