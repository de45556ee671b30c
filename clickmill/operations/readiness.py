"""Which of a recipe's files are complete, for runs that nobody is watching."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from clickmill.data.sources import matches
from clickmill.errors import UserError
from clickmill.operations.config import ScheduleConfig

MARKER = "_SUCCESS"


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
                status = os.stat(file)
                if os.path.dirname(file) in unmarked:
                    found.left_out[file] = f"its folder has no {MARKER}"
                elif abs(time.time() - status.st_mtime) < schedule.quiet_minutes * 60:
                    found.left_out[file] = f"it changed within {schedule.quiet_minutes:g} minutes"
                elif status.st_size == 0:
                    found.left_out[file] = "it is empty"
                else:
                    found.ready[file] = status.st_mtime
    return found


def _unmarked_folders(files: Sequence[str], rule: str) -> set[str]:
    folders = {os.path.dirname(file) for file in files}
    unmarked = {folder for folder in folders if not _is_marked(folder)}
    if rule == "ignored" or (rule == "auto" and unmarked == folders):
        return set()
    return unmarked


def _is_marked(folder: str) -> bool:
    return os.path.exists(os.path.join(folder, MARKER))
