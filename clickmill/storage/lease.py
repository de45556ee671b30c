"""Conditional writes to S3, and the lock that is built on them.

The lock is a lease: an object that its holder keeps rewriting. No clocks need to agree.
"""

import posixpath
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress

from clickmill.core.errors import ClickmillError, UserError
from clickmill.storage.s3_requests import Conflict, client, get, guards, request, split

BEAT_SECONDS = 2.0
#: A holder is dead once a waiter has seen no change this many times. Counting looks rather than
#: seconds means that an outage of the server, when nobody can write, ends no lease.
MISSED_BEATS = 15
_probed: set[tuple[str, str]] = set()


def put_if(location: str, content: bytes, etag: str | None) -> str | None:
    """Write an object only if it has this ETag or, given None, only if it is new.

    Returns the new ETag, or None if the condition failed.
    """
    condition = {"IfNoneMatch": "*"} if etag is None else {"IfMatch": etag}
    with suppress(Conflict, FileNotFoundError):
        return request(location, "put_object", Body=content, **condition)["ETag"]
    # An earlier attempt may have got through, although its response was lost.
    with suppress(FileNotFoundError):
        if (found := get(location))["Body"] == content:
            return found["ETag"]
    return None


class _Lease:
    """One process's claim to the folder in which the lock object lies."""

    def __init__(self, location: str) -> None:
        _require_conditional_writes(location)
        self.location, self._folder = location, posixpath.dirname(location) + "/"
        self.etag: str | None = None
        self._renewed = 0.0
        self._mutex = threading.Lock()

    def claim(self, etag: str | None) -> bool:
        started = time.monotonic()
        self.etag = put_if(self.location, uuid.uuid4().hex.encode(), etag)
        self._renewed = started
        return self.etag is not None

    def renew(self, older_than: float) -> bool:
        """Renew the lease if it is so many seconds old. Returns whether it is still held."""
        with self._mutex:
            if self.etag is not None and time.monotonic() - self._renewed >= older_than:
                self.claim(self.etag)
            return self.etag is not None

    def guard(self, location: str) -> None:
        """Refuse a request within the lease's folder, if another run has taken the lease over."""
        is_guarded = location.startswith(self._folder) and location != self.location
        if is_guarded and not self.renew(BEAT_SECONDS * MISSED_BEATS / 3):
            raise ClickmillError(
                f"Another run took over {self._folder} while this one was stalled or cut off. "
                "Run the same command again to use its result."
            )


@contextmanager
def lock(location: str, on_wait: Callable[[], None]) -> Iterator[None]:
    lease = _Lease(location)
    if not lease.claim(None):
        on_wait()
        seen, unchanged = None, 0
        while lease.etag is None:
            time.sleep(BEAT_SECONDS)
            try:
                etag = get(location)["ETag"]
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
    lease = _Lease(location)
    taken = lease.claim(None)
    with _holding(lease) if taken else nullcontext():
        yield taken


@contextmanager
def _holding(lease: _Lease) -> Iterator[None]:
    """Renew the lease in a thread for the length of the block, and then release it."""
    done = threading.Event()

    def beat() -> None:
        # The holder's own next request meets the same error, and reports it.
        with suppress(ClickmillError):
            while not done.wait(BEAT_SECONDS) and lease.renew(0):
                pass

    def release() -> None:
        beating.join()
        with suppress(ClickmillError, Conflict, FileNotFoundError):
            if lease.renew(0):
                request(lease.location, "delete_object", IfMatch=lease.etag)

    beating = threading.Thread(target=beat, daemon=True)
    beating.start()
    guards.add(lease.guard)
    try:
        yield
    finally:
        guards.discard(lease.guard)
        done.set()
        # A server that is down must not hold up an error or a cancel; the lease then runs out.
        releasing = threading.Thread(target=release, daemon=True)
        releasing.start()
        releasing.join(BEAT_SECONDS * 5)


def _require_conditional_writes(location: str) -> None:
    """Refuse a server on which two runs could both take a lock. Each bucket is probed once."""
    bucket = split(location)[0]
    if (server := (client().meta.endpoint_url, bucket)) in _probed:
        return
    probe = f"{location}.probe-{uuid.uuid4().hex}"
    request(probe, "put_object", Body=b"probe")
    try:
        for condition in ({"IfNoneMatch": "*"}, {"IfMatch": f'"{"0" * 32}"'}):
            with suppress(Conflict):
                request(probe, "put_object", Body=b"probe", **condition)
                raise UserError(
                    f"The S3 server of the bucket {bucket} ignores conditional writes "
                    "(If-None-Match and If-Match), so two runs could overwrite each other. "
                    "Upgrade it, or set CLICKMILL_STORE to a shared folder."
                )
    finally:
        request(probe, "delete_object")
    _probed.add(server)
