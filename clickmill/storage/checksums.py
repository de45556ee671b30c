"""Verified binary files. A checksum that the reader does not give lies in ``NAME.xxh3``."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import xxhash

from clickmill import storage
from clickmill.core.errors import DamagedError

SUFFIX = ".xxh3"


def write_checksum(location: str, digest: str) -> None:
    """Keep the ``storage.digest`` of a file that has just been written."""
    storage.write_bytes(location + SUFFIX, digest.encode())


def write_checked(location: str, content: bytes) -> None:
    """Write a file and its checksum."""
    storage.write_bytes(location, content)
    write_checksum(location, xxhash.xxh3_128_hexdigest(content))


@contextmanager
def checked_copy(location: str, checksum: str | None = None) -> Iterator[str]:
    """As ``storage.local_copy``, once the file is verified. One without any checksum passes."""
    with ExitStack() as stack:
        try:
            path = stack.enter_context(storage.local_copy(location))
        except FileNotFoundError:
            raise DamagedError.missing(location) from None
        with suppress(FileNotFoundError):
            expected = (
                storage.read_bytes(location + SUFFIX) if checksum is None else checksum.encode()
            )
            if expected != storage.digest(path).encode():
                raise DamagedError.at(location)
        yield path


def read_checked(location: str, checksum: str | None = None) -> bytes:
    """A file's content, verified."""
    with checked_copy(location, checksum) as path:
        return storage.read_bytes(path)
