"""The storage back end for S3, and for any server with S3's interface and conditional writes."""

import io
import os
import posixpath
import tempfile
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, BinaryIO, cast

from boto3.s3.transfer import TransferConfig, create_transfer_manager
from s3transfer.exceptions import RetriesExceededError, S3DownloadFailedError

from clickmill.core.errors import ClickmillError, UserError
from clickmill.storage import s3_requests
from clickmill.storage.disk import explain_full_disk
from clickmill.storage.lease import lock as lock
from clickmill.storage.lease import put_if
from clickmill.storage.lease import try_lock as try_lock
from clickmill.storage.s3_requests import client, explained, get, not_served, pages, request, split

TRANSFERS = TransferConfig(
    multipart_threshold=16 * 2**20,
    multipart_chunksize=16 * 2**20,
    max_concurrency=8,
    num_download_attempts=50,
    # The other client, CRT, would bypass our waiting and the lease's guard.
    preferred_transfer_client="classic",
)
#: A larger file is kept on disk until it is uploaded.
_IN_MEMORY_BYTES = 64 * 2**20
#: The end of a shard holds its table of contents, which Arrow reads in several small steps.
_TAIL_BYTES = 16 * 2**10
#: A checkpoint has thousands of files.
_DELETES_AT_ONCE = 16
_log_lengths: dict[str, int] = {}


def exists(location: str) -> bool:
    with suppress(FileNotFoundError):
        return bool(request(location, "head_object"))
    first = pages(location.rstrip("/"), PaginationConfig={"MaxItems": 1})
    return any(page.get("Contents") for page in first)


def names(folder: str) -> list[str]:
    found = set()
    for page in pages(folder.rstrip("/"), Delimiter="/"):
        keys = [entry["Key"] for entry in page.get("Contents", ())]
        keys += [entry["Prefix"].removesuffix("/") for entry in page.get("CommonPrefixes", ())]
        found |= {posixpath.basename(key) for key in keys}
    return sorted(found - {""})


def files(folder: str) -> dict[str, int]:
    prefix = split(folder.rstrip("/") + "/")[1]
    return {
        entry["Key"].removeprefix(prefix): entry["Size"]
        for page in pages(folder.rstrip("/"))
        for entry in page.get("Contents", ())
        if not entry["Key"].endswith("/")
    }


def size(location: str) -> int:
    if inside := files(location):
        return sum(inside.values())
    return request(location, "head_object")["ContentLength"]


def remove(location: str) -> None:
    def delete(each: str) -> None:
        with suppress(FileNotFoundError):
            request(each, "delete_object")

    with ThreadPoolExecutor(_DELETES_AT_ONCE) as pool:
        [*pool.map(delete, [*(f"{location}/{name}" for name in files(location)), location])]


def read_bytes(location: str) -> bytes:
    return get(location)["Body"]


def open_ranges(location: str) -> BinaryIO:
    return cast(BinaryIO, _RangeReader(location))


@contextmanager
def local_copy(location: str) -> Iterator[str]:
    with (
        explain_full_disk(tempfile.gettempdir()),
        tempfile.TemporaryDirectory(prefix="clickmill-") as folder,
    ):
        target = os.path.join(folder, posixpath.basename(location))
        inside = {f"{location}/{name}": os.path.join(target, name) for name in files(location)}
        for source, path in (inside or {location: target}).items():
            _download(source, path)
        yield target


@contextmanager
def create(location: str) -> Iterator[BinaryIO]:
    with (
        explain_full_disk(tempfile.gettempdir()),
        tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES) as file,
    ):
        yield cast(BinaryIO, file)
        is_small = file.seek(0, os.SEEK_END) < TRANSFERS.multipart_threshold
        file.seek(0)
        if is_small:  # One request needs no threads, and Ctrl-C ends it at once.
            request(location, "put_object", Body=file.read())
        else:
            _upload(cast(BinaryIO, file), location)


def write_once(location: str, content: bytes) -> None:
    put_if(location, content, None)


def append(log: str, lines: bytes) -> None:
    """Add to a log, which is a folder of objects numbered from 0 because no object can grow."""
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


def _transfer(location: str, method: str, **arguments: Any) -> None:
    """Upload or download in parts. After Ctrl-C, boto3's threads stop waiting out an outage."""

    def give_up(place: str) -> None:
        if place == location:
            raise not_served(location, "whole")

    bucket, key = split(location)
    with ExitStack() as stack, create_transfer_manager(client(), TRANSFERS) as transfers:
        try:
            with explained(location):
                getattr(transfers, method)(bucket=bucket, key=key, **arguments).result()
        except BaseException:
            s3_requests.guards.add(give_up)
            stack.callback(s3_requests.guards.discard, give_up)
            raise


def _download(location: str, path: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    try:
        _transfer(location, "download", fileobj=path)
    except S3DownloadFailedError:
        raise UserError(f"{location} changed while it was read. Start a new run.") from None
    except RetriesExceededError:
        raise not_served(location, "whole (the connection was cut each time)") from None


def _upload(file: BinaryIO, location: str) -> None:
    mark = {"upload": uuid.uuid4().hex}
    try:
        _transfer(location, "upload", fileobj=file, extra_args={"Metadata": mark})
    except FileNotFoundError:
        # An earlier attempt may have completed the upload, although its response was lost.
        with suppress(FileNotFoundError):
            if request(location, "head_object")["Metadata"] == mark:
                return
        message = f"S3 dropped the upload of {location}. Run the command again."
        raise ClickmillError(message) from None


class _RangeReader(io.RawIOBase):
    """A seekable file that fetches only the byte ranges that are read."""

    def __init__(self, location: str) -> None:
        self._location, self._position = location, 0
        tail = get(location, Range=f"bytes=-{_TAIL_BYTES}")
        self._tail, self._size = tail["Body"], int(tail["ContentRange"].rpartition("/")[2])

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
        return get(self._location, Range=f"bytes={start}-{stop - 1}")["Body"]
