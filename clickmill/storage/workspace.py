"""The work folder, and the addresses of the services that go with it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import quote, urlsplit

from clickmill import storage
from clickmill.storage.store import Store

FORMAT_VERSION = 1
DEFAULT_PORTS = {"prefect": 4200, "mlflow": 5000}


@dataclass(frozen=True)
class Workspace:
    root: Path

    @classmethod
    def current(cls, given: str | os.PathLike[str] | None = None) -> Self:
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
        return self.tracking_uri != self.embedded_uri or (self.root / "mlflow.db").exists()

    def lock(self, name: str) -> str:
        return str(self.root / "locks" / name)

    def remember_addresses(self, addresses: dict[str, str]) -> None:
        record = {"format_version": FORMAT_VERSION, **addresses}
        storage.write_json(str(self.root / "servers.json"), record)

    def address(self, service: str) -> str:
        """Where ``clickmill up`` serves or last served a service, or else where it would."""
        location = str(self.root / "servers.json")
        known = storage.read_versioned(location, FORMAT_VERSION) if storage.exists(location) else {}
        return known.get(service) or f"http://127.0.0.1:{DEFAULT_PORTS[service]}"

    def mlflow_link(self, page: str) -> str:
        served = self.tracking_uri.startswith(("http://", "https://"))
        base = without_password(self.tracking_uri) if served else self.address("mlflow")
        base = without_password(os.environ.get("CLICKMILL_MLFLOW_UI_URL") or base)
        # Without the query, MLflow's UI opens in its mode for language models.
        return f"{base.rstrip('/')}/#/{page}?workflowType=machine_learning"


def without_password(uri: str) -> str:
    """An address that is safe to show or to store."""
    parts = urlsplit(uri)
    return uri.replace(parts.netloc, parts.netloc.rpartition("@")[2], 1).partition("?")[0]
