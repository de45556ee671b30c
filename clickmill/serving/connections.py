"""Limits on the time and the memory that a worker's HTTP connections may take.

uvicorn waits for ever for a request's head and for a client to read, and it buffers any number of
headers and pipelined requests. Its ``http`` option takes a protocol, so ours stands in front of it.
"""

import asyncio
import json
import math
import re
import resource
import socket
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from http import HTTPStatus
from typing import Any, cast

import httptools
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from clickmill.serving.asgi import BODY_SECONDS
from clickmill.serving.reading import MEDIUM_BYTES

#: The time for a request's head to arrive, and for a client to read an answer.
HEAD_SECONDS = ANSWER_SECONDS = 10
#: Longer than the 600 s for which cloud load balancers keep an idle connection.
IDLE_SECONDS = 620
#: For each worker: the bytes of all unanswered requests and unread answers, and its connections.
MOST_HELD_BYTES, MOST_CONNECTIONS = 2**27, 4096
MOST_HEAD_BYTES, MOST_HEADERS, MOST_PIPELINED = 2**16, 200, 32
#: Requests of up to ``MEDIUM_BYTES`` get so much more, so that large ones cannot shut them out.
_SPARE_BYTES = 2**24
#: The time for a refused client to stop sending.
_LINGER_SECONDS = 2
_LONG_HEAD = f"A request's head may have {MOST_HEADERS} headers and {MOST_HEAD_BYTES:,} bytes."
#: An offer of HTTP/2, which Java's client makes by default. httptools skips such a request's body.
_UPGRADE = re.compile(rb"((?:[^\r\n]++\r\n)+?)upgrade:[^\r\n]*+\r\n", re.IGNORECASE)


def tune_listener(listener: socket.socket) -> None:
    """Set the options that a listening socket's connections inherit, and allow enough of them."""
    # Without this an answer's body waits 40 ms for its head's ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Only the kernel knows that an answer which it has buffered is not being read.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * ANSWER_SECONDS)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))


def error_body(message: str, status: int) -> dict[str, Any]:
    """An error in the application's form, for a request that does not reach the application."""
    return {"error_code": HTTPStatus(status).name, "message": message, "version": None}


def reporting_answers(app: ASGIApp) -> ASGIApp:
    """Wrap an application, to tell each connection when its request has been answered."""

    async def reporting(scope: Scope, receive: Receive, send: Send) -> None:
        with scope["state"]["answering"]() if scope["type"] == "http" else nullcontext():
            await app(scope, receive, send)

    return reporting


