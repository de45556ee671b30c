"""The work folder: its places, the addresses of its services, and each flow run's journal."""

import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, urlsplit

from clickmill import storage
from clickmill.storage.store import MANIFEST, Output, Store

FORMAT_VERSION = 1
_JOURNAL_VERSION = 1
DEFAULT_PORTS = {"prefect": 4200, "mlflow": 5000}


@dataclass(frozen=True)
class Workspace:
    """Where one team's runs keep their stages, MLflow records, locks and logs."""

    root: Path

    @classmethod
    def current(cls, given: str | os.PathLike[str] | None = None) -> Self:
        """The given folder, else ``CLICKMILL_WORKDIR``, else ``.clickmill``."""
        root = given or os.environ.get("CLICKMILL_WORKDIR") or ".clickmill"
        return cls(Path(root).expanduser().resolve())

    @property
    def store(self) -> Store:
        return Store(os.environ.get("CLICKMILL_STORE") or str(self.root / "stages"))

    @property
    def owns_store(self) -> bool:
        """False for a store elsewhere, which other work folders may be using too."""
        return self.store.root == str(self.root / "stages")

    @property
    def runs(self) -> Path:
        return self.root / "runs"

    @property
    def artifacts(self) -> Path:
        return self.root / "mlartifacts"

    @property
    def embedded_uri(self) -> str:
        # SQLAlchemy decodes the path, and reads an unquoted "?" as the start of options.
        return f"sqlite:///{quote(str(self.root / 'mlflow.db'))}"

    @property
    def tracking_uri(self) -> str:
        return os.environ.get("MLFLOW_TRACKING_URI") or self.embedded_uri

    @property
    def has_records(self) -> bool:
        """False while the embedded MLflow store is the one in use, and no run has made it."""
        made = any((self.root / name).exists() for name in ("mlflow.db", "backups"))
        return made or self.tracking_uri != self.embedded_uri

    def lock(self, name: str) -> str:
        """The location of a lock among this folder's processes."""
        return str(self.root / "locks" / name)

    def remember_addresses(self, addresses: dict[str, str]) -> None:
        """Record where ``clickmill up`` serves, for the links of later commands."""
        record = {"format_version": FORMAT_VERSION, **addresses}
        storage.write_json(str(self.root / "servers.json"), record)

    def address(self, service: str) -> str:
        """Where ``clickmill up`` serves or last served a service, or else where it would."""
        known = storage.read_optional(str(self.root / "servers.json"), FORMAT_VERSION)
        return known.get(service) or f"http://127.0.0.1:{DEFAULT_PORTS[service]}"

    def mlflow_link(self, page: str) -> str:
        """A page of MLflow's UI, safe to show and to store."""
        served = self.tracking_uri.startswith(("http://", "https://"))
        base = without_password(self.tracking_uri) if served else self.address("mlflow")
        base = without_password(os.environ.get("CLICKMILL_MLFLOW_UI_URL") or base)
        # Without the query, MLflow's UI opens in its mode for language models.
        return f"{base.rstrip('/')}/#/{page}?workflowType=machine_learning"


@dataclass(frozen=True)
class Journal:
    """What one flow run has resolved and finished. A retry reads it back, and so does ``gc``."""

    workspace: Workspace
    flow_run_id: str
    #: A backfill is one flow run, and keeps a further journal for each of its days.
    day: str = ""

    @property
    def folder(self) -> Path:
        return self.workspace.runs / ".".join(filter(None, (self.flow_run_id, self.day)))

    @property
    def shared_downloads(self) -> str:
        """Where a job's nodes can read what this run fetched for them."""
        if self.workspace.owns_store:
            return str(self.folder / "downloads")
        return storage.join(self.workspace.store.root, "downloads", self.folder.name)

    def read(self) -> dict[str, Any]:
        return storage.read_optional(str(self.folder / "journal.json"), _JOURNAL_VERSION)

    def write(self, **fields: Any) -> None:
        """Add or replace these fields."""
        header = {"format_version": _JOURNAL_VERSION, "written": time.time()}
        storage.write_json(str(self.folder / "journal.json"), self.read() | fields | header)

    def start_over(self) -> None:
        """Forget what an earlier try resolved and finished."""
        storage.remove(str(self.folder / "journal.json"))

    def claim(self, stage: str, key: str) -> None:
        """Keep ``gc`` away from a key before looking it up."""
        with storage.lock(self.workspace.lock("gc")):
            self.write(keys=self.read().get("keys", {}) | {stage: key})

    def note(self, output: Output) -> None:
        """Record that the run uses this output."""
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
    """Those of all flow runs in the work folder."""
    return [Journal(workspace, *name.split(".", 1)) for name in storage.names(str(workspace.runs))]


def is_held(location: str) -> bool:
    """Whether any process holds this lock."""
    with storage.try_lock(location) as free:
        return not free


def without_password(uri: str) -> str:
    """An address that is safe to show or to store."""
    parts = urlsplit(uri)
    return uri.replace(parts.netloc, parts.netloc.rpartition("@")[2], 1).partition("?")[0]
