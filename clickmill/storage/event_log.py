"""A stage's event log: a file in its folder, with one JSON object on each line."""

import json
from contextlib import suppress

from clickmill import storage
from clickmill.core.events import Event, Events, Listener

_LOG = "events.jsonl"


def logged_events(folder: str, listener: Listener = lambda event: None) -> Events:
    """Events that go to the folder's log, and then to the listener."""

    def write(event: Event) -> None:
        storage.append(storage.join(folder, _LOG), json.dumps(event).encode() + b"\n")
        listener(event)

    # In S3 each event is a request, which a fast training loop should rarely wait for.
    return Events(write) if storage.is_local(folder) else Events(write, progress_seconds=10)


def copy_events(source: str, target: str) -> None:
    """Append one folder's log to another's."""
    lines, _ = storage.read_appended(storage.join(source, _LOG), 0)
    storage.append(storage.join(target, _LOG), lines)


class EventReader:
    """Follows a folder's log from its start."""

    def __init__(self, folder: str) -> None:
        self._location = storage.join(folder, _LOG)
        self._cursor = 0

    def poll(self) -> list[Event]:
        """The events written since the last call."""
        text, self._cursor = storage.read_appended(self._location, self._cursor)
        events = []
        for line in text.splitlines():
            # A writer that was killed leaves the start of a line, and the next one writes after it.
            with suppress(ValueError):  # A damaged line costs only some points of a curve.
                events.append(json.loads(line[line.rindex(b'{"kind": ') :]))
        return events
