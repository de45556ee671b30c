"""`mlflow models serve` on a user's registered model."""

import os
import signal
import subprocess
from contextlib import contextmanager, suppress
from functools import partial

import requests

from tests.commands import PROGRAMS, eventually
from tests.servers import free_port


@contextmanager
def served(user, uri):
    """Gives a function that posts a request, with the arguments of ``requests.post``."""
    port = free_port()
    settings = {
        "MLFLOW_TRACKING_URI": f"sqlite:///{user.workdir}/mlflow.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "PATH": f"{PROGRAMS}:{os.environ['PATH']}",
    }
    command = ["mlflow", "models", "serve", "-m", uri, "--env-manager", "local"]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    options = {"cwd": user.workdir, "env": user.env | settings, "start_new_session": True}
    server = subprocess.Popen(command, **options)

    def is_up():
        assert server.poll() is None
        with suppress(requests.ConnectionError):
            return requests.get(f"http://127.0.0.1:{port}/ping", timeout=120).ok

    try:
        eventually(is_up, every=0.2)
        yield partial(requests.post, f"http://127.0.0.1:{port}/invocations", timeout=120)
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def probabilities(reply):
    assert reply.ok, reply.text
    return [row["probability"] for row in reply.json()["predictions"]]
