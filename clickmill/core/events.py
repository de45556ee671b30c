"""What a stage reports while it runs.

Every event has ``kind`` and ``time``. The kinds and their other fields:

- ``log``: ``level`` ("info" or "warning") and ``message``, for the user. A run's warnings
  are findings, and have the fields of one as ``finding``.
- ``progress``: ``label``, ``done``, ``total`` and ``unit``
- ``metrics``: ``step`` and ``values``, finite numbers by name
- ``losses``: ``step`` and ``values``, the loss of each step up to and including that one
- ``checkpoint``: ``step`` and ``path``, relative to the folder, once it is whole

What a listener hears of a job also has ``location``, the full form of any ``path``, and
``replayed`` where an earlier run of the same attempt wrote it.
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
#: For a wait far below any stage. The terminal shows it, and so does a job's log.
WAITING = logging.getLogger("clickmill.waiting")


@dataclass(frozen=True)
class Events:
    """Tells a listener, if there is one."""

    listener: Listener | None = None
    #: The least time between two reports of the same progress.
    progress_seconds: float = 0.5
    _last_progress: dict[str, float] = field(default_factory=dict, compare=False)

    def emit(self, kind: str, **fields: Any) -> None:
        """Send an event of any kind."""
        if self.listener is not None:
            self.listener({"kind": kind, "time": time.time(), **fields})

    def info(self, message: str) -> None:
        self.emit("log", level="info", message=message)

    def report(self, finding: Finding, **fields: Any) -> None:
        self.emit(
            "log", level="warning", message=finding.message, finding=asdict(finding), **fields
        )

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

    def warn(self, message: str) -> None:
        """For commands that make no run, and so no findings, such as ``predict``."""
        self.emit("log", level="warning", message=message)

    def progress(self, label: str, done: int, total: int, unit: str = "rows") -> None:
        """Dropped if the last one of this label is recent, unless the work is done."""
        now, pause = time.monotonic(), self.progress_seconds
        if done == total or now - self._last_progress.get(label, -math.inf) >= pause:
            self._last_progress[label] = now
            self.emit("progress", label=label, done=done, total=total, unit=unit)

    def metrics(self, step: int, values: Mapping[str, float | None]) -> None:
        """Values that are None or not finite are left out."""
        finite = {k: v for k, v in values.items() if v is not None and math.isfinite(v)}
        self.emit("metrics", step=step, values=finite)
