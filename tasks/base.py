"""What all tasks share: retries, the run's findings, and passing events to Prefect."""

import errno
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any
from uuid import UUID

from mlflow import MlflowException
from prefect import get_run_logger, task
from prefect.artifacts import create_progress_artifact, update_progress_artifact
from prefect.cache_policies import NO_CACHE
from prefect.events import emit_event
from prefect.states import State
from sqlalchemy.exc import OperationalError

from clickmill.core.events import Event, Events, Listener
from clickmill.core.exhaustion import exhaustion
from clickmill.core.findings import Finding
from clickmill.operations.registry.client import explain_failure
from clickmill.operations.registry.lock import LockLost
from clickmill.storage.workspace import Workspace

_RETRY_DELAYS = [2.0, 5.0, 15.0, 30.0, 60.0, 120.0]
_PERMANENT_ERRNOS = {
    errno.EACCES,
    errno.EDQUOT,
    errno.EEXIST,
    errno.EISDIR,
    errno.ENOENT,
    errno.ENOSPC,
    errno.ENOTDIR,
    errno.EPERM,
    errno.EROFS,
}

#: The terminal's listener, which the command line sets. Its events also have a ``stage``, and there
#: is one more kind, "stage", whose ``state`` is "started", "done" or "reused".
viewer: ContextVar[Listener] = ContextVar("viewer", default=lambda event: None)
_found: ContextVar[list[Finding]] = ContextVar("found")
_LOG_SECONDS = 10
_MAX_OUTPUT_BYTES = 200_000
EVENT_FORMAT_VERSION = 1


def is_transient(error: BaseException) -> bool:
    """Whether a retry may help: true for network, server and busy-database errors."""
    if isinstance(error, MlflowException):
        status = error.get_http_status_code()
        return status >= 500 or status == 429
    if isinstance(error, OSError):
        # An HTTP error from `requests` is an OSError too.
        response = getattr(error, "response", None)
        status = 500 if response is None else response.status_code
        return error.errno not in _PERMANENT_ERRNOS and (status >= 500 or status == 429)
    return isinstance(error, OperationalError | LockLost)


def _should_retry(task: Any, task_run: Any, state: State) -> bool:
    error = state.result(raise_on_failure=False)
    if not isinstance(error, BaseException) or not is_transient(error):
        return False
    workspace = Workspace.current()
    if exhaustion(error, str(workspace.root)):
        return False
    if task_run.run_count <= len(_RETRY_DELAYS):
        cause = str(error).strip().partition("\n")[0][:300] or type(error).__name__
        if isinstance(error, MlflowException):
            cause = explain_failure(error, workspace)
        delay = task.retry_delay_seconds[task_run.run_count - 1]
        retry = f"try {task.name} again ({task_run.run_count} of {len(_RETRY_DELAYS)})"
        events_for(task.name).note("services", f"Waiting {delay:g} s to {retry}: {cause}")
    return True


# Prefect's cache stays off: the stage store decides what is reused.
retrying_task = task(
    cache_policy=NO_CACHE,
    persist_result=False,
    retries=len(_RETRY_DELAYS),
    retry_delay_seconds=_RETRY_DELAYS,
    retry_condition_fn=_should_retry,
)


@contextmanager
def collecting() -> Iterator[None]:
    """Start an empty list of findings for the block. A retry of the flow also checks again."""
    token = _found.set([])
    try:
        yield
    finally:
        _found.reset(token)


def collected() -> list[Finding]:
    """The current run's findings, as a list to read or append to."""
    return _found.get([])


class Watcher:
    """Passes a stage's events to Prefect's log and the terminal, and collects new findings."""

    def __init__(self, stage: str) -> None:
        self._stage = stage
        self._logger = get_run_logger()
        self._viewer, self._findings = viewer.get(), collected()
        self._logged: dict[str, float] = {}
        self._percent = self._shown = 0.0
        self._bar: UUID | None = None

    def __call__(self, event: Event) -> None:
        if event.get("replayed"):
            return
        if "finding" in event:
            if (finding := Finding(**event["finding"])) in self._findings:
                return
            self._findings.append(finding)
        self._viewer(event | {"stage": self._stage})
        values = event.get("values", {})
        if event["kind"] == "log":
            level = logging.WARNING if event["level"] == "warning" else logging.INFO
            self._logger.log(level, "%s", event["message"])
        elif event["kind"] == "progress" and event["total"]:
            self._percent = 100 * event["done"] / event["total"]
            if self._is_due("progress"):
                self._logger.info("{label}: {done:,} of {total:,} {unit}".format_map(event))
        elif event["kind"] == "metrics" and ("val_auc" in values or self._is_due("metrics")):
            figures = ", ".join(f"{name} {value:.5g}" for name, value in values.items())
            self._logger.info("Step %d: %s", event["step"], figures)

    def announce(self, state: str, seconds: float = 0.0) -> None:
        self._viewer({"kind": "stage", "stage": self._stage, "state": state, "seconds": seconds})

    def update_bar(self, last: bool) -> None:
        """Update Prefect's progress bar. This waits for the server, so call it off-thread."""
        percent = self._percent
        if percent == self._shown or not (last or self._is_due("bar")):
            return
        if self._bar is None:
            self._bar = create_progress_artifact(percent, description=self._stage)  # type: ignore[assignment]
        else:
            update_progress_artifact(self._bar, percent)
        self._shown = percent

    def _is_due(self, what: str) -> bool:
        now = time.monotonic()
        if what in self._logged and now - self._logged[what] < _LOG_SECONDS:
            return False
        self._logged[what] = now
        return True


def events_for(stage: str) -> Events:
    return Events(listener=Watcher(stage))


class WorkerOutput:
    """Copies new output of a training job's processes into the flow run's log.

    It finds only the local scheduler's logs in a local store. Other schedulers keep their own.
    """

    def __init__(self, key_folder: str) -> None:
        self._folder = Path(key_folder)
        self._logger = get_run_logger()
        self._offsets = {log: log.stat().st_size for log in self._logs()}
        self._bytes_left = _MAX_OUTPUT_BYTES

    def relay(self, last: bool) -> None:
        for log in self._logs() if self._bytes_left > 0 else []:
            with log.open("rb") as file:
                file.seek(self._offsets.get(log, 0))
                text = file.read(self._bytes_left)
            if not last and len(text) < self._bytes_left:
                text = text[: text.rfind(b"\n") + 1]
            self._offsets[log] = self._offsets.get(log, 0) + len(text)
            self._bytes_left -= len(text)
            if lines := text.decode(errors="replace").strip():
                self._logger.info("Node %s: %s", log.parent.name, lines)
            if self._bytes_left <= 0:
                self._logger.info("The rest of the workers' output is only in %s.", log)
                return

    def _logs(self) -> list[Path]:
        return sorted(self._folder.glob("*/jobs/*/**/combined.log"))


def notify(event: str, name: str, message: str, **details: Any) -> None:
    """Emit the Prefect event ``clickmill.<event>`` about the model called ``name``."""
    resource = {"prefect.resource.id": f"clickmill.model.{name}", "prefect.resource.name": name}
    payload = {"format_version": EVENT_FORMAT_VERSION, "name": name, "message": message}
    emit_event(f"clickmill.{event}", resource=resource, payload=payload | details)
