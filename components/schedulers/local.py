"""Runs a job as processes on this machine, which end with the process that launched them."""

import shlex
import signal
import threading
from contextlib import suppress
from dataclasses import replace

import psutil
from torchx.schedulers.local_scheduler import LocalOpts, create_scheduler
from torchx.specs import AppDef, AppState, macros

from clickmill.operations.job.worker import pack
from components.app import escape_macros
from components.schedulers import Job, JobStatus


class Local:
    """The ``Scheduler`` for TorchX's local processes."""

    def __init__(self, job: Job) -> None:
        self._job = job
        # create_scheduler replaces the signal handlers that Ctrl-C and Prefect's Cancel rely on.
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        self._torchx = create_scheduler("clickmill")
        if threading.current_thread() is threading.main_thread():
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def preview(self, app: AppDef) -> str:
        (role,) = app.roles
        env = [f"{name}={value}" for name, value in (role.env | self._job.launch.env).items()]
        nodes = [macros.Values("", "", str(n), "").apply(role) for n in range(role.num_replicas)]
        return "\n".join(shlex.join(["env", *env, node.entrypoint, *node.args]) for node in nodes)

    def submit(self, app: AppDef) -> str:
        env = {name: escape_macros(value) for name, value in self._job.launch.env.items()}
        roles = [replace(role, env=role.env | env) for role in app.roles]
        options = LocalOpts(log_dir=self._job.local_folder)
        return self._torchx.submit(replace(app, roles=roles), options)

    def find(self) -> str | None:
        return None  # No local job outlives the process that holds its handle.

    def status(self, handle: str) -> JobStatus:
        described = self._torchx.describe(handle)
        state = described.state if described else AppState.FAILED
        if state == AppState.RUNNING:
            return JobStatus("running")
        return JobStatus("done" if state == AppState.SUCCEEDED else "failed")

    def terminate(self, handle: str) -> None:
        # TorchX's own cancel kills after 10 s, and does not expose its process ids.
        for child in psutil.Process().children():
            with suppress(psutil.NoSuchProcess):
                if pack(self._job.folder) in child.cmdline():
                    child.terminate()

    def cancel(self, handle: str) -> None:
        self._torchx.cancel(handle)

    def collect(self, handle: str) -> None:
        self._torchx.close()
        self._job.upload_logs()
