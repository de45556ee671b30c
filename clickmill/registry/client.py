"""Connecting to MLflow, and the rules that all of our records there follow."""

import getpass
import os
import re
import sqlite3
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

from mlflow import MlflowClient, MlflowException
from mlflow.store.entities import PagedList
from sqlalchemy import Engine, text

from clickmill import storage
from clickmill.core.errors import ClickmillError, UserError
from clickmill.core.resources import cache_folder
from clickmill.storage.workspace import Workspace

FORMAT_VERSION = 1
FORMAT = "clickmill.format"
T = TypeVar("T")
_PATH_COLUMNS = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "model_versions": "storage_location",
}


def connect(workspace: Workspace) -> MlflowClient:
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

    # Two processes that create the tables at once would both fail.
    with storage.lock(workspace.lock("mlflow")):
        create_if_absent(workspace.root / "mlflow.db", "mlflow", _migrate)
        # Opening the store first keeps MLflow's default experiment out of the current folder.
        store = SqlAlchemyStore(uri, workspace.artifacts.as_uri())
        client = MlflowClient(uri, uri)
        client.search_registered_models(max_results=1)
        _follow_move(store.engine, workspace.artifacts.as_uri())
    return client


def _migrate(path: Path) -> None:
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    elsewhere = Workspace(path.parent)
    engine = SqlAlchemyStore(elsewhere.embedded_uri, elsewhere.artifacts.as_uri()).engine
    with engine.connect() as connection:
        connection.exec_driver_sql("VACUUM INTO ?", (str(path),))
    engine.dispose()


def _follow_move(engine: Engine, here: str) -> None:
    """MLflow stores absolute paths, and has no call to change them.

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
    return equals(f"tags.`{tag}`", value)


def every(search: Callable[..., PagedList[T]], *args: Any, **options: Any) -> Iterator[T]:
    """All pages of a search."""
    token = None
    while True:
        page = search(*args, page_token=token, **options)
        yield from page
        if not (token := page.token):
            return


def is_missing(error: MlflowException) -> bool:
    return error.error_code == "RESOURCE_DOES_NOT_EXIST"


def already_exists(error: MlflowException) -> bool:
    return error.error_code == "RESOURCE_ALREADY_EXISTS"


def user() -> str:
    try:
        return os.environ.get("MLFLOW_TRACKING_USERNAME") or getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return f"uid {os.getuid()}"


def create_if_absent(path: Path, library: str, migrate: Callable[[Path], None]) -> None:
    """``migrate`` makes the library's tables in a new file. The caller holds a lock on ``path``."""
    if path.exists():
        return
    for suffix in ("-wal", "-shm", "-journal"):  # SQLite would apply these to the new file.
        storage.remove(f"{path}{suffix}")
    cached = cache_folder() / f"empty-{library}-{version(library)}.db"
    if _is_whole(cached):
        storage.copy(str(cached), str(path))
        return
    with tempfile.TemporaryDirectory(prefix="clickmill-") as folder:
        made = Path(folder, "made.db")
        migrate(made)
        storage.copy(str(made), str(path))
        with suppress(OSError, ClickmillError):  # A home may be read-only, or full.
            storage.copy(str(made), str(cached))


def _is_whole(path: Path) -> bool:
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1&mode=ro", uri=True)) as database:
            migrated = database.execute("SELECT count(*) FROM alembic_version").fetchone()[0]
            return migrated and database.execute("PRAGMA quick_check").fetchone() == ("ok",)
    except sqlite3.Error:
        return False
