"""The work folder's ``logs/``: a log for each command, and standing logs for ``up`` and servers.

A standing log is appended to for ever. Retention moves its lines into dated pieces, which age.
"""

import fcntl
import os
import re
import shutil
import time
from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

_STANDING = re.compile(r"(up|[a-z]+-server)\.log")
_DATED = re.compile(r"(\d{8}-\d{6}-\d+|(up|[a-z]+-server)\.\d{8}-\d{6})\.log")
_STAMP = "%Y%m%d-%H%M%S"


def command_log() -> str:
    """A name for the log of the command that this process runs."""
    return f"{time.strftime(_STAMP)}-{os.getpid()}.log"


def open_log(path: Path) -> BinaryIO:
    """Open a log for appending. It counts as in use while any copy of its descriptor is open."""
    file = path.open("a+b")  # NFS gives a shared lock only to a reader.
    with suppress(OSError):  # On a file system without locks, every log counts as in use.
        fcntl.flock(file, fcntl.LOCK_SH)
    return file


def own_log(folder: Path) -> str | None:
    """The name of the command's log in this folder, if this process writes its errors there."""
    for path in folder.glob(f"*-{os.getpid()}.log"):
        with suppress(FileNotFoundError):
            if os.path.samestat(path.stat(), os.fstat(2)):
                return path.name
    return None


def free_logs(
    folder: Path, cutoff: float, kept: Container[str], dry_run: bool
) -> Iterator[tuple[Path, int]]:
    """Free the logs that were last written before ``cutoff``, and yield each with its size.

    Those in use stay, and so do those with a name in ``kept``.
    """
    for path in sorted(folder.glob("*.log")):
        # The log may be another user's, or another process may just have freed it.
        with suppress(PermissionError, FileNotFoundError):
            status = path.stat()
            is_old = status.st_mtime < cutoff
            if _STANDING.fullmatch(path.name) and status.st_size:
                if not dry_run:
                    _empty(path, None if is_old else _piece(path, cutoff))
                if is_old:
                    yield path, status.st_size
            elif _DATED.fullmatch(path.name) and is_old and path.name not in kept:
                if _is_in_use(path):
                    continue
                if not dry_run:
                    path.unlink()
                yield path, status.st_size


def _is_in_use(path: Path) -> bool:
    with path.open("r+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return True
    return False


def _piece(path: Path, cutoff: float) -> Path:
    """The piece that takes a standing log's lines now. It spans a day, or less if less is kept."""
    now = int(time.time())
    start = now - now % min(max(now - int(cutoff), 1), 86_400)
    return path.with_suffix(f".{time.strftime(_STAMP, time.gmtime(start))}.log")


def _empty(path: Path, piece: Path | None) -> None:
    """Truncate a log in place, where its writers go on appending. ``piece`` gets the lines."""
    with path.open("r+b") as log:
        written = path.stat().st_mtime
        if piece:
            with piece.open("ab") as target:
                shutil.copyfileobj(log, target)
            os.utime(piece, (written, written))
        log.truncate(0)