class OpenConnections:
    """A worker's connections. When they hold too much, those that have stalled longest go first."""

    def __init__(self) -> None:
        self.members: set[_Connection] = set()
        self.held = 0
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._most = min(MOST_CONNECTIONS, files // 2)

    def protocol(self, **options: Any) -> asyncio.Protocol:
        """A new connection's protocol: the value for uvicorn's ``http`` option."""
        return _Connection(self, **options)

    def close_overdue(self) -> None:
        """Close the connections whose time is up. Call this every second or more often."""
        now = time.monotonic()
        for connection in [each for each in self.members if each.deadline < now]:
            connection.time_out()

    def add(self, connection: "_Connection") -> None:
        if len(self.members) >= self._most:
            min(self.members, key=lambda each: (each.deadline == math.inf, each.since)).abort()
        self.members.add(connection)

    def make_room(self) -> None:
        now = time.monotonic()
        while self.held > MOST_HELD_BYTES:
            # Closing a connection whose request is waiting to be scored would free nothing.
            if not (stalled := [each for each in self.members if each.held and each.awaits_client]):
                return
            worst = max(stalled, key=lambda each: each.held * (now - each.since))
            if worst.held <= MEDIUM_BYTES and self.held <= MOST_HELD_BYTES + _SPARE_BYTES:
                return
            worst.refuse(503, "Too many bytes are arriving. Try again, or start more workers.")


class _Connection(asyncio.Protocol):
    """One connection. It follows the requests with a parser, and passes their bytes to uvicorn."""

    def __init__(self, connections: OpenConnections, app_state: dict, **options: Any) -> None:
        self._connections = connections
        state = app_state | {"answering": self._answering}
        #: uvicorn's protocol, until the connection is refused or closed.
        self._http: asyncio.Protocol | None = HttpToolsProtocol(app_state=state, **options)
        self._parser: Any = httptools.HttpRequestParser(self)
        #: The bytes of each request that has begun to arrive and has no answer yet.
        self._requests: deque[int] = deque()
        #: The bytes that have arrived since the last whole head or piece of a body.
        self._unparsed = 0
        self._headers = self.held = 0
        #: When the latest request began, and when the client must have sent its head or its body.
        self.since = time.monotonic()
        self._due: float | None = self.since + HEAD_SECONDS
        self._in_head = self._in_request = self._is_answering = False
        self._idle_until = self._read_by = math.inf

    @property
    def awaits_client(self) -> bool:
        return self._due is not None or self._transport.get_write_buffer_size() > 0

    @property
    def deadline(self) -> float:
        return min(self._read_by, self._due or (math.inf if self._requests else self._idle_until))

    def time_out(self) -> None:
        if self._in_head:
            self.refuse(408, f"The request's head did not arrive within {HEAD_SECONDS} s.")
        else:
            self.abort()

    def refuse(self, status: int, message: str) -> None:
        """Answer the request that is arriving with an error if it is next in turn, and close."""
        is_next = len(self._requests) == 1 and self._due is not None
        if not (self._http and is_next) or self._transport.get_write_buffer_size():
            self.abort()
            return
        body = json.dumps(error_body(message, status))
        head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nconnection: close\r\n"
        head += "retry-after: 1\r\n" if status == 503 else ""
        head += f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
        self._transport.write((head + body).encode())
        # Closing at once would reset a client that is still sending, and it would miss the answer.
        with suppress(OSError):
            self._transport.write_eof()
        self._release(ConnectionAbortedError())
        self._transport.resume_reading()
        self._due = time.monotonic() + _LINGER_SECONDS

    def abort(self) -> None:
        self._transport.abort()
        self.connection_lost(None)

    # asyncio's callbacks

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert self._http
        self._transport = cast(asyncio.Transport, transport)
        self._http.connection_made(transport)
        self._connections.add(self)

    def data_received(self, data: bytes) -> None:
        if not (http := self._http):
            return
        if not self._in_request and (offer := _UPGRADE.match(data, 0, MOST_HEAD_BYTES)):
            data = offer[1] + data[offer.end() :]
        self._unparsed += len(data)
        # uvicorn's parser meets the same errors, and answers them.
        with suppress(httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._parser.feed_data(data)
        if self._unparsed > MOST_HEAD_BYTES or self._headers > MOST_HEADERS:
            self.refuse(431, _LONG_HEAD)
        elif len(self._requests) > MOST_PIPELINED:
            self.abort()
        else:
            http.data_received(data)
            self._count()

    def pause_writing(self) -> None:
        self._read_by = time.monotonic() + ANSWER_SECONDS
        if self._http:
            self._http.pause_writing()

    def resume_writing(self) -> None:
        self._read_by = math.inf
        if self._http:
            self._http.resume_writing()
            self._count()

    def connection_lost(self, error: Exception | None) -> None:
        self._connections.members.discard(self)
        self._release(None)  # After an error, uvicorn would keep its keep-alive timer.

    # The parser's callbacks

    def on_message_begin(self) -> None:
        self._requests.append(0)
        self._in_request = True
        self._headers, self._in_head, self.since = 0, True, time.monotonic()
        self._due = self.since + HEAD_SECONDS
        if len(self._requests) > MOST_PIPELINED:
            raise OverflowError  # This stops the parser.

    def on_url(self, url: bytes) -> None:
        self._add(len(url))

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers += 1
        self._add(len(name) + len(value))
        if self._headers > MOST_HEADERS:
            raise OverflowError

    def on_headers_complete(self) -> None:
        # The application answers 408 first, unless it has answered without reading the body.
        self._due = time.monotonic() + BODY_SECONDS + 1
        self._unparsed, self._in_head = 0, False

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        self._add(len(body))

    def on_message_complete(self) -> None:
        self._due, self._unparsed, self._in_request = None, 0, False

    def _add(self, size: int) -> None:
        if self._requests:  # uvicorn discards the rest of a request that has its answer.
            self._requests[-1] += size

    @contextmanager
    def _answering(self) -> Iterator[None]:
        self._is_answering = True
        try:
            yield
        finally:
            self._is_answering, self._idle_until = False, time.monotonic() + IDLE_SECONDS
            if self._requests:
                self._requests.popleft()
            self._count()

    def _count(self) -> None:
        held = sum(self._requests)
        if self._http:
            held += self._unparsed + self._transport.get_write_buffer_size()
        grown, self.held = held - self.held, held
        self._connections.held += grown
        if grown > 0:
            self._connections.make_room()

    def _release(self, error: Exception | None) -> None:
        """Tell uvicorn that the client has gone, which frees what its requests hold."""
        if http := self._http:
            self._http = self._parser = None
            # A whole request stays in the queue for scoring, even after its client has gone.
            is_queued = self._is_answering and len(self._requests) > (self._due is not None)
            self._requests = deque([self._requests[0]] if is_queued else [])
            self._in_head = False
            self._count()
            http.connection_lost(error)
