"""Input files in S3 or on a web server: their metadata, listings and local copies."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from typing import Any

from clickmill import storage
from clickmill.core import urls
from clickmill.core.errors import UserError
from clickmill.core.hashing import file_digest
from clickmill.data.files import web
from clickmill.data.files.partitions import date_of, is_hidden, period_of

#: With more undated folders than this, one listing of everything takes fewer requests.
_MOST_FOLDERS = 40
#: Extra days to list, in case some of the newest are not ready, or are excluded.
_SPARE_DAYS = 3


@dataclass(frozen=True)
class RemoteStatus:
    """A file's metadata, which is known without reading the file."""

    size: int
    mtime_ns: int
    #: Changes whenever the content does. None if the server gives no such thing.
    version: str | None


#: Each object's status, by address. A folder that was not entered ends in a slash, and has None.
Objects = dict[str, RemoteStatus | None]
_Entries = Iterator[tuple[str, RemoteStatus | None]]


def status(name: str) -> RemoteStatus:
    """The metadata of a file on a web server or in S3."""
    if urls.is_web(name):
        return RemoteStatus(*web.metadata(name))
    storage.require(name)
    from clickmill.storage.s3_requests import request

    head = request(name, "head_object")
    return _s3_status(head["ContentLength"], head["LastModified"], head["ETag"])


def _s3_status(size: int, modified: datetime, etag: str) -> RemoteStatus:
    """An object's metadata. Times are whole seconds, so that listings and headers agree."""
    return RemoteStatus(size, int(modified.timestamp()) * 10**9, etag)


@contextmanager
def local_file(name: str, expected: str | None = None) -> Iterator[str]:
    """A local path with a file's content. A download must have the ``expected`` digest."""
    with ExitStack() as stack:
        path = name
        if urls.is_web(name):
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="clickmill-"))
            with web.explained(name):
                web.transfer(name, path := os.path.join(folder, "download"))
        elif urls.is_remote(name):
            path = stack.enter_context(storage.local_copy(name))
        if expected and path != name and file_digest(path) != expected:
            raise changed(name)
        yield path


def changed(name: str) -> UserError:
    """The error for an input file that was written to during the run."""
    return UserError(f"{name} changed after this run began. Start a new run once it is complete.")


@dataclass(frozen=True)
class DateWindow:
    """The newest ``days`` dates up to ``until``."""

    days: int
    until: str | None = None

    def start(self, periods: Iterable[str]) -> str | None:
        """The first date to list, given the days and months that have folders. None: list all."""
        days = 0
        for period in sorted({*periods}, reverse=True):
            if self.until is None or period <= self.until:
                is_month = period.count("-") == 1
                days += 28 if is_month and days else 1
                if days >= self.days + _SPARE_DAYS:
                    return f"{period}-01" if is_month else period
        return None


def recent(folder: str, root: str, window: DateWindow) -> tuple[Objects, str | None]:
    """List a folder in S3 without its old dated sub-folders.

    Also returns the date from which the listing is complete, or None if nothing was skipped.
    Dates are read from the part of an address after ``root``.
    """
    found: Objects = {}
    dated: dict[str, dict[str, str]] = {}
    level, visited = [folder], 0
    while level:
        if (visited := visited + len(level)) > _MOST_FOLDERS:
            return dict(entries(folder)), None
        parents, level = level, []
        for parent in parents:
            for address, status in entries(parent, Delimiter="/"):
                child = address.removesuffix("/")
                if status or is_hidden(child.rpartition("/")[2]):
                    found[address] = status
                elif period := period_of(child[len(root) :]):
                    dated.setdefault(parent, {})[address] = period
                else:
                    level.append(child)

    since = window.start(period for children in dated.values() for period in children.values())
    for parent, children in dated.items():
        wanted = {c: period for c, period in children.items() if f"{period}-99" >= (since or "")}
        for address, status in _key_range(parent, [*wanted]):
            name = address[len(parent) + 1 :]
            if (period := wanted.get(f"{parent}/{name.partition('/')[0]}/")) is None:
                continue
            found[address] = status
            is_data = since and not any(map(is_hidden, name.split("/")))
            if is_data and not (date_of(address[len(root) :]) or "").startswith(period):
                return dict(entries(folder)), None  # The folders' dates are not their files' days.
    return found, since


def _key_range(parent: str, folders: list[str]) -> _Entries:
    """The objects from the first of these folders to the last, in the order of their keys."""
    if folders:
        last = max(folders)
        for address, status in entries(parent, StartAfter=min(folders).split("/", 3)[3]):
            if address > last and not address.startswith(last):
                return
            yield address, status


def entries(folder: str, most_pages: int | None = None, **options: Any) -> _Entries:
    """List everything under a folder, a thousand to a page. A ``Delimiter`` lists one level."""
    storage.require(folder)
    from clickmill.storage.s3_requests import pages

    bucket = "/".join(folder.split("/")[:3])
    for page in islice(pages(folder, **options), most_pages):
        for each in page.get("Contents", ()):
            if not each["Key"].endswith("/"):
                status = _s3_status(each["Size"], each["LastModified"], each["ETag"])
                yield f"{bucket}/{each['Key']}", status
        for each in page.get("CommonPrefixes", ()):
            yield f"{bucket}/{each['Prefix']}", None
