"""Which of a recipe's files are complete, for runs that nobody is watching."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from clickmill import storage
from clickmill.data import urls
from clickmill.data.sources import day_of, matches, status
from clickmill.errors import UserError
from clickmill.operations.config import ScheduleConfig

MARKER = "_SUCCESS"
_EMPTY = "it is empty"


@dataclass(frozen=True)
class Survey:
    #: Modification time by path, in the order of reading.
    ready: dict[str, float]
    #: The reason, by path.
    left_out: dict[str, str]


def survey(patterns: Sequence[str], schedule: ScheduleConfig) -> Survey:
    """Expand the patterns now. No match at all is a feed that has not begun, not an error."""
    matched = {pattern: matches(pattern) for pattern in patterns}
    if any(matched.values()) and not all(matched.values()):
        empty = next(pattern for pattern, files in matched.items() if not files)
        raise UserError(f"No file matches {empty}, so part of the data is missing. Check the path.")
    found = Survey({}, {})
    for files in matched.values():
        unmarked = _unmarked_folders(files, schedule.success_marker)
        for file in files:
            # A writer may rename its temporary file between the listing and this look.
            with suppress(FileNotFoundError):
                size, changed = _size_and_time(file)
                if os.path.dirname(file) in unmarked:
                    found.left_out[file] = f"its folder has no {MARKER}"
                elif abs(time.time() - changed) < schedule.quiet_minutes * 60:
                    found.left_out[file] = f"it changed within {schedule.quiet_minutes:g} minutes"
                elif size == 0:
                    found.left_out[file] = _EMPTY
                else:
                    found.ready[file] = changed
    unfinished = {day_of(file) for file, why in found.left_out.items() if why != _EMPTY}
    for file in [file for file in found.ready if day_of(file) in unfinished]:
        del found.ready[file]
        found.left_out[file] = "another part of its day is not ready"
    return found


def _size_and_time(file: str) -> tuple[int | None, float]:
    if not urls.is_remote(file):
        return os.path.getsize(file), os.path.getmtime(file)
    found = status(file)
    # A web server need not say how long a file is.
    return found.size or (None if urls.is_web(file) else 0), found.mtime_ns / 1e9


def _unmarked_folders(files: Sequence[str], rule: str) -> set[str]:
    folders = {os.path.dirname(file) for file in files}
    unmarked = {folder for folder in folders if not _is_marked(folder)}
    if rule == "ignored" or (rule == "auto" and unmarked == folders):
        return set()
    return unmarked


def _is_marked(folder: str) -> bool:
    return storage.exists(f"{folder}/{MARKER}")
