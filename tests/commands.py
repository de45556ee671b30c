"""Running the ``clickmill`` command as a user does, in a folder of the user's own."""

import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import psutil
from mlflow import MlflowClient

from clickmill import storage

PROGRAMS = Path(sys.executable).parent
PATIENCE = 600
T = TypeVar("T")
_MIGRATE = """
import asyncio
from clickmill.operations import environment
workspace = environment.prepare()
environment.use_embedded_prefect(workspace)
from prefect.server.database import provide_database_interface
from clickmill.operations.registry.client import connect
connect(workspace)
asyncio.run(provide_database_interface().create_db())
"""


@dataclass(frozen=True)
class User:
    folder: Path
    settings: dict[str, str] = field(default_factory=dict)
    #: Whether the work folder gets empty databases, which saves its first run their migrations.
    migrated: bool = True

    def __post_init__(self) -> None:
        # Importing any of these in place of ours ends the process.
        for name in ("tasks.py", "flows/__init__.py", "components.py", "uvicorn.py"):
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(f"raise SystemExit('imported the user\\'s {name}')\n")

    @property
    def workdir(self) -> Path:
        return self.folder / ".clickmill"

    @property
    def env(self) -> dict[str, str]:
        return _plain_env() | self.settings

    @property
    def mlflow(self) -> MlflowClient:
        uri = self.settings.get("MLFLOW_TRACKING_URI", f"sqlite:///{self.workdir}/mlflow.db")
        return MlflowClient(uri, uri)

    def start(self, *words: object, program: str = "clickmill", **options: Any) -> subprocess.Popen:
        commands = {"clickmill": {"run", "demo", "dlrm", "up"}, "torchx": {"clickmill.run"}}
        if self.migrated and commands.get(program, set()) & {*words} and "--dry-run" not in words:
            copy_empty_databases(self.workdir)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [PROGRAMS / program, *map(str, words)]
        # A test run in a shell's background inherits a Ctrl-C that is ignored.
        options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
        return subprocess.Popen(command, cwd=self.folder, env=self.env, **pipes | options)

    def run(self, *words: object, status: int = 0) -> subprocess.CompletedProcess:
        return finish(self.start(*words), status)

    def json(self, *words: object, status: int = 0) -> dict[str, Any]:
        return json.loads(self.run(*words, "--json", status=status).stdout)

    def workers(self) -> list[psutil.Process]:
        """The live processes of training jobs in this user's work folder."""
        return [
            process
            for process in psutil.process_iter(["cmdline", "status"])
            if process.info["status"] != psutil.STATUS_ZOMBIE
            and f"{self.workdir}/stages/train" in " ".join(process.info["cmdline"] or [])
        ]


def _plain_env() -> dict[str, str]:
    ours = ("PREFECT", "MLFLOW", "_MLFLOW", "CLICKMILL", "PYTHONSAFEPATH")
    return {name: value for name, value in os.environ.items() if not name.startswith(ours)}


def copy_empty_databases(workdir: Path) -> None:
    """Give a work folder the databases that it lacks. The libraries make them once a checkout."""
    releases = f"mlflow-{version('mlflow')}-prefect-{version('prefect')}"
    empty = Path(__file__).parents[1] / ".pytest_cache" / releases
    with storage.lock(f"{empty}.lock"):
        if not (empty / "ready").exists():
            shutil.rmtree(empty, ignore_errors=True)
            env = _plain_env() | {"CLICKMILL_WORKDIR": str(empty)}
            subprocess.run([sys.executable, "-P", "-c", _MIGRATE], env=env, check=True)
            (empty / "ready").touch()
        for name in ("mlflow.db", "prefect/prefect.db"):
            if not (workdir / name).exists():
                (workdir / name).parent.mkdir(parents=True, exist_ok=True)
                with closing(sqlite3.connect(empty / name)) as database:
                    database.execute("VACUUM INTO ?", [str(workdir / name)])


def finish(process: subprocess.Popen, status: int = 0) -> subprocess.CompletedProcess:
    try:
        out, err = process.communicate(timeout=PATIENCE)
    finally:
        process.kill()
    assert process.returncode == status, f"{out}\n{err}"
    assert "Traceback" not in err
    return subprocess.CompletedProcess(process.args, status, out, err)


def eventually(check: Callable[[], T | None], seconds: float = PATIENCE, every: float = 0.2) -> T:
    """Wait for the first result that is true."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(every)
    return result


def reused(result: dict[str, Any]) -> list[str]:
    return [stage for stage, entry in result["stages"].items() if entry["reused"]]
