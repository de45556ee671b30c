"""The processes of ``clickmill serve``: uvicorn, with a follower of the model in each worker."""

import logging
import os
import signal
import socket
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import uvicorn
from starlette.responses import JSONResponse
from starlette.types import ASGIApp
from uvicorn.supervisors import Multiprocess

from clickmill.core.loopback import listens_on_loopback, with_host_and_origin_check
from clickmill.core.process import die_with
from clickmill.operations.registry.locating import export_at, is_in_mlflow
from clickmill.serving.asgi import make_app
from clickmill.serving.following import Follower, ModelSource, Version
from clickmill.storage.workspace import Workspace

TOKEN_VARIABLE = "CLICKMILL_SERVE_TOKEN"
#: Within the 30 s that Kubernetes waits after SIGTERM.
_SHUTDOWN_SECONDS = 20


def serve(
    location: str,
    workspace: Workspace,
    listener: socket.socket,
    workers: int,
    on_ready: Callable[[Version], None],
) -> None:
    """Serve a model until SIGTERM or SIGINT, and answer the requests under way before returning."""
    # A poll that hangs would hide a promotion, and a start that hangs would miss its probes.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "10")
    # Connections inherit this. Without it an answer's body waits 40 ms for its head's ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    launch = _Launch(location, workspace, os.getpid(), listens_on_loopback(listener))
    # Load the model before any worker does, so that a wrong location gives one error, not crashes.
    follower = launch.follower()
    on_ready(follower.served.version)
    if follower.problem:
        logging.getLogger(__name__).warning(follower.problem)
    options: dict[str, Any] = {
        "log_level": "warning",
        "access_log": False,
        "server_header": False,
        "proxy_headers": False,
        "timeout_keep_alive": 75,  # Longer than load balancers keep an idle connection.
        "timeout_graceful_shutdown": _SHUTDOWN_SECONDS,
    }
    with suppress(KeyboardInterrupt):  # uvicorn raises the signal again when it is done.
        if workers == 1:
            uvicorn.Server(uvicorn.Config(launch.app(follower), **options)).run([listener])
            return
        del follower
        with tempfile.TemporaryDirectory(prefix="clickmill-") as metrics:
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = metrics
            options["timeout_worker_healthcheck"] = 120  # Loading a large model holds the GIL.
            config = uvicorn.Config(launch.in_worker, factory=True, workers=workers, **options)
            Multiprocess(config, sockets=[listener]).run()


@dataclass(frozen=True)
class _Launch:
    """What a worker process needs to build its application."""

    location: str
    workspace: Workspace
    parent: int
    on_loopback: bool

    def follower(self) -> Follower:
        source: ModelSource = _Folder(self.location, self.workspace)
        if is_in_mlflow(self.location):
            from clickmill.operations.registry.mirror import Mirror

            source = Mirror(self.location, self.workspace)
        # A request is too small to gain from more threads. Workers use the other cores.
        return Follower(source, threads=1)

    def app(self, follower: Follower) -> ASGIApp:
        handler, logger = logging.StreamHandler(), logging.getLogger("clickmill")
        handler.setFormatter(logging.Formatter("%(asctime)s [%(process)d] %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        if token := os.environ.get(TOKEN_VARIABLE):
            return make_app(follower, token)

        def refusal(message: str, status: int) -> JSONResponse:
            # The form of the application's errors. A foreign page is not told the version.
            body = {"error_code": HTTPStatus(status).name, "message": message, "version": None}
            return JSONResponse(body, status)

        return with_host_and_origin_check(make_app(follower), refusal, on_loopback=self.on_loopback)

    def in_worker(self) -> ASGIApp:
        die_with(self.parent, signal.SIGTERM)
        return self.app(self.follower())


@dataclass(frozen=True)
class _Folder:
    """An export's folder as a ``ModelSource``, whose version never changes."""

    location: str
    workspace: Workspace

    def wanted(self) -> Version:
        return Version()

    def last_served(self) -> None:
        return None

    def copy_of(self, version: Version) -> AbstractContextManager[str]:
        return export_at(self.location, self.workspace)
