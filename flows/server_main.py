"""One server process: ``python -m flows.server_main prefect|temporary|mlflow FD PARENT_PID``.

It serves on a socket that its parent has bound, and ends when the parent does.
"""

import gc
import os
import signal
import socket
import sys

import uvicorn
from starlette.types import ASGIApp

from clickmill.imports import importing
from clickmill.training.lifetime import die_with
from clickmill.workspace import Workspace
from flows import prefect_database
from flows.middleware import with_password, with_retries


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

    return with_retries(create_app(ephemeral=temporary))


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
        return with_password(app, os.environ.get("MLFLOW_TRACKING_USERNAME", ""), password)
    return app


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
