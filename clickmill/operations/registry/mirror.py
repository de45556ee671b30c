"""Gives the model server its versions from MLflow, and keeps a local copy for outages."""

import hashlib
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from mlflow import MlflowClient, MlflowException
from mlflow.entities.model_registry import ModelVersion
from requests import RequestException
from sqlalchemy.exc import SQLAlchemyError

from clickmill import storage
from clickmill.core.errors import ClickmillError, DamagedError, UserError
from clickmill.operations.registry import artifacts, database, references, versions
from clickmill.operations.registry.client import connect_existing, explain_failure, ignoring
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
        #: The registered model, and the version or the run that a URI without an alias began as.
        self._name = self._alias[0] if self._alias else None
        self._fixed: Version | None = None
        #: What the latest call of ``wanted`` found in the registry.
        self._found: ModelVersion | None = None
        self._is_reachable = True

    def wanted(self) -> Version:
        """The version that the URI names. An alias costs one request, at any number of versions."""
        self._found = None
        if self._fixed and not self._name:
            return self._fixed
        with self._mlflow() as client:
            if self._alias:
                self._found = references.version_with_alias(client, *self._alias)
            elif self._name and self._fixed and self._fixed.number:
                self._found = versions.get_version(client, self._name, self._fixed.number)
            else:
                target = references.resolve(client, self._uri)
                self._fixed, self._found = Version(target.number, target.run_id), target.version
                if not self._found:
                    return self._fixed
                self._name = self._found.name
        return _identity(self._found)

    def rollback_reason(self, version: Version) -> str | None:
        """The reason given for the version's rollback. It costs a request unless it is wanted."""
        found = self._found
        if self._name and version.number and not (found and _identity(found) == version):
            if not self._is_reachable:  # Asking again would double the wait.
                raise ClickmillError("MLflow does not answer.")
            with self._mlflow() as client, ignoring("DOES_NOT_EXIST"):
                found = client.get_model_version(self._name, str(version.number))
        # In a restored registry, the number may belong to another model.
        if not found or _identity(found) != version:
            return None
        reason = versions.rollback_reason(found)
        return reason and " ".join(reason.split())

    def last_served(self) -> Version | None:
        record = storage.read_optional(self._record, FORMAT_VERSION)
        return Version(record["version"], record["run_id"]) if record else None

    @contextmanager
    def copy_of(self, version: Version) -> Iterator[str]:
        folder = self._folder / f"{version.number or 0}-{version.run_id}"
        uri = f"models:/{self._name}/{version.number}" if self._name else self._uri
        with storage.lock(str(self._folder / "lock")):
            fetched = None
            if not folder.exists():
                with self._mlflow() as client, storage.explain_full_disk(str(folder)):
                    if self._workspace.is_embedded:  # A restored one may name an earlier place.
                        with storage.lock(self._workspace.lock("mlflow")):
                            database.prepare(self._workspace)
                    target = references.resolve(client, uri)
                    if target.run_id != version.run_id:
                        raise ClickmillError(f"{uri} has become another model in the registry.")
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
            client = connect_existing(self._workspace)
            database.check_present(self._workspace)
            self._is_reachable = True
            yield client
        except (MlflowException, RequestException, SQLAlchemyError, sqlite3.Error) as error:
            self._is_reachable = False
            raise ClickmillError(explain_failure(error, self._workspace)) from None


def _identity(version: ModelVersion) -> Version:
    return Version(int(version.version), version.run_id)
