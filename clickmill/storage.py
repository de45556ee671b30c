"""All reading and writing of stage data. A location is a string; a write is whole or absent."""

import errno
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

import filelock
import xxhash

from clickmill.errors import ClickmillError, DamagedError, UserError


def join(folder: str, *parts: str) -> str:
    return os.path.normpath(os.path.join(folder, *parts))


def relative(location: str, folder: str) -> str:
    return os.path.relpath(location, folder)


def exists(location: str) -> bool:
    return os.path.exists(location)


def names(folder: str) -> list[str]:
    """The sorted names in a folder; none if it is absent."""
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


def size(location: str) -> int:
    """Bytes in a file, or in all files under a folder."""
    if os.path.isdir(location):
        return sum(size(join(location, name)) for name in names(location))
    return os.path.getsize(location)


def remove(location: str) -> None:
    with suppress(FileNotFoundError):
        (shutil.rmtree if os.path.isdir(location) else os.remove)(location)


def local_path(location: str) -> str:
    """A path on this machine with the location's content, for memory maps and other libraries."""
    return location


def read_bytes(location: str, start: int = 0) -> bytes:
    with open(location, "rb") as file:
        file.seek(start)
        return file.read()


def digest(location: str) -> str:
    hashed = xxhash.xxh3_128()
    with open(location, "rb") as file:
        while block := file.read(2**20):
            hashed.update(block)
    return hashed.hexdigest()


@contextmanager
def explain_full_disk(location: str) -> Iterator[None]:
    """Turn a full disk into an error for the user, also where a library does the writing."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise ClickmillError(
            f"The disk is full: could not write {location}. Finished stages and checkpoints are "
            "whole. Free some space, then run the same command again."
        ) from None


@contextmanager
def create(location: str) -> Iterator[BinaryIO]:
    """Write a file that appears, whole and flushed to the disk, when the block ends."""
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


def write_bytes(location: str, content: bytes) -> None:
    with create(location) as file:
        file.write(content)


def copy(source: str, target: str) -> None:
    with open(source, "rb") as original, create(target) as file:
        shutil.copyfileobj(original, file, 2**20)


def append(location: str, content: bytes) -> None:
    """Add to a log. Unlike other writes, this one can be cut short by a crash."""
    with explain_full_disk(location):
        os.makedirs(os.path.dirname(location), exist_ok=True)
        with open(location, "ab") as file:
            file.write(content)


def write_json(location: str, value: Any) -> None:
    write_bytes(location, json.dumps(value, indent=1).encode() + b"\n")


def read_json(location: str) -> Any:
    try:
        return json.loads(read_bytes(location))
    except ValueError as error:
        raise DamagedError(f"{location} is damaged: {error}.") from None


def read_versioned(location: str, newest: int) -> dict[str, Any]:
    """Read a JSON record, and refuse one that a later release wrote."""
    record = read_json(location)
    if not isinstance(record, dict) or not isinstance(record.get("format_version"), int):
        raise DamagedError(f"{location} is damaged: it has no format_version.")
    if record["format_version"] > newest:
        raise UserError(
            f"{location} has format version {record['format_version']}, and this release reads "
            f"up to {newest}. Upgrade clickmill."
        )
    return record


@contextmanager
def lock(location: str, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Hold a location alone. The kernel frees the lock of a holder that dies."""
    with explain_full_disk(location):
        os.makedirs(os.path.dirname(location), exist_ok=True)
        held = filelock.FileLock(location)
        try:
            held.acquire(blocking=False)
        except filelock.Timeout:
            on_wait()
            held.acquire(poll_interval=0.2)
    try:
        yield
    finally:
        held.release()
