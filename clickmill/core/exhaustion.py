"""Recognising a full disk, a read-only disk or a lack of memory behind a library's error."""

import errno
import os
import re
import shutil
import tempfile
from collections.abc import Iterator

from clickmill.core.errors import ClickmillError, Exhausted

#: A disk with less free space counts as full: SQLite then only says "disk I/O error", and a server
#: "error 500".
_MIN_FREE_BYTES = 2**20
_FULL = re.compile(r"No space left on device|Disk quota exceeded|database or disk is full")
_READ_ONLY = re.compile(r"Read-only file system|attempt to write a readonly database")
_NO_MEMORY = re.compile(r"can't allocate memory|Cannot allocate memory|can't start new thread")


def disk_full(place: str) -> Exhausted:
    return Exhausted(
        f"The disk is full: could not write {place}. Finished stages and checkpoints are intact. "
        "Free some space, then run the same command again."
    )


def check_room(folder: str) -> None:
    """Raise if the disk of a local folder is full."""
    if _is_full(folder):
        raise disk_full(f"in {folder}")


def exhaustion(error: BaseException, folder: str) -> Exhausted | None:
    """Return an ``Exhausted`` if disk or memory caused the error. ``folder`` is the one written."""
    if isinstance(error, ClickmillError) or not isinstance(error, Exception):
        return error if isinstance(error, Exhausted) else None
    full = next(filter(_is_full, (folder, tempfile.gettempdir())), None)
    for cause in _cause_chain(error):
        place, text = getattr(cause, "filename", None) or f"in {full or folder}", str(cause)
        if isinstance(cause, Exhausted):
            return cause
        if _FULL.search(text):
            return disk_full(place)
        if _READ_ONLY.search(text) or getattr(cause, "errno", None) == errno.EROFS:
            return Exhausted(
                f"The disk is read-only: could not write {place}. Make it writable, or give "
                "another --workdir."
            )
        if isinstance(cause, MemoryError) or _NO_MEMORY.search(text):
            detail = f" ({text.strip()[:200]})" if text else ""
            return Exhausted(
                f"Out of memory{detail}. Finished stages and checkpoints are intact. Give the "
                "process more memory or fewer cores, then run the same command again."
            )
    return disk_full(f"in {full}") if full else None


def _is_full(folder: str) -> bool:
    writable = os.access(folder, os.W_OK)  # A read-only image has no free space either.
    return writable and shutil.disk_usage(folder).free < _MIN_FREE_BYTES


def _cause_chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
