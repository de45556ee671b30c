"""One server process: ``python -m flows.server_main prefect|temporary|mlflow FD PARENT_PID``.

It serves on a socket that its parent has bound, and ends when the parent does.
"""

import base64
import gc
import hmac
import os
import signal
import socket
import sys

import uvicorn
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from clickmill.imports import importing
from clickmill.training.lifetime import die_with
from clickmill.workspace import Workspace
from flows import prefect_database


def main(kind: str, descriptor: int, parent: int) -> None:
    die_with(parent, by=signal.SIGTERM)
    # The applications go on building themselves during their first requests.
    gc.set_threshold(50_000)
    with importing():
        app = _mlflow_app() if kind == "mlflow" else _prefect_app(temporary=kind == "temporary")
    config = uvicorn.Config(app, log_level="warning", lifespan="on", timeout_graceful_shutdown=3)
    uvicorn.Server(config).run([socket.socket(fileno=descriptor)])


def _prefect_app(temporary: bool) -> ASGIApp:
    prefect_database.prepare(Workspace.current(), temporary)
    from prefect.server.api.server import create_app

    return create_app(ephemeral=temporary)


def _mlflow_app() -> ASGIApp:
    """MLflow's own application in one process, where `mlflow server` would start six."""
    from mlflow.server import constants

    workspace = Workspace.current()
    os.environ[constants.BACKEND_STORE_URI_ENV_VAR] = workspace.embedded_uri
    os.environ[constants.REGISTRY_STORE_URI_ENV_VAR] = workspace.embedded_uri
    # Plain folders, so that the same records work with and without this server.
    os.environ[constants.ARTIFACT_ROOT_ENV_VAR] = workspace.artifacts.as_uri()
    os.environ["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"
    os.environ["MLFLOW_ENABLE_AI_GATEWAY"] = "false"
    from mlflow.server.fastapi_app import app

    if password := os.environ.get("MLFLOW_TRACKING_PASSWORD"):
        return _with_password(app, os.environ.get("MLFLOW_TRACKING_USERNAME", ""), password)
    return app


def _with_password(app: ASGIApp, user: str, password: str) -> ASGIApp:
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


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
