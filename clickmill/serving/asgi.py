"""The ASGI application of ``clickmill serve``."""

import asyncio
import hmac
import io
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing
from functools import partial
from http import HTTPStatus
from typing import Any

import numpy as np
import pydantic_core
from prometheus_client import (
    CONTENT_TYPE_LATEST,
)
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from clickmill.scorer.conversion import BadInput
from clickmill.scorer.scorer import score_columns
from clickmill.serving import bodies, following, openapi
from clickmill.serving.bodies import MOST_BYTES, Parse, TooLarge
from clickmill.serving.following import Follower
from clickmill.serving.monitor import Monitor
from clickmill.serving.reading import Reader, Size, size_of

#: A worker refuses a request if this many of its size have arrived whole and are not answered yet,
#: or if it queued for longer than this. One costly body alone does not take so long.
MOST_WAITING, MOST_WAIT_SECONDS = 64, 2.0
BODY_SECONDS = 10
#: How gzip and zstd begin.
_COMPRESSED_STARTS = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd")
_Shape = Callable[[Mapping[str, np.ndarray]], dict[str, Any]]
_logger = logging.getLogger(__name__)


def make_app(follower: Follower, token: str | None = None) -> Starlette:
    """One worker's application. Every route but the health checks needs the ``token``, if any."""
    worker = _Worker(follower, token)
    routes = [
        Route("/rank", worker.rank, methods=["POST"]),
        Route("/invocations", worker.invocations, methods=["POST"]),
        Route("/health", worker.health),
        Route("/ping", worker.health),
        Route("/metrics", worker.metrics),
        Route("/openapi.json", worker.description),
    ]
    handlers = {HTTPException: worker.refuse}
    return Starlette(routes=routes, exception_handlers=handlers, lifespan=worker.following)


