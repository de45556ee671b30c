"""What a stage reports while it runs: a log in its folder, one JSON object to a line.

Every event has ``kind`` and ``time``. The kinds and their other fields:

- ``log``: ``level`` ("info" or "warning") and ``message``, for the user
- ``progress``: ``label``, ``done``, ``total`` and ``unit``
- ``metrics``: ``step`` and ``values``, finite numbers by name
- ``losses``: ``step`` and ``values``, the loss of each step up to and including that one
- ``checkpoint``: ``step`` and ``path``, relative to the folder, once it is whole

What a listener hears of a job also has ``location``, the full form of any ``path``, and
``replayed`` where an earlier run of the same attempt wrote it.
"""

import json
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from clickmill import storage

Event = dict[str, Any]
Listener = Callable[[Event], None]
_LOG = "events.jsonl"
#: In S3 each event is a request, which a fast training loop should rarely wait for.
_PROGRESS_SECONDS, _REMOTE_PROGRESS_SECONDS = 0.5, 10


@dataclass(frozen=True)
class Events:
    """Writes to a folder's log, tells a listener, both or neither."""

    folder: str | None = None
    listener: Listener | None = None
    _last_progress: dict[str, float] = field(default_factory=dict, compare=False)

    def emit(self, kind: str, **fields: Any) -> None:
        event = {"kind": kind, "time": time.time(), **fields}
        if self.folder is not None:
            storage.append(storage.join(self.folder, _LOG), json.dumps(event).encode() + b"\n")
        if self.listener is not None:
            self.listener(event)

    def info(self, message: str) -> None:
        self.emit("log", level="info", message=message)

    def warn(self, message: str) -> None:
        self.emit("log", level="warning", message=message)

    def progress(self, label: str, done: int, total: int, unit: str = "rows") -> None:
        now, local = time.monotonic(), storage.is_local(self.folder or "")
        pause = _PROGRESS_SECONDS if local else _REMOTE_PROGRESS_SECONDS
        if done == total or now - self._last_progress.get(label, -math.inf) >= pause:
            self._last_progress[label] = now
            self.emit("progress", label=label, done=done, total=total, unit=unit)

    def metrics(self, step: int, values: Mapping[str, float | None]) -> None:
        finite = {k: v for k, v in values.items() if v is not None and math.isfinite(v)}
        self.emit("metrics", step=step, values=finite)


class EventReader:
    """Follows a folder's log from its start."""

    def __init__(self, folder: str) -> None:
        self._location = storage.join(folder, _LOG)
        self._cursor = 0

    def poll(self) -> list[Event]:
        """The events written since the last call."""
        text, self._cursor = storage.read_appended(self._location, self._cursor)
        # A writer that was killed leaves the start of a line, and the next one writes after it.
        return [json.loads(line[line.rfind(b'{"kind": ') :]) for line in text.splitlines()]
