"""``clickmill serve``: supervised workers, each with uvicorn and a follower of the model."""

import asyncio
import logging
import os
import socket
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING

import uvicorn
from starlette.responses import JSONResponse

from clickmill import storage
from clickmill.core.loopback import listens_on_loopback, with_host_and_origin_check
from clickmill.core.process import lasting_imports
from clickmill.operations.registry.locating import export_at, is_in_mlflow
from clickmill.serving.following import Follower, ModelSource, Version
from clickmill.serving.supervisor import GRACE_SECONDS, Supervisor, SupervisorLink
from clickmill.storage.workspace import Workspace

if TYPE_CHECKING:
    from clickmill.serving.connections import OpenConnections

TOKEN_VARIABLE = "CLICKMILL_SERVE_TOKEN"
_BEAT_SECONDS = 0.25


def serve(
    location: str,
    workspace: Workspace,
    listener: socket.socket,
    workers: int,
    on_ready: Callable[[Version], None],
    log: int,
) -> None:
    """Serve a model until SIGTERM or SIGINT, and answer the requests under way before returning.

    Once a process is up, its standard error goes to the file descriptor ``log``.
    """
    # A poll that hangs would hide a promotion, and a start that hangs would miss its probes.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "10")

    def announce(version: Version) -> None:
        on_ready(version)
        _log_to(log)

    with ExitStack() as stack:
        if workers > 1:
            metrics = stack.enter_context(tempfile.TemporaryDirectory(prefix="clickmill-"))
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = metrics
        with lasting_imports():
            # Not earlier, because prometheus_client reads that variable as it is imported.
            from clickmill.serving.connections import tune_listener

            source = _source(location, workspace, stack)
        tune_listener(listener)
        Supervisor(lambda link: _work(link, source, listener, log), workers, announce).run(listener)


def _source(location: str, workspace: Workspace, stack: ExitStack) -> ModelSource:
    if not is_in_mlflow(location):
        if not storage.is_local(location):  # Workers that map one copy share its lookup tables.
            location = stack.enter_context(export_at(location, workspace))
        return _Folder(location, workspace)
    from clickmill.operations.registry import database
    from clickmill.operations.registry.mirror import Mirror

    database.reopen_for_each_call(workspace)
    # It would log a traceback at every failed poll. The follower says the cause once.
    logging.getLogger("mlflow.store.db.utils").setLevel(logging.CRITICAL)
    return Mirror(location, workspace)


def _work(link: SupervisorLink, source: ModelSource, listener: socket.socket, log: int) -> None:
    """One worker's life: load the model, and answer requests until a signal comes."""
    from clickmill.serving import connections
    from clickmill.serving.asgi import make_app

    def refusal(message: str, status: int) -> JSONResponse:
        return JSONResponse(connections.error_body(message, status), status)

    # A request is too small to gain from more threads. Workers use the other cores.
    follower = Follower(source, threads=1, resume=link.is_replacement)
    if not link.is_replacement:
        _log_to(log)
        follower.log_problem()
    token = os.environ.get(TOKEN_VARIABLE)
    app = make_app(follower, token)
    on_loopback = listens_on_loopback(listener)
    guarded = app if token else with_host_and_origin_check(app, refusal, on_loopback=on_loopback)
    opened = connections.OpenConnections()
    config = uvicorn.Config(
        connections.reporting_answers(guarded),
        http=opened.protocol,  # type: ignore[arg-type]
        ws="none",
        log_level="warning",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=connections.IDLE_SECONDS,
        timeout_graceful_shutdown=GRACE_SECONDS,
    )
    link.ready(follower.served.version)
    asyncio.run(_answer(uvicorn.Server(config), listener, opened, link))


async def _answer(
    server: uvicorn.Server, listener: socket.socket, opened: "OpenConnections", link: SupervisorLink
) -> None:
    serving = asyncio.create_task(server.serve([listener]))
    while not serving.done():
        if server.should_exit:
            link.leave()
        else:
            link.beat()
        opened.close_overdue()
        await asyncio.wait([serving], timeout=_BEAT_SECONDS)
    await serving


def _log_to(descriptor: int) -> None:
    os.dup2(descriptor, 2)
    handler, logger = logging.StreamHandler(), logging.getLogger("clickmill")
    handler.setFormatter(logging.Formatter("%(asctime)s [%(process)d] %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)


@dataclass(frozen=True)
class _Folder:
    """An export's folder as a ``ModelSource``, whose version never changes."""

    location: str
    workspace: Workspace

    def wanted(self) -> Version:
        return Version()

    def rollback_reason(self, version: Version) -> None:
        return None

    def last_served(self) -> None:
        return None

    def copy_of(self, version: Version) -> AbstractContextManager[str]:
        return export_at(self.location, self.workspace)
