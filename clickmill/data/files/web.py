"""Resumable downloads from web servers, whose errors and logs quote no secret."""

import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from requests import RequestException, Response, Session
from requests.adapters import HTTPAdapter, Retry
from urllib3.exceptions import InvalidHeader

from clickmill import storage
from clickmill.core import urls
from clickmill.core.errors import UserError

TIMEOUT_SECONDS = 60
#: The cap on Retry-After. A server may ask for hours, and a run that waits so long looks dead.
LONGEST_WAIT_SECONDS = 120
#: A download fails once this many responses in a row break off without a new byte.
_MOST_IDLE = 3
#: A progress callback, which gets the number of a file's bytes that are done.
Advance = Callable[[int], None]


class _Retry(Retry):
    """Waits as long as a server's Retry-After asks, within a bound."""

    def get_retry_after(self, response: Any) -> float | None:
        with suppress(InvalidHeader, OverflowError, ValueError):
            return min(super().get_retry_after(response) or 0, LONGEST_WAIT_SECONDS)
        return None


_RETRY = _Retry(
    total=2, backoff_factor=1, status_forcelist=(429, *range(500, 600)), raise_on_status=False
)


class Refused(Exception):
    """A download failed. The message quotes no part of the address, which may hold a secret."""


def metadata(name: str) -> tuple[int, int, str | None]:
    """A file's size, its modification time in nanoseconds, and its version."""
    # Not HEAD, which an address that is signed for GET refuses.
    with explained(name), _get(name, {}) as answer:
        size = int(answer.headers.get("Content-Length", 0))
    modified = parsedate_tz(answer.headers.get("Last-Modified", ""))
    return size, mktime_tz(modified) * 10**9 if modified else 0, _version(answer)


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
def explained(name: str) -> Iterator[None]:
    try:
        yield
    except Refused as refusal:
        advice = "Check the address and the network, then run the same command again."
        if str(refusal) in ("HTTP 401", "HTTP 403"):
            advice = "Give valid credentials in the address, or in ~/.netrc."
        raise UserError(f"Cannot download {name} ({refusal}). {advice}") from None
