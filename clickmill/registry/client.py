"""Connecting to MLflow, and the rules that all of our records there follow."""

import getpass
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, Literal, TypeVar

from mlflow import MlflowClient, MlflowException
from mlflow.store.entities import PagedList
from sqlalchemy import Engine, text

from clickmill import storage
from clickmill.core.errors import UserError
from clickmill.storage.workspace import Workspace, without_password

FORMAT_VERSION = 1
FORMAT = "clickmill.format"
T = TypeVar("T")
_PATH_COLUMNS = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "model_versions": "storage_location",
}


def connect(workspace: Workspace) -> MlflowClient:
    """The client of ``MLFLOW_TRACKING_URI``, or of the work folder's store, made if need be."""
    return _connect(workspace, workspace.tracking_uri)


def connect_existing(workspace: Workspace) -> MlflowClient:
    """For looking things up, where a new and empty store would only hide a wrong folder."""
    if not workspace.has_records:
        raise UserError(
            f"There are no runs in {workspace.root}. Give the right folder with --workdir, set "
            "MLFLOW_TRACKING_URI, or start with `clickmill demo`."
        )
    return connect(workspace)


@cache
def _connect(workspace: Workspace, uri: str) -> MlflowClient:
    if uri != workspace.embedded_uri:
        return MlflowClient(uri, os.environ.get("MLFLOW_REGISTRY_URI") or uri)
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    database, artifacts = workspace.root / "mlflow.db", workspace.artifacts.as_uri()
    # Two processes that create the tables at once would both fail.
    with storage.lock(workspace.lock("mlflow")):
        if not database.exists():
            # Made aside, because MLflow cannot go on with a migration that was interrupted.
            with tempfile.TemporaryDirectory(prefix="clickmill-") as aside:
                SqlAlchemyStore(Workspace(Path(aside)).embedded_uri, artifacts).engine.dispose()
                storage.copy(storage.join(aside, database.name), str(database))
        _follow_move(SqlAlchemyStore(uri, artifacts).engine, artifacts)
        client = MlflowClient(uri, uri)
        client.search_registered_models(max_results=1)
    return client


def _follow_move(engine: Engine, here: str) -> None:
    """Rewrite MLflow's tables, which hold absolute paths that none of its calls can change.

    Left alone, a moved or copied work folder would read, write and delete in its old place.
    """
    with engine.begin() as connection:
        default = "SELECT artifact_location FROM experiments WHERE experiment_id = 0"
        old = (connection.scalar(text(default)) or "").removesuffix("/0")
        if old == here or not old.endswith("/mlartifacts"):
            return
        for table, column in _PATH_COLUMNS.items():
            update = (
                f"UPDATE {table} SET {column} = :here || substr({column}, length(:old) + 1) "
                f"WHERE substr({column}, 1, length(:old)) = :old"
            )
            connection.execute(text(update), {"old": f"{old}/", "here": f"{here}/"})


def explain_failure(error: Exception, workspace: Workspace) -> str:
    """For the user: what an error of MLflow's client means."""
    address, message = without_password(workspace.tracking_uri), str(error)
    if re.search(r"Max retries exceeded|timeout exception", message):
        return f"No MLflow server answers at {address}. Check it, and MLFLOW_TRACKING_URI."
    status = error.get_http_status_code() if isinstance(error, MlflowException) else None
    if status == 401 or "error code 401" in message:
        return (
            f"The MLflow server at {address} wants a password. Set MLFLOW_TRACKING_USERNAME "
            "and MLFLOW_TRACKING_PASSWORD."
        )
    return f"MLflow at {address} says: {message[:500]}"


def is_served(client: MlflowClient) -> bool:
    return client.tracking_uri.startswith(("http://", "https://"))


def check_format(tags: Mapping[str, str], what: str) -> None:
    if FORMAT not in tags:
        raise UserError(f"{what} was not made by clickmill.")
    if int(tags[FORMAT]) > FORMAT_VERSION:
        raise UserError(
            f"{what} has record format {tags[FORMAT]}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade clickmill."
        )


def equals(field: str, value: str) -> str:
    """A search filter. MLflow's filters have no escapes, so only plain names may enter one."""
    if not re.fullmatch(r"[\w.-]+", value):
        raise UserError(f"{value!r} is not a valid name; use letters, digits, '_', '-' and '.'.")
    return f"{field} = '{value}'"


def tag_equals(tag: str, value: str) -> str:
    """A search filter on a tag. A value that is no plain name raises ``UserError``."""
    return equals(f"tags.`{tag}`", value)


def every(search: Callable[..., PagedList[T]], *args: Any, **options: Any) -> Iterator[T]:
    """All pages of a search."""
    token = None
    while True:
        page = search(*args, page_token=token, **options)
        yield from page
        if not (token := page.token):
            return


def user() -> str:
    try:
        return os.environ.get("MLFLOW_TRACKING_USERNAME") or getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return f"uid {os.getuid()}"


@contextmanager
def ignoring(code: Literal["DOES_NOT_EXIST", "ALREADY_EXISTS"]) -> Iterator[None]:
    """Leave the block quietly if MLflow says this of a run, a model or a version."""
    try:
        yield
    except MlflowException as error:
        if error.error_code != f"RESOURCE_{code}":
            raise
