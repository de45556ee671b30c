"""The events that a stage reports while it runs.

Every event has ``kind`` and ``time``. The kinds and their other fields:

- ``log``: ``level`` ("info" or "warning") and ``message``, for the user. In a run, a warning
  also has ``finding``, which holds the fields of a ``Finding``.
- ``progress``: ``label``, ``done``, ``total`` and ``unit``
- ``metrics``: ``step`` and ``values``, finite numbers by name
- ``losses``: ``step`` and ``values``, the loss of each step up to and including that one
- ``checkpoint``: ``step`` and ``path``, relative to the stage's folder, once it is complete

An event that is relayed from a job also has ``location``, the absolute form of any ``path``, and
``replayed`` if an earlier run of the same attempt wrote it.
"""

import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from clickmill.core.findings import Finding, Stopped, Subject, verdict_of

Event = dict[str, Any]
Listener = Callable[[Event], None]
#: Logs waits in low-level code that has no ``Events``. The terminal and a job's log show them.
WAITING = logging.getLogger("clickmill.waiting")


@dataclass(frozen=True)
class Events:
    """Sends events to a listener, or drops them if there is none."""

    listener: Listener | None = None
    #: The minimum time between two progress events with the same label.
    progress_seconds: float = 0.5
    _last_progress: dict[str, float] = field(default_factory=dict, compare=False)

    def emit(self, kind: str, **fields: Any) -> None:
        if self.listener is not None:
            self.listener({"kind": kind, "time": time.time(), **fields})

    def info(self, message: str) -> None:
        self.emit("log", level="info", message=message)

    def report(self, finding: Finding, **fields: Any) -> None:
        self.warn(finding.message, finding=asdict(finding), **fields)

    def report_all(self, findings: Sequence[Finding]) -> None:
        """Report a check's findings, and raise ``Stopped`` if any of them is a stop."""
        for finding in findings:
            if finding.effect != "stop":
                self.report(finding)
        if verdict_of(findings) == "stopped":
            raise Stopped(*(finding for finding in findings if finding.effect == "stop"))

    def note(self, subject: Subject, message: str) -> None:
        """Report a finding that is harmless to ignore."""
        self.report(Finding(subject, "note", message))

    def warn(self, message: str, **fields: Any) -> None:
        """Send a warning. Within a run, use ``report`` or ``note``, which make it a finding."""
        self.emit("log", level="warning", message=message, **fields)

    def progress(self, label: str, done: int, total: int, unit: str = "rows") -> None:
        """Report progress, at most once per ``progress_seconds``. Completion is always sent."""
        now, pause = time.monotonic(), self.progress_seconds
        if done == total or now - self._last_progress.get(label, -math.inf) >= pause:
            self._last_progress[label] = now
            self.emit("progress", label=label, done=done, total=total, unit=unit)

    def metrics(self, step: int, values: Mapping[str, float | None]) -> None:
        """Report metrics, leaving out values that are None or not finite."""
        finite = {k: v for k, v in values.items() if v is not None and math.isfinite(v)}
        self.emit("metrics", step=step, values=finite)
