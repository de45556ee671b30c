"""Starting and stopping the embedded Prefect and MLflow servers, or joining running ones.

Prefect reads its settings on import, so nothing here imports it before they are in place.
"""

import errno
import os
import secrets
import socket
import sqlite3
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clickmill import storage
from clickmill.core.errors import ClickmillError, DamagedError, Exhausted, GateError, UserError
from clickmill.operations import environment
from clickmill.storage.databases import copy_empty, flaw, keep_empty
from clickmill.storage.workspace import Workspace, is_held

_START_SECONDS = 300
_PREFECT_SETTINGS = {
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    # Runs from the command line and `clickmill up` may write to the same file at once.
    "PREFECT_SERVER_DATABASE_TIMEOUT": "60",
}


@dataclass(frozen=True)
class Server:
    """A running Prefect or MLflow server process."""

    kind: str
    process: subprocess.Popen
    #: An address that works on this machine.
    address: str
    log: Path

    def wait_until_ready(self) -> None:
        import httpx

        health = "/health" if self.kind == "mlflow" else "/api/health"
        try:
            # The socket is listening already, so this request waits for the application.
            httpx.get(self.address + health, timeout=_START_SECONDS).raise_for_status()
        except httpx.HTTPError:
            message = f"The {self.title} server did not start. See {self.log}."
            raise ClickmillError(message) from None

    @property
    def title(self) -> str:
        return "MLflow" if self.kind == "mlflow" else "Prefect"


def listen(host: str, port: int, option: str) -> socket.socket:
    """Bind a listening socket. ``option`` is the flag to suggest if the port is taken."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=512)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UserError(f"Port {port} is taken. Choose another with {option}.") from None
        raise UserError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextmanager
def running(
    kind: str, listener: socket.socket, workspace: Workspace, settings: Mapping[str, str]
) -> Iterator[Server]:
    """Run a server of this kind on the socket, for the length of the block."""
    log = workspace.root / "logs" / f"{kind}-server.log"
    descriptor, address = listener.fileno(), address_of(listener)
    with listener, log.open("ab") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", str(__package__), kind, str(descriptor), str(os.getpid())],
            env={**_PREFECT_SETTINGS, **os.environ, **settings},
            cwd=log.parent,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[descriptor],
            # Ctrl-C must reach the runs first: they need the server to record how they ended.
            start_new_session=True,
            # Only its owner may read a database that Prefect creates. -1 keeps the user's mask.
            umask=-1 if kind == "mlflow" else 0o077,
        )
    try:
        yield Server(kind, process, address, log)
    except Exception as error:
        file = environment.prefect_database(workspace)[0]
        explained = isinstance(error, UserError | DamagedError | Exhausted | GateError)
        with suppress(sqlite3.Error):
            if kind != "mlflow" and not explained and file.exists() and (found := flaw(file)):
                raise DamagedError(
                    f"{file} is damaged ({found}). Delete {file.parent}, which loses only the "
                    "history in Prefect's UI and its automations."
                ) from None
        raise
    finally:
        process.terminate()
        try:
            process.wait(15)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def migration_lock(workspace: Workspace) -> AbstractContextManager[None]:
    """The lock for starting Prefect: two servers that create the tables at once both fail."""
    return storage.lock(workspace.lock("prefect"))


def join_running_prefect(workspace: Workspace) -> bool:
    """Point this process at an existing Prefect server. Returns whether there is one.

    The order is ``PREFECT_API_URL``, then ``clickmill up``, then Prefect's own settings files.
    """
    serving = workspace.lock("serving")
    if not os.environ.get("PREFECT_API_URL") and os.path.exists(serving) and is_held(serving):
        environment.use_embedded_prefect(workspace)
        os.environ["PREFECT_API_URL"] = workspace.address("prefect_api")
        if password := os.environ.get("PREFECT_SERVER_API_AUTH_STRING"):
            os.environ.setdefault("PREFECT_API_AUTH_STRING", password)
    if not (address := os.environ.get("PREFECT_API_URL") or environment.configured_prefect_url()):
        return False
    os.environ["PREFECT_API_URL"] = address
    if environment.is_prefect_cloud(address):
        os.environ.pop("PREFECT_API_AUTH_STRING", None)  # It would override the API key.
    return True


@contextmanager
def prefect_for_one_run(workspace: Workspace) -> Iterator[Callable[[], None]]:
    """Provide a Prefect server for the block, and yield a function that waits for it.

    Call the function before the first request. A temporary server starts in the background while
    the caller does its slow imports.
    """
    if join_running_prefect(workspace):
        from flows.deployments import check_prefect

        yield check_prefect
        return
    environment.use_embedded_prefect(workspace)
    listener, password = listen("127.0.0.1", 0, ""), f"clickmill:{secrets.token_hex(16)}"
    os.environ["PREFECT_API_URL"] = f"{address_of(listener)}/api"
    os.environ["PREFECT_API_AUTH_STRING"] = password
    settings = {
        "PREFECT_SERVER_API_AUTH_STRING": password,
        "PREFECT_SERVER_UI_ENABLED": "false",
        "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
        # Otherwise Prefect imports every installed integration, to see if it can skip that step.
        "PREFECT_SERVER_MEMOIZE_BLOCK_AUTO_REGISTRATION": "false",
    }
    with ExitStack() as starting:
        starting.enter_context(migration_lock(workspace))
        file, address = environment.prefect_database(workspace)
        is_ours = os.environ["PREFECT_SERVER_DATABASE_CONNECTION_URL"] == address
        if is_new := is_ours and not file.exists():
            is_new = not copy_empty("prefect", file)
            environment.make_prefect_private(workspace)
        with running("temporary", listener, workspace, settings) as server:

            def wait() -> None:
                server.wait_until_ready()
                if is_new:
                    keep_empty("prefect", file)
                starting.close()

            try:
                yield wait
            finally:
                deliver_messages()


def announce(
    workspace: Workspace, event: str, name: str, message: str, details: Mapping[str, Any]
) -> str | None:
    """Send a Prefect event from outside a flow run, if there is a server. Returns any error."""
    if not join_running_prefect(workspace):
        return None
    from flows.deployments import check_prefect
    from tasks.base import notify

    try:
        check_prefect()
    except ClickmillError as error:
        return str(error)
    notify(event, name, message, **details)
    deliver_messages()
    return None


def deliver_messages() -> None:
    """Wait for Prefect's background senders of logs and events."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    for sender in (APILogWorker, EventsWorker):
        sender.drain_all(timeout=10)
