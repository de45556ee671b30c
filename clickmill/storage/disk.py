"""The storage back end for a local or shared file system."""

import errno
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO

import filelock

from clickmill.core.exhaustion import disk_full

exists = os.path.exists


def names(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


def files(folder: str) -> dict[str, int]:
    found = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.stat().st_size for path in found}


def size(location: str) -> int:
    return sum(files(location).values()) if os.path.isdir(location) else os.path.getsize(location)


def remove(location: str) -> None:
    with suppress(FileNotFoundError):
        (shutil.rmtree if os.path.isdir(location) else os.remove)(location)


def read_bytes(location: str) -> bytes:
    return Path(location).read_bytes()


def open_ranges(location: str) -> BinaryIO:
    return open(location, "rb")


def local_copy(location: str) -> AbstractContextManager[str]:
    os.stat(location)
    return nullcontext(location)


@contextmanager
def explain_full_disk(location: str) -> Iterator[None]:
    """Turn a full disk into an error for the user, also where a library does the writing."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise disk_full(location) from None


@contextmanager
def create(location: str) -> Iterator[BinaryIO]:
    folder, name = os.path.split(location)
    partial = os.path.join(folder, f".{name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with explain_full_disk(location):
            os.makedirs(folder, exist_ok=True)
            with open(partial, "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, location)
    finally:
        with suppress(OSError):
            os.remove(partial)


def write_once(location: str, content: bytes) -> None:
    # Callers hold a lock, and one on a local disk cannot be lost.
    if not exists(location):
        with create(location) as file:
            file.write(content)


def append(log: str, lines: bytes) -> None:
    with explain_full_disk(log):
        os.makedirs(os.path.dirname(log), exist_ok=True)
        with open(log, "ab") as file:
            file.write(lines)


def read_appended(log: str, cursor: int) -> tuple[bytes, int]:
    if not exists(log):
        return b"", cursor
    with open(log, "rb") as file:
        file.seek(cursor)
        text = file.read()
    text = text[: text.rfind(b"\n") + 1]
    return text, cursor + len(text)


@contextmanager
def lock(location: str, on_wait: Callable[[], None]) -> Iterator[None]:
    with try_lock(location) as held:
        if held:
            yield
            return
    on_wait()
    with filelock.FileLock(location).acquire(poll_interval=0.2):
        yield


@contextmanager
def try_lock(location: str) -> Iterator[bool]:
    file_lock = filelock.FileLock(location)
    with explain_full_disk(location), suppress(filelock.Timeout):
        os.makedirs(os.path.dirname(location), exist_ok=True)
        file_lock.acquire(blocking=False)
    try:
        yield file_lock.is_locked
    finally:
        file_lock.release()
