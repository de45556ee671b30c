"""A lock in S3: an object that its holder keeps rewriting. No clocks need to agree."""

import posixpath
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from clickmill.core.errors import ClickmillError
from clickmill.storage.s3_requests import (
    Conflict,
    T,
    check_conditional_writes,
    get,
    put_if,
    request,
)

BEAT_SECONDS = 2.0
#: A holder is dead once a waiter has seen no change this many times. Counting looks rather than
#: seconds means that an outage of the server, when nobody can write, ends no lease.
MISSED_BEATS = 15

_held: set["_Lease"] = set()


class _Lease:
    def __init__(self, location: str) -> None:
        self.location, self.folder = location, posixpath.dirname(location) + "/"
        self.etag: str | None = None
        self._renewed = 0.0
        self._mutex = threading.Lock()

    def claim(self, etag: str | None) -> bool:
        started = time.monotonic()
        self.etag = put_if(self.location, uuid.uuid4().hex.encode(), etag)
        self._renewed = started
        return self.etag is not None

    def renew(self, older_than: float) -> bool:
        """Whether the lease is still ours."""
        with self._mutex:
            if self.etag is not None and time.monotonic() - self._renewed >= older_than:
                self.claim(self.etag)
            return self.etag is not None


def check(location: str) -> None:
    """Keep a holder that has lost its lease out of the folder that the lease was for."""
    for lease in [*_held]:
        if location.startswith(lease.folder) and not lease.renew(BEAT_SECONDS * MISSED_BEATS / 3):
            raise ClickmillError(
                f"Another run took over {lease.folder} while this one was stalled or cut off. "
                "Run the same command again to use its result."
            )


@contextmanager
def lock(location: str, on_wait: Callable[[], None]) -> Iterator[None]:
    check_conditional_writes(location)
    lease = _Lease(location)
    if not lease.claim(None):
        on_wait()
        seen, unchanged = None, 0
        while lease.etag is None:
            time.sleep(BEAT_SECONDS)
            try:
                etag = get(location)[1]
            except FileNotFoundError:
                lease.claim(None)
                continue
            seen, unchanged = etag, unchanged + 1 if etag == seen else 0
            if unchanged >= MISSED_BEATS:
                lease.claim(etag)
    with _holding(lease):
        yield


@contextmanager
def try_lock(location: str) -> Iterator[bool]:
    check_conditional_writes(location)
    lease = _Lease(location)
    if lease.claim(None):
        with _holding(lease):
            yield True
    else:
        yield False


@contextmanager
def _holding(lease: _Lease) -> Iterator[None]:
    done = threading.Event()

    def beat() -> None:
        # The holder's own next request meets the same trouble, and reports it.
        with suppress(ClickmillError):
            while not done.wait(BEAT_SECONDS) and lease.renew(0):
                pass

    def release() -> None:
        beating.join()
        with suppress(ClickmillError, Conflict, FileNotFoundError):
            if lease.renew(0):
                request(
                    lease.location, lambda s3, place: s3.delete_object(**place, IfMatch=lease.etag)
                )

    beating = threading.Thread(target=beat, daemon=True)
    beating.start()
    _held.add(lease)
    try:
        yield
    finally:
        _held.discard(lease)
        done.set()
        # A server that is away must not hold up an error or a cancel; the lease then runs out.
        releasing = threading.Thread(target=release, daemon=True)
        releasing.start()
        releasing.join(BEAT_SECONDS * 5)


def checked_request(location: str, send: Callable[[Any, dict[str, str]], T]) -> T:
    """As ``request``, with a look at the lease before each try."""

    def checked(s3: Any, place: dict[str, str]) -> T:
        check(location)
        return send(s3, place)

    return request(location, checked)