class _Worker:
    """The routes' handlers, and the state that they share in one process."""

    _reader: Reader

    def __init__(self, follower: Follower, token: str | None) -> None:
        self._follower, self._token, self._monitor = follower, token, Monitor()
        # Scoring runs off the event loop, which stays free to refuse requests and to answer probes.
        self._scoring = {size: ThreadPoolExecutor(1, "scoring") for size in Size}
        self._in_flight = dict.fromkeys(Size, 0)

    @asynccontextmanager
    async def following(self, app: Starlette) -> AsyncIterator[None]:
        def follow() -> None:
            while not stopped.wait(following.POLL_SECONDS):
                try:
                    self._monitor.refresh(self._follower)
                    self._follower.poll()
                except Exception:
                    self._follower.problem = "Following the alias failed; see the server's log."
                    _logger.exception("Following the alias failed.")

        stopped = threading.Event()
        self._monitor.refresh(self._follower)
        with closing(Reader()) as self._reader:
            threading.Thread(target=follow, name="following", daemon=True).start()
            yield
            stopped.set()

    async def rank(self, request: Request) -> Response:
        return await self._answer(request, {"application/json": bodies.rank_body}, _ranked)

    async def invocations(self, request: Request) -> Response:
        parsers = {"application/json": bodies.mlflow_body, "text/csv": bodies.csv_body}
        parsers["application/vnd.apache.parquet"] = bodies.parquet_body
        return await self._answer(request, parsers, _predictions)

    async def health(self, request: Request) -> Response:
        """The health check. Always 200: a server that cannot follow its alias can still score."""
        problem = self._follower.problem
        health = {"status": "stale" if problem else "ok", "version": self._version}
        health |= {"rolled_back": True} if self._follower.rolled_back else {}
        return _json(health | ({"problem": problem} if problem and self._allows(request) else {}))

    def metrics(self, request: Request) -> Response:
        self._authorize(request)
        self._monitor.refresh(self._follower)
        return Response(self._monitor.text(), media_type=CONTENT_TYPE_LATEST)

    def description(self, request: Request) -> Response:
        """The OpenAPI document. Not async, so that writing it does not block the event loop."""
        self._authorize(request)
        return _json(openapi.describe(self._follower.served.scorer))

    async def refuse(self, request: Request, error: Exception) -> Response:
        """The response to a refused request, in the form of MLflow's errors."""
        assert isinstance(error, HTTPException)
        code = HTTPStatus(error.status_code).name
        body = {"error_code": code, "message": error.detail, "version": self._version}
        return _json(body, error.status_code, error.headers)

    @property
    def _version(self) -> int | None:
        return self._follower.served.version.number

    async def _answer(
        self, request: Request, parsers: Mapping[str, Parse], shape: _Shape
    ) -> Response:
        started, status = time.monotonic(), 500
        try:
            self._authorize(request)
            kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
            if kind not in parsers:
                raise HTTPException(415, f"Send Content-Type: {' or '.join(parsers)}.")
            if request.headers.get("content-encoding", "identity").lower() != "identity":
                raise _compressed()
            response = await self._in_turn(parsers[kind], await _content(request), shape)
            status = 200
            return response
        except HTTPException as refusal:
            status = refusal.status_code
            raise
        finally:
            self._monitor.answered(request.scope["route"].path, status, time.monotonic() - started)

    async def _in_turn(self, parse: Parse, content: bytes, shape: _Shape) -> Response:
        """Queue a request whose body has arrived. One that stalls holds no place."""
        if self._in_flight[size := size_of(parse, content)] >= MOST_WAITING:
            raise _overloaded()
        self._in_flight[size] += 1
        try:
            loop, work = asyncio.get_running_loop(), (size, parse, content, shape, time.monotonic())
            return await loop.run_in_executor(self._scoring[size], self._score, *work)
        finally:
            self._in_flight[size] -= 1

    def _score(
        self, size: Size, parse: Parse, content: bytes, shape: _Shape, queued: float
    ) -> Response:
        # Loading a large model holds the GIL, and that wait is no overload.
        if time.monotonic() - max(queued, self._follower.idle_since) > MOST_WAIT_SECONDS:
            raise _overloaded()
        if content.startswith(_COMPRESSED_STARTS):
            raise _compressed()
        served, read = self._follower.served, partial(self._reader.read, size, parse, content)
        try:
            request = read(served.scorer)
        except BadInput as error:
            raise HTTPException(413 if isinstance(error, TooLarge) else 400, str(error)) from None
        self._monitor.looked_up(served.scorer.lookups.fill(request.rows))
        scores = served.scorer.tallied(served.tally, request.rows)
        if len(request.rows.ids):
            self._follower.sent.add(request.columns)
            self._follower.last_request = read
        self._monitor.scored(served, scores)
        return _json({"version": served.version.number, **shape(scores)})

    def _allows(self, request: Request) -> bool:
        given = request.headers.get("authorization", "").encode("latin-1")
        return not self._token or hmac.compare_digest(given, f"Bearer {self._token}".encode())

    def _authorize(self, request: Request) -> None:
        if not self._allows(request):
            message = "Send the header Authorization: Bearer TOKEN, with the server's token."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})


async def _content(request: Request) -> bytes:
    """Read a request's body, within the limits on its size and its time."""
    content, announced = io.BytesIO(), int(request.headers.get("content-length", 0))
    try:
        async with asyncio.timeout(BODY_SECONDS):
            stream = request.stream()
            while max(content.tell(), announced) <= MOST_BYTES:
                if (part := await anext(stream, None)) is None:
                    return content.getvalue()
                content.write(part)
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, f"The body did not arrive within {BODY_SECONDS} s.") from None
    raise HTTPException(413, f"A request may have {MOST_BYTES:,} bytes. Split it.")


def _overloaded() -> HTTPException:
    message = "Too many requests are waiting. Try again, or start more workers."
    return HTTPException(503, message, {"Retry-After": "1"})


def _compressed() -> HTTPException:
    message = "The body is compressed, as with gzip. Send it plain, without Content-Encoding."
    return HTTPException(415, message, {"Accept-Encoding": "identity"})


def _ranked(scores: Mapping[str, np.ndarray]) -> dict[str, Any]:
    lists = (values.tolist() for values in scores.values())
    return dict(zip(openapi.rank_keys([*scores]), lists, strict=True))


def _predictions(scores: Mapping[str, np.ndarray]) -> dict[str, Any]:
    (main, first), *others = zip(score_columns([*scores]), scores.values(), strict=True)
    rows = [{main: value} for value in first.tolist()]
    for name, values in others:
        for row, value in zip(rows, values.tolist(), strict=True):
            row[name] = value
    return {"predictions": rows}


def _json(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(pydantic_core.to_json(body), status, headers, "application/json")
