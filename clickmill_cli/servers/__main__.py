"""One server process: ``python -m clickmill_cli.servers prefect|temporary|mlflow FD PARENT_PID``.

It serves on a socket that its parent has bound, and ends when the parent does.
"""

import asyncio
import base64
import hmac
import os
import signal
import socket
import sys

import uvicorn
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from clickmill.core.loopback import listens_on_loopback, with_host_and_origin_check
from clickmill.core.process import die_with, lasting_imports
from clickmill.storage.workspace import Workspace

_BUSY = 503
_PAUSE_SECONDS = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4)


def with_password(app: ASGIApp, user: str, password: str) -> ASGIApp:
    """Require HTTP basic authentication on every route but ``/health``."""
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

    async def retrying(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] == "GET":
            await app(scope, receive, send)
            return
        request = Request(scope, receive)
        try:
            body = await request.body()
        except ClientDisconnect:
            return
        for pause in _PAUSE_SECONDS:
            if await _try_request(app, scope, body, receive, send, last_try=False):
                return
            await asyncio.sleep(pause)
            if await request.is_disconnected():
                return
        await _try_request(app, scope, body, receive, send, last_try=True)

    return retrying


async def _try_request(
    app: ASGIApp, scope: Scope, body: bytes, receive: Receive, send: Send, last_try: bool
) -> bool:
    """Run the request once. Returns False, having sent nothing, if it should be retried."""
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


def main(kind: str, descriptor: int, parent: int) -> None:
    die_with(parent, by=signal.SIGTERM)
    with lasting_imports():
        app = _mlflow_app() if kind == "mlflow" else _prefect_app(temporary=kind == "temporary")
    listener = socket.socket(fileno=descriptor)
    on_loopback = listens_on_loopback(listener)
    app = with_host_and_origin_check(app, PlainTextResponse, on_loopback=on_loopback)
    config = uvicorn.Config(app, log_level="warning", lifespan="on", timeout_graceful_shutdown=3)
    uvicorn.Server(config).run([listener])


def _prefect_app(temporary: bool) -> ASGIApp:
    from prefect.server.api.server import create_app

    return with_retries(create_app(ephemeral=temporary))


def _mlflow_app() -> ASGIApp:
    """MLflow's own application in one process, where `mlflow server` would start six."""
    from mlflow.server import constants

    from clickmill.operations.registry import database

    workspace = Workspace.current()
    database.reopen_for_each_call(workspace)
    os.environ[constants.BACKEND_STORE_URI_ENV_VAR] = workspace.embedded_uri
    os.environ[constants.REGISTRY_STORE_URI_ENV_VAR] = workspace.embedded_uri
    # Artifacts go to plain folders, so that runs can be read with and without this server.
    os.environ[constants.ARTIFACT_ROOT_ENV_VAR] = workspace.artifacts.as_uri()
    os.environ["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"
    os.environ["MLFLOW_ENABLE_AI_GATEWAY"] = "false"
    from mlflow.server.fastapi_app import app

    if password := os.environ.get("MLFLOW_TRACKING_PASSWORD"):
        return with_password(app, os.environ.get("MLFLOW_TRACKING_USERNAME", ""), password)
    return app


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
