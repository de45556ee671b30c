"""What our servers add to Prefect's and MLflow's own applications."""

import asyncio
import base64
import hmac

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_BUSY = 503
_PAUSE_SECONDS = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4)


def with_password(app: ASGIApp, user: str, password: str) -> ASGIApp:
    expected = b"Basic " + base64.b64encode(f"{user}:{password}".encode())

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan" and scope["path"] != "/health":
            given = Headers(scope=scope).get("authorization", "").encode("latin-1")
            if not hmac.compare_digest(given, expected):
                challenge = {"WWW-Authenticate": 'Basic realm="MLflow"'}
                await PlainTextResponse("Unauthorized", 401, challenge)(scope, receive, send)
                return
        await app(scope, receive, send)

    return guarded


def with_retries(app: ASGIApp) -> ASGIApp:
    """Repeat a request that met a busy database.

    SQLite does not let a transaction that has read wait for another's write, so Prefect rolls it
    back and answers 503. Its Python client asks again, but in its UI the click would be lost.
    """

    async def patient(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] == "GET":
            await app(scope, receive, send)
            return
        request = Request(scope, receive)
        try:
            body = await request.body()
        except ClientDisconnect:
            return
        for pause in _PAUSE_SECONDS:
            if await _answered(app, scope, body, receive, send, last_try=False):
                return
            await asyncio.sleep(pause)
            if await request.is_disconnected():
                return
        await _answered(app, scope, body, receive, send, last_try=True)

    return patient


async def _answered(
    app: ASGIApp, scope: Scope, body: bytes, receive: Receive, send: Send, last_try: bool
) -> bool:
    unread: list[Message] = [{"type": "http.request", "body": body}]
    busy = False

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    async def forward(message: Message) -> None:
        nonlocal busy
        busy = busy or (message.get("status") == _BUSY and not last_try)
        if not busy:
            await send(message)

    try:
        await app(dict(scope), replay, forward)
    except Exception:
        # Starlette raises the cause again after it has answered.
        if not busy:
            raise
    return not busy
