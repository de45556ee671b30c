"""Starting and stopping our Prefect and MLflow servers."""

import errno
import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from clickmill import storage
from clickmill.errors import ClickmillError, UserError
from clickmill.workspace import Workspace

_START_SECONDS = 300
_PREFECT_SETTINGS = {
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    # Runs from the command line and `clickmill up` may write to the same file at once.
    "PREFECT_SERVER_DATABASE_TIMEOUT": "60",
}


@dataclass(frozen=True)
class Server:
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
            raise ClickmillError(
                f"The {self.title} server did not start. See {self.log}."
            ) from None

    @property
    def title(self) -> str:
        return "MLflow" if self.kind == "mlflow" else "Prefect"


def listen(host: str, port: int, option: str) -> socket.socket:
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
    log = workspace.root / "logs" / f"{kind}-server.log"
    descriptor, address = listener.fileno(), address_of(listener)
    with listener, log.open("ab") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", "flows.server_main", kind, str(descriptor), str(os.getpid())],
            env={**_PREFECT_SETTINGS, **os.environ, **settings},
            cwd=log.parent,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[descriptor],
            # Ctrl-C must reach the runs first: they need the server to say how they ended.
            start_new_session=True,
        )
    try:
        yield Server(kind, process, address, log)
    finally:
        process.terminate()
        try:
            process.wait(15)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def migration_lock(workspace: Workspace) -> AbstractContextManager[None]:
    """Two Prefect servers that create the tables at once would both fail."""
    return storage.lock(workspace.lock("prefect"))
