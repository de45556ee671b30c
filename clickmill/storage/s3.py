"""Storage in S3, or in any server with its interface and conditional writes."""

import io
import os
import posixpath
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, cast

from clickmill.storage import lease
from clickmill.storage.disk import explain_full_disk
from clickmill.storage.lease import checked_request
from clickmill.storage.lease import lock as lock
from clickmill.storage.lease import try_lock as try_lock
from clickmill.storage.s3_requests import get, put_if
from clickmill.storage.s3_transfers import download, upload

#: A larger file waits for its upload on disk.
_IN_MEMORY_BYTES = 64 * 2**20
#: The end of a shard holds its table of contents, which Arrow reads in several small steps.
_TAIL_BYTES = 16 * 2**10
#: A checkpoint has thousands of files.
_DELETES_AT_ONCE = 16
_log_lengths: dict[str, int] = {}


def exists(location: str) -> bool:
    with suppress(FileNotFoundError):
        return bool(checked_request(location, lambda s3, place: s3.head_object(**place)))
    return any(page.get("Contents") for page in _pages(location, PaginationConfig={"MaxItems": 1}))


def names(folder: str) -> list[str]:
    found = set()
    for page in _pages(folder, Delimiter="/"):
        keys = [entry["Key"] for entry in page.get("Contents", ())]
        keys += [entry["Prefix"].removesuffix("/") for entry in page.get("CommonPrefixes", ())]
        found |= {posixpath.basename(key) for key in keys}
    return sorted(found - {""})


def files(folder: str) -> dict[str, int]:
    prefix = _prefix(folder.removeprefix("s3://").partition("/")[2])
    return {
        entry["Key"].removeprefix(prefix): entry["Size"]
        for page in _pages(folder)
        for entry in page.get("Contents", ())
        if not entry["Key"].endswith("/")
    }


def size(location: str) -> int:
    if inside := files(location):
        return sum(inside.values())
    return checked_request(location, lambda s3, place: s3.head_object(**place))["ContentLength"]


def remove(location: str) -> None:
    def delete(each: str) -> None:
        with suppress(FileNotFoundError):
            checked_request(each, lambda s3, place: s3.delete_object(**place))

    with ThreadPoolExecutor(_DELETES_AT_ONCE) as pool:
        [*pool.map(delete, [*(f"{location}/{name}" for name in files(location)), location])]


def read_bytes(location: str) -> bytes:
    lease.check(location)
    return get(location)[0]


def open_ranges(location: str) -> BinaryIO:
    return cast(BinaryIO, _Ranges(location))


@contextmanager
def local_copy(location: str) -> Iterator[str]:
    with (
        explain_full_disk(tempfile.gettempdir()),
        tempfile.TemporaryDirectory(prefix="clickmill-") as folder,
    ):
        target = os.path.join(folder, posixpath.basename(location))
        inside = {f"{location}/{name}": os.path.join(target, name) for name in files(location)}
        for source, path in (inside or {location: target}).items():
            download(source, path)
        yield target


@contextmanager
def create(location: str) -> Iterator[BinaryIO]:
    with (
        explain_full_disk(tempfile.gettempdir()),
        tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES) as file,
    ):
        yield cast(BinaryIO, file)
        upload(location, cast(BinaryIO, file))


def write_once(location: str, content: bytes) -> None:
    lease.check(location)
    put_if(location, content, None)


def append(log: str, lines: bytes) -> None:
    """An object cannot grow, so a log is a folder of objects numbered from 0."""
    lease.check(log)
    number = _log_lengths.get(log) or len(names(log))
    while put_if(f"{log}/{number:08d}", lines, None) is None:
        number = max(number + 1, len(names(log)))
    _log_lengths[log] = number + 1


def read_appended(log: str, cursor: int) -> tuple[bytes, int]:
    parts: list[bytes] = []
    with suppress(FileNotFoundError):
        while True:
            parts.append(read_bytes(f"{log}/{cursor + len(parts):08d}"))
    return b"".join(parts), cursor + len(parts)


class _Ranges(io.RawIOBase):
    def __init__(self, location: str) -> None:
        self._location, self._position = location, 0
        self._tail, self._size = self._fetch(f"-{_TAIL_BYTES}")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, count: int = -1) -> bytes:
        start = self._position
        stop = self._size if count < 0 else min(start + count, self._size)
        self._position = max(start, stop)
        tail_start = self._size - len(self._tail)
        if start >= tail_start or start == stop:
            return self._tail[start - tail_start : stop - tail_start]
        return self._fetch(f"{start}-{stop - 1}")[0]

    def _fetch(self, span: str) -> tuple[bytes, int]:
        def send(s3: Any, place: dict[str, str]) -> tuple[bytes, int]:
            answer = s3.get_object(**place, Range=f"bytes={span}")
            return answer["Body"].read(), int(answer["ContentRange"].rpartition("/")[2])

        return checked_request(self._location, send)


def _pages(folder: str, **options: Any) -> list[dict[str, Any]]:
    def send(s3: Any, place: dict[str, str]) -> list[dict[str, Any]]:
        pages = s3.get_paginator("list_objects_v2")
        return list(pages.paginate(Bucket=place["Bucket"], Prefix=_prefix(place["Key"]), **options))

    return checked_request(folder, send)


def _prefix(key: str) -> str:
    return f"{key.rstrip('/')}/" if key else ""
