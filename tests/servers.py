"""Real servers for tests, all on loopback."""

import re
import signal
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import httpx
import psutil

from tests.commands import User, eventually

QUIET = {"DO_NOT_TRACK": "1", "MLFLOW_DISABLE_TELEMETRY": "true", "PYTHONSAFEPATH": "1"}


@dataclass(frozen=True)
class Up:
    """A running ``clickmill up``, with the links that it printed."""

    process: subprocess.Popen
    links: dict[str, str]

    def address(self, service: str) -> str:
        return re.match(r"http://[^/]+", self.links[service])[0]

    def api(self, path: str, body: dict[str, Any] | None = None, method: str = "POST") -> Any:
        url = f"{self.address('Prefect')}/api/{path}"
        reply = httpx.request("GET" if body is None else method, url, json=body, timeout=120)
        return reply.json() if reply.raise_for_status().content else None

    def deployment(self, title: str) -> str:
        return f"deployments/{self.links[title].rpartition('/')[2]}"

    def start(self, title: str, parameters: dict[str, Any]) -> str:
        body = {"parameters": parameters}
        return self.api(f"{self.deployment(title)}/create_flow_run", body)["id"]

    def next_night(self, title: str) -> str:
        """Have the scheduler plan the deployment's runs, and start the first one now."""
        path = self.deployment(title)
        self.api(f"{path}/schedule", {"min_runs": 5})
        night = next(
            run["id"]
            for run in self.flow_runs()
            if run["auto_scheduled"] and run["state_name"] == "Scheduled"
            if path.endswith(run["deployment_id"])
        )
        now = {"scheduled_time": datetime.now(UTC).isoformat()}
        state = {"type": "SCHEDULED", "state_details": now}
        self.api(f"flow_runs/{night}/set_state", {"state": state, "force": True})
        return night

    def flow_runs(self) -> list[dict[str, Any]]:
        return self.api("flow_runs/filter", {"sort": "EXPECTED_START_TIME_ASC"})

    def ended(self, flow_run_id: str, tries: int = 1) -> dict[str, Any]:
        def final() -> dict[str, Any] | None:
            run = self.api(f"flow_runs/{flow_run_id}")
            over = run["state_type"] in ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")
            return run if over and run["run_count"] >= tries else None

        return eventually(final, every=1)

    def logs(self, flow_run_id: str) -> str:
        found = self.api("logs/filter", {"logs": {"flow_run_id": {"any_": [flow_run_id]}}})
        return "\n".join(entry["message"] for entry in found)

    def events(self, prefix: str) -> list[dict[str, Any]]:
        return self.api("events/filter", {"filter": {"event": {"prefix": [prefix]}}})["events"]


@contextmanager
def stopped_after(process: subprocess.Popen) -> Iterator[subprocess.Popen]:
    try:
        yield process
    finally:
        family = descendants(process)
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=90)
        process.kill()
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()


@contextmanager
def up(user: User, *words: object) -> Iterator[Up]:
    ports = ("--prefect-port", 0, "--mlflow-port", 0)
    with stopped_after(user.start("up", *ports, *words)) as process:
        links = {}
        for line in process.stdout:
            if line.startswith("Ready"):
                break
            title, link = re.split(r"\s{2,}", line.strip())
            links[title] = link
        else:
            raise AssertionError(process.stderr.read())
        yield Up(process, links)


@contextmanager
def stock_mlflow(user: User, port: int) -> Iterator[subprocess.Popen]:
    """MLflow's own server, which also serves the artifacts."""
    owner = User(user.folder / "mlflow", QUIET | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"})
    options = ("--backend-store-uri", "sqlite:///mlflow.db", "--workers", 1, "--port", port)
    # MLflow's server has its own folder on its import path.
    (owner.folder / "uvicorn.py").unlink()
    silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with stopped_after(owner.start("server", *options, program="mlflow", **silent)) as process:
        eventually(lambda: answers(f"http://127.0.0.1:{port}/health"))
        yield process


def answers(url: str) -> bool:
    try:
        return httpx.get(url, timeout=30).is_success
    except httpx.TransportError:
        return False


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def descendants(process: subprocess.Popen) -> list[psutil.Process]:
    if process.poll() is not None:
        return []
    return psutil.Process(process.pid).children(recursive=True)


def alive(processes: list[psutil.Process]) -> list[psutil.Process]:
    living = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                living.append(process)
    return living
