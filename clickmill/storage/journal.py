"""What one flow run has resolved and finished. A retry reads it back, and so does ``gc``."""

import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clickmill import storage
from clickmill.storage.store import MANIFEST, Output
from clickmill.storage.workspace import Workspace

FORMAT_VERSION = 1
#: A run claims keys from more than one thread.
_writing = threading.Lock()


@dataclass(frozen=True)
class Journal:
    workspace: Workspace
    flow_run_id: str

    @property
    def folder(self) -> Path:
        return self.workspace.runs / self.flow_run_id

    @property
    def shared_downloads(self) -> str:
        """Where a job's nodes can read what this run fetched for them."""
        if self.workspace.owns_store:
            return str(self.folder / "downloads")
        return storage.join(self.workspace.store.root, "downloads", self.flow_run_id)

    def read(self) -> dict[str, Any]:
        location = str(self.folder / "journal.json")
        return storage.read_versioned(location, FORMAT_VERSION) if storage.exists(location) else {}

    def write(self, **fields: Any) -> None:
        header = {"format_version": FORMAT_VERSION, "written": time.time()}
        with _writing:
            storage.write_json(str(self.folder / "journal.json"), self.read() | fields | header)

    def claim(self, stage: str, key: str) -> None:
        """Keep ``gc`` away from a key before looking it up."""
        with storage.lock(self.workspace.lock("gc")):
            self.write(keys=self.read().get("keys", {}) | {stage: key})

    def note(self, output: Output) -> None:
        entry = {"key": output.key, "id": output.id, "reused": output.reused}
        self.write(outputs=self.read().get("outputs", {}) | {output.stage: entry})

    def outputs(self) -> dict[str, Output]:
        """The outputs that this run has used, less any that were freed since."""
        found = {}
        for stage, entry in self.read().get("outputs", {}).items():
            path = storage.join(self.workspace.store.root, stage, entry["key"], entry["id"])
            if storage.exists(storage.join(path, MANIFEST)):
                found[stage] = Output(stage, entry["key"], entry["id"], path, entry["reused"])
        return found

    @contextmanager
    def running(self) -> Iterator[None]:
        """Show other processes that this run is alive. The kernel ends that with the process."""
        with storage.lock(str(self.folder / "lock")):
            yield

    def if_idle(self) -> AbstractContextManager[bool]:
        """Say whether the run is not running, and keep it so for the length of the block."""
        return storage.try_lock(str(self.folder / "lock"))

    def is_running(self) -> bool:
        return is_held(str(self.folder / "lock"))


def journals(workspace: Workspace) -> list[Journal]:
    return [Journal(workspace, name) for name in storage.names(str(workspace.runs))]


def is_held(location: str) -> bool:
    with storage.try_lock(location) as free:
        return not free
