"""Binary files whose checksum lies beside them, as ``NAME.xxh3``."""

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
def checked_copy(location: str) -> Iterator[str]:
    """As ``storage.local_copy``, once the file is verified. One without a checksum passes."""
    with ExitStack() as stack:
        try:
            path = stack.enter_context(storage.local_copy(location))
        except FileNotFoundError:
            raise DamagedError.missing(location) from None
        with suppress(FileNotFoundError):
            if storage.read_bytes(location + SUFFIX) != storage.digest(path).encode():
                raise DamagedError.at(location)
        yield path


def read_checked(location: str) -> bytes:
    """A file's content, verified."""
    with checked_copy(location) as path:
        return storage.read_bytes(path)
