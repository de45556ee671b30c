"""Showing a stage's events in the Prefect flow run, and to a terminal if there is one."""

import logging
import time
from contextvars import ContextVar
from pathlib import Path
from uuid import UUID

from prefect import get_run_logger
from prefect.artifacts import create_progress_artifact, update_progress_artifact

from clickmill.events import Event, Listener

#: The command line sets this. Events gain a ``stage``, and one more kind, "stage", with a
#: ``state`` of "started", "done" or "reused".
viewer: ContextVar[Listener] = ContextVar("viewer", default=lambda event: None)
_LOG_SECONDS = 10
_MOST_OUTPUT_BYTES = 200_000


class Watcher:
    """A listener for one stage."""

    def __init__(self, stage: str) -> None:
        self._stage = stage
        self._logger = get_run_logger()
        self._viewer = viewer.get()
        self._logged: dict[str, float] = {}
        self._percent = self._shown = 0.0
        self._bar: UUID | None = None

    def __call__(self, event: Event) -> None:
        if event.get("replayed"):
            return
        self._viewer(event | {"stage": self._stage})
        if event["kind"] == "log":
            level = logging.WARNING if event["level"] == "warning" else logging.INFO
            self._logger.log(level, "%s", event["message"])
        elif event["kind"] == "progress" and event["total"]:
            self._percent = 100 * event["done"] / event["total"]
            if self._is_due("progress"):
                self._logger.info("{label}: {done:,} of {total:,} {unit}".format_map(event))
        elif event["kind"] == "metrics" and (
            "val_auc" in event["values"] or self._is_due("metrics")
        ):
            values = ", ".join(f"{name} {value:.5g}" for name, value in event["values"].items())
            self._logger.info("Step %d: %s", event["step"], values)

    def announce(self, state: str, seconds: float = 0.0) -> None:
        self._viewer({"kind": "stage", "stage": self._stage, "state": state, "seconds": seconds})

    def update_bar(self, last: bool) -> None:
        """This waits for the Prefect server, so it belongs in the background."""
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


class WorkerOutput:
    """Copies what a training job's processes print from now on into the flow run's log.

    This finds the logs of the local scheduler on a local store; others keep their own.
    """

    def __init__(self, key_folder: str) -> None:
        self._folder = Path(key_folder)
        self._logger = get_run_logger()
        self._offsets = {log: log.stat().st_size for log in self._logs()}
        self._allowance = _MOST_OUTPUT_BYTES

    def relay(self, last: bool) -> None:
        for log in self._logs() if self._allowance > 0 else []:
            with log.open("rb") as file:
                file.seek(self._offsets.get(log, 0))
                text = file.read(self._allowance)
            if not last and len(text) < self._allowance:
                text = text[: text.rfind(b"\n") + 1]
            self._offsets[log] = self._offsets.get(log, 0) + len(text)
            self._allowance -= len(text)
            if lines := text.decode(errors="replace").strip():
                self._logger.info("Node %s: %s", log.parent.name, lines)
            if self._allowance <= 0:
                self._logger.info("The rest of the workers' output is only in %s.", log)
                return

    def _logs(self) -> list[Path]:
        return sorted(self._folder.glob("*/jobs/*/**/combined.log"))
