"""Input files in S3 or on a web server: their metadata, listings, and resumable downloads."""

import logging
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from email.utils import mktime_tz, parsedate_tz
from itertools import islice
from typing import Any

from requests import RequestException, Response, Session
from requests.adapters import HTTPAdapter, Retry
from urllib3.exceptions import InvalidHeader

from clickmill import storage
from clickmill.core import urls
from clickmill.core.errors import UserError
from clickmill.core.hashing import file_digest
from clickmill.data.files.partitions import date_of, is_hidden, period_of

TIMEOUT_SECONDS = 60
#: The cap on Retry-After. A server may ask for hours, and a run that waits so long looks dead.
LONGEST_WAIT_SECONDS = 120
#: A download fails once this many responses in a row break off without a new byte.
_MOST_IDLE = 3
#: A progress callback, which gets the number of a file's bytes that are done.
Advance = Callable[[int], None]
#: With more undated folders than this, one listing of everything takes fewer requests.
_MOST_FOLDERS = 40
#: Extra days to list, in case some of the newest are not ready, or are excluded.
_SPARE_DAYS = 3


class _Retry(Retry):
    """Waits as long as a server's Retry-After asks, within a bound."""

    def get_retry_after(self, response: Any) -> float | None:
        with suppress(InvalidHeader, OverflowError, ValueError):
            return min(super().get_retry_after(response) or 0, LONGEST_WAIT_SECONDS)
        return None


_RETRY = _Retry(
    total=2, backoff_factor=1, status_forcelist=(429, *range(500, 600)), raise_on_status=False
)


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


class Refused(Exception):
    """A download failed. The message quotes no part of the address, which may hold a secret."""


def status(name: str) -> RemoteStatus:
    """The metadata of a file on a web server or in S3."""
    if urls.is_web(name):
        # Not HEAD, which an address that is signed for GET refuses.
        with _explained(name), _get(name, {}) as answer:
            size = int(answer.headers.get("Content-Length", 0))
        modified = parsedate_tz(answer.headers.get("Last-Modified", ""))
        return RemoteStatus(size, mktime_tz(modified) * 10**9 if modified else 0, _version(answer))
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
            with _explained(name):
                transfer(name, path := os.path.join(folder, "download"))
        elif urls.is_remote(name):
            path = stack.enter_context(storage.local_copy(name))
        if expected and path != name and file_digest(path) != expected:
            raise changed(name)
        yield path


def changed(name: str) -> UserError:
    """The error for an input file that was written to during the run."""
    return UserError(f"{name} changed after this run began. Start a new run once it is complete.")


def transfer(
    address: str, path: str, size: int | None = None, advance: Advance = lambda n: None
) -> None:
    """Download into a file, resuming after the bytes that it holds.

    urllib3 retries a failed request, but not a response that breaks off, so that is resumed here.
    """
    idle, furthest, version = 0, bytes_in(path), None
    while idle < _MOST_IDLE:
        have = bytes_in(path)
        rest = {"Range": f"bytes={have}-", "If-Range": version} if have else {}
        with _get(address, rest) as answer:
            code = answer.status_code
            if code == 416 and size and have < size:
                raise Refused(f"it offers no more than {have:,} bytes, not {size:,}")
            if code == 416 and (size or answer.headers.get("Content-Range") == f"bytes */{have}"):
                return
            # Ranges count the bytes as they are sent, and the file holds them decoded.
            must_restart = code == 416 or _is_encoded(answer)
            is_usable = code == 200 or not must_restart
            if is_usable and _save(answer, path, have if code == 206 else 0, size, advance):
                return
        version, have = _version(answer), bytes_in(path)
        if must_restart:
            os.truncate(path, 0)
        idle, furthest = (0, have) if have > furthest else (idle + 1, furthest)
    raise Refused("the connection was cut")


def bytes_in(path: str) -> int:
    return os.path.getsize(path) if os.path.exists(path) else 0


def _save(answer: Response, path: str, have: int, size: int | None, advance: Advance) -> bool:
    """Write a response's body after the first ``have`` bytes. Returns False if it broke off."""
    # Check the size before anything is overwritten: a dead link often answers with a web page.
    length = "" if _is_encoded(answer) else answer.headers.get("Content-Length", "")
    if size is not None and length.isdigit() and have + int(length) != size:
        raise Refused(f"it offers {have + int(length):,} bytes, not {size:,}")
    mode = "ab" if have else "wb"
    with storage.explain_full_disk(path), open(path, mode) as out, suppress(RequestException):
        for block in answer.iter_content(2**20):
            advance(have := have + out.write(block))
            if size is not None and have > size:
                return True
        return not answer.raw.length_remaining
    return False


@contextmanager
def _get(address: str, headers: Mapping[str, Any]) -> Iterator[Response]:
    """Send a GET. The libraries' errors and logs quote the address, so they are redacted."""
    for module in ("connection", "connectionpool", "util.retry"):
        logging.getLogger(f"urllib3.{module}").addFilter(_drop_queries)
    with Session() as session:
        session.headers["Accept-Encoding"] = "identity"
        for scheme in ("http://", "https://"):
            session.mount(scheme, HTTPAdapter(max_retries=_RETRY))
        url = urls.reveal(address)
        try:
            answer = session.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS)
        except (RequestException, ValueError) as error:
            raise Refused(type(error).__name__) from None
        with answer:
            if answer.status_code not in ((200, 206, 416) if "Range" in headers else (200,)):
                raise Refused(f"HTTP {answer.status_code}")
            yield answer


def _drop_queries(record: logging.LogRecord) -> bool:
    record.msg, record.args = re.sub(r"\?\S+", "", record.getMessage()), ()
    return True


def _is_encoded(answer: Response) -> bool:
    return answer.headers.get("Content-Encoding", "identity").lower() not in ("", "identity")


def _version(answer: Response) -> str | None:
    return answer.headers.get("ETag") or answer.headers.get("Last-Modified")


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except Refused as refusal:
        advice = "Check the address and the network, then run the same command again."
        if str(refusal) in ("HTTP 401", "HTTP 403"):
            advice = "Give valid credentials in the address, or in ~/.netrc."
        raise UserError(f"Cannot download {name} ({refusal}). {advice}") from None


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
