"""Gives the model server its versions from MLflow, and keeps a local copy for outages."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from mlflow import MlflowClient, MlflowException
from requests import RequestException
from sqlalchemy.exc import SQLAlchemyError

from clickmill import storage
from clickmill.core.errors import ClickmillError, DamagedError, UserError
from clickmill.operations.registry import artifacts, references
from clickmill.operations.registry.client import connect_existing, explain_failure
from clickmill.serving.following import Version
from clickmill.storage.workspace import Workspace, without_password

FORMAT_VERSION = 1


class Mirror:
    """The ``ModelSource`` of an MLflow URI. All servers and workers of a URI share its folder."""

    def __init__(self, uri: str, workspace: Workspace) -> None:
        self._uri, self._workspace, self._alias = uri, workspace, references.alias_of(uri)
        # Not the embedded store's path: a work folder may be moved.
        where = "" if workspace.is_embedded else without_password(workspace.tracking_uri)
        name = hashlib.sha256(f"{where} {uri}".encode()).hexdigest()[:16]
        self._folder = workspace.root / "serving" / name
        self._record = str(self._folder / "served.json")
        self._fixed: Version | None = None

    def wanted(self) -> Version:
        """The version that the URI names. An alias costs one request, at any number of versions."""
        if self._fixed:
            return self._fixed
        with self._mlflow() as client:
            if self._alias:
                version = references.version_with_alias(client, *self._alias)
                return Version(int(version.version), version.run_id)
            target = references.resolve(client, self._uri)
        self._fixed = Version(target.number, target.run_id)
        return self._fixed

    def last_served(self) -> Version | None:
        record = storage.read_optional(self._record, FORMAT_VERSION)
        return Version(record["version"], record["run_id"]) if record else None

    @contextmanager
    def copy_of(self, version: Version) -> Iterator[str]:
        folder = self._folder / f"{version.number or 0}-{version.run_id}"
        uri = f"models:/{self._alias[0]}/{version.number}" if self._alias else self._uri
        with storage.lock(str(self._folder / "lock")):
            fetched = None
            if not folder.exists():
                with self._mlflow() as client, storage.explain_full_disk(str(folder)):
                    target = references.resolve(client, uri)
                    run_id, fetched = references.export_place(client, target)
                    artifacts.download(client, run_id, fetched, folder)
            try:
                with references.whole_copy(folder, fetched, uri) if fetched else nullcontext():
                    yield str(folder)
            except (DamagedError, UserError):
                storage.remove(str(folder))  # The next try fetches it again.
                raise
            record = {"version": version.number, "run_id": version.run_id}
            storage.write_json(self._record, {"format_version": FORMAT_VERSION, **record})
            for other in self._folder.iterdir():
                if other.is_dir() and other != folder:
                    storage.remove(str(other))

    @contextmanager
    def _mlflow(self) -> Iterator[MlflowClient]:
        try:
            yield connect_existing(self._workspace)
        except (MlflowException, RequestException, SQLAlchemyError) as error:
            raise ClickmillError(explain_failure(error, self._workspace)) from None
