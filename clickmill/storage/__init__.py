"""All reading and writing of stage data, on a local disk or in S3.

A location is a path or an ``s3://bucket/key`` URL. Writes are atomic.
"""

import hashlib
import posixpath
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from types import ModuleType
from typing import Any, BinaryIO

import xxhash

from clickmill.core.errors import DamagedError, LaterFormat, UserError
from clickmill.scorer.integrity import decode_record, encode_record
from clickmill.storage import disk
from clickmill.storage.disk import explain_full_disk as explain_full_disk

_S3 = "s3://"
#: A binary file's checksum lies beside it with this suffix, unless its reader has it.
_CHECKSUM = ".xxh3"


def is_local(location: str) -> bool:
    """Whether this is a path, and not an address in S3."""
    return not location.startswith(_S3)


def _backend(location: str) -> ModuleType:
    if is_local(location):
        return disk
    try:
        from clickmill.storage import s3
    except ModuleNotFoundError as error:
        raise UserError(
            f"{location} needs the package {error.name}. Install clickmill with its s3 extra."
        ) from None
    return s3


def require(location: str) -> None:
    """Raise if the package that reaches the location is not installed."""
    _backend(location)


def join(folder: str, *parts: str) -> str:
    """``os.path.join`` for either kind of location, normalised."""
    scheme = "" if is_local(folder) else _S3
    return scheme + posixpath.normpath(posixpath.join(folder.removeprefix(scheme), *parts))


def relative(location: str, folder: str) -> str:
    """``os.path.relpath`` for either kind of location."""
    return posixpath.relpath(location.replace(_S3, "/", 1), folder.replace(_S3, "/", 1))


def exists(location: str) -> bool:
    """Whether there is such a file or folder."""
    return _backend(location).exists(location)


def names(folder: str) -> list[str]:
    """The sorted names in a folder; none if it is absent."""
    return _backend(folder).names(folder)


def files(folder: str) -> dict[str, int]:
    """The size of every file under a folder, by its relative path."""
    return _backend(folder).files(folder)


def size(location: str) -> int:
    """Bytes in a file, or in all files under a folder."""
    return _backend(location).size(location)


def remove(location: str) -> None:
    """Delete a file or a whole folder, if it is there."""
    _backend(location).remove(location)


def read_bytes(location: str) -> bytes:
    """A file's content. A missing file raises ``FileNotFoundError``, in S3 too."""
    return _backend(location).read_bytes(location)


def open_ranges(location: str) -> BinaryIO:
    """Open a file for seeking and reading. From S3, only the bytes that are read get fetched."""
    return _backend(location).open_ranges(location)


def local_copy(location: str) -> AbstractContextManager[str]:
    """A path on this machine with a file's or folder's content, for the length of the block.

    A memory map that is made within the block stays valid after it.
    """
    return _backend(location).local_copy(location)


def create(location: str) -> AbstractContextManager[BinaryIO]:
    """Open a file for writing. It appears, complete and durable, when the block ends."""
    return _backend(location).create(location)


def write_bytes(location: str, content: bytes) -> None:
    """Write a file atomically."""
    with create(location) as file:
        file.write(content)


def copy(source: str, target: str) -> None:
    """Copy one file between any two locations."""
    with local_copy(source) as path, open(path, "rb") as original, create(target) as file:
        shutil.copyfileobj(original, file, 2**20)


def append(log: str, lines: bytes) -> None:
    """Add to a log. Unlike other writes, this one can be cut short by a crash."""
    _backend(log).append(log, lines)


def read_appended(log: str, cursor: int) -> tuple[bytes, int]:
    """The whole lines added since a cursor, which starts at 0, and the next cursor."""
    return _backend(log).read_appended(log, cursor)


def lock(location: str, on_wait: Callable[[], None] = lambda: None) -> AbstractContextManager[None]:
    """Hold an exclusive lock, which is released if its process dies."""
    return _backend(location).lock(location, on_wait)


def try_lock(location: str) -> AbstractContextManager[bool]:
    """Take a lock if it is free, without waiting. Yields whether it was taken."""
    return _backend(location).try_lock(location)


def digest(path: str) -> str:
    """The checksum of a local file that we stored."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def write_checksum(location: str, checksum: str) -> None:
    """Keep the ``digest`` of a file that has just been written."""
    write_bytes(location + _CHECKSUM, checksum.encode())


def write_checked(location: str, content: bytes) -> None:
    """Write a file and its checksum."""
    write_bytes(location, content)
    write_checksum(location, xxhash.xxh3_128_hexdigest(content))


@contextmanager
def checked_copy(location: str, checksum: str | None = None) -> Iterator[str]:
    """As ``local_copy``, once the file is verified. One without any checksum passes."""
    with ExitStack() as stack:
        try:
            path = stack.enter_context(local_copy(location))
        except FileNotFoundError:
            raise DamagedError.missing(location) from None
        with suppress(FileNotFoundError):
            expected = read_bytes(location + _CHECKSUM) if checksum is None else checksum.encode()
            if expected != digest(path).encode():
                raise DamagedError.at(location)
        yield path


def read_checked(location: str, checksum: str | None = None) -> bytes:
    """A file's content, verified."""
    with checked_copy(location, checksum) as path:
        return read_bytes(path)


def write_json(location: str, value: Any, overwrite: bool = True) -> None:
    """Write JSON with its checksum. Without ``overwrite``, an existing file stays as it is."""
    content = encode_record(value)
    if overwrite:
        write_bytes(location, content)
    else:
        _backend(location).write_once(location, content)


def read_json(location: str) -> Any:
    """Read JSON, and raise ``DamagedError`` if it does not match its checksum."""
    try:
        return decode_record(read_bytes(location))
    except ValueError as error:
        raise DamagedError.at(location, error) from None


def read_versioned(location: str, newest: int) -> dict[str, Any]:
    """Read a JSON record, and refuse one that a later release wrote."""
    record = read_json(location)
    if not isinstance(record, dict) or not isinstance(record.get("format_version"), int):
        raise DamagedError.at(location, "it has no format_version")
    LaterFormat.refuse(location, record["format_version"], newest)
    return record


def read_required(location: str, newest: int) -> dict[str, Any]:
    """Read a versioned record, and raise ``DamagedError`` if it is missing."""
    try:
        return read_versioned(location, newest)
    except FileNotFoundError:
        raise DamagedError.missing(location) from None


def read_optional(location: str, newest: int) -> dict[str, Any]:
    """Read a versioned record that is dispensable. It is empty if missing or damaged."""
    try:
        return read_versioned(location, newest)
    except (FileNotFoundError, DamagedError):
        return {}
