"""The work folder: its places, the addresses of its services, and each flow run's journal."""

import os
import time
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, urlsplit

from clickmill import storage
from clickmill.core.urls import is_web
from clickmill.formats import upgrade
from clickmill.storage.logs import own_log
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
        """The stage store, for looking at. A run uses ``Journal.store``."""
        return Store(os.environ.get("CLICKMILL_STORE") or str(self.root / "stages"))

    @property
    def owns_store(self) -> bool:
        """Whether the store is inside the work folder. One elsewhere may be shared with others."""
        return self.store.root == str(self.root / "stages")

    @property
    def runs(self) -> Path:
        return self.root / "runs"

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    @property
    def artifacts(self) -> Path:
        return self.root / "mlartifacts"

    @property
    def embedded_uri(self) -> str:
        """The address of the work folder's own MLflow database."""
        # SQLAlchemy decodes the path, and reads an unquoted "?" as the start of options.
        return f"sqlite:///{quote(str(self.root / 'mlflow.db'))}"

    @property
    def tracking_uri(self) -> str:
        return os.environ.get("MLFLOW_TRACKING_URI") or self.embedded_uri

    @property
    def is_embedded(self) -> bool:
        """Whether MLflow's records are in the work folder's own database."""
        return self.tracking_uri == self.embedded_uri

    @property
    def has_records(self) -> bool:
        """Whether there is an MLflow store to look in: a server, or a database that a run made."""
        made = any((self.root / name).exists() for name in ("mlflow.db", "backups"))
        return made or not self.is_embedded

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
        """The link to a page of MLflow's UI, without any password."""
        base = self.tracking_uri if is_web(self.tracking_uri) else self.address("mlflow")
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
    def store(self) -> Store:
        """The stage store, which claims for this run every key that is found or produced in it."""
        return Store(self.workspace.store.root, self.claim)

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
        # The command's log stays as long as the journal does.
        record = self.read() or {"log": own_log(self.workspace.logs)}
        storage.write_json(str(self.folder / "journal.json"), record | fields | header)

    def start_over(self) -> None:
        """Forget what an earlier try resolved and finished."""
        storage.remove(str(self.folder / "journal.json"))

    def claim(self, stage: str, key: str) -> None:
        """Record that the run uses a key. ``gc`` spares it until the run is old, then frees it."""
        with storage.lock(self.workspace.lock("gc")):
            # The first line break ends what a killed writer may have left.
            storage.append(str(self.folder / "claims.log"), f"\n{stage}/{key}\n".encode())

    def claims(self) -> set[tuple[str, str]]:
        """Every stage and key that the run has claimed, in any of its tries."""
        log, _ = storage.read_appended(str(self.folder / "claims.log"), 0)
        logged = {line.partition("/")[::2] for line in log.decode(errors="replace").split()}
        return logged | upgrade.journal_claims(self.read())

    def note(self, output: Output) -> None:
        """Record that the run uses this output."""
        entry = {"key": output.key, "id": output.id, "reused": output.reused}
        self.write(outputs=self.read().get("outputs", {}) | {output.stage: entry})

    def outputs(self) -> dict[str, Output]:
        """The outputs that this run has used and that have not been freed, by stage."""
        found = {}
        for stage, entry in self.read().get("outputs", {}).items():
            path = storage.join(self.workspace.store.root, stage, entry["key"], entry["id"])
            if storage.exists(storage.join(path, MANIFEST)):
                found[stage] = Output(stage, entry["key"], entry["id"], path, entry["reused"])
        return found

    def running(self) -> AbstractContextManager[None]:
        """Mark the run as alive, by a lock that the kernel releases if the process dies."""
        return storage.lock(str(self.folder / "lock"))

    def if_idle(self) -> AbstractContextManager[bool]:
        """Yield whether the run is idle. If so, it cannot start until the block ends."""
        return storage.try_lock(str(self.folder / "lock"))

    def is_running(self) -> bool:
        return is_held(str(self.folder / "lock"))


def journals(workspace: Workspace) -> list[Journal]:
    """The journals of all flow runs in the work folder."""
    return [Journal(workspace, *name.split(".", 1)) for name in storage.names(str(workspace.runs))]


def is_held(location: str) -> bool:
    """Whether any process holds this lock."""
    with storage.try_lock(location) as free:
        return not free


def without_password(uri: str) -> str:
    """An address without its credentials and query, which is safe to show or to store."""
    parts = urlsplit(uri)
    return uri.replace(parts.netloc, parts.netloc.rpartition("@")[2], 1).partition("?")[0]
