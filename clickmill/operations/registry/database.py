"""The embedded MLflow database: making it, checking it, upgrading it and backing it up."""

import atexit
import os
import re
import shlex
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import closing
from datetime import UTC, datetime
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

from alembic.script import ScriptDirectory

from clickmill import storage
from clickmill.core.errors import ClickmillError, DamagedError, UserError
from clickmill.storage.databases import copy_empty, flaw, keep_empty, open_database
from clickmill.storage.workspace import Workspace

DAMAGE = re.compile("disk image is malformed|file is not a database")
_FILE = "mlflow.db"
_KEPT_BACKUPS = 3
_PATH_COLUMNS = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "model_versions": "storage_location",
}


def prepare(workspace: Workspace) -> None:
    """Create, check or upgrade the database for the installed MLflow. Hold the lock first."""
    path = workspace.root / _FILE
    if not path.exists():
        if backups(workspace) or any(workspace.artifacts.glob("*/*/artifacts")):
            raise damaged(workspace, "has vanished")
        _create(workspace)
    elif _is_outdated(workspace):
        _copy(path, workspace.root / "backups" / f"before-mlflow-{version('mlflow')}.db")
        # Upgrade a copy, because MLflow cannot resume an interrupted migration.
        with tempfile.TemporaryDirectory(prefix="clickmill-") as scratch:
            _copy(path, Path(scratch, _FILE))
            _upgrade(Path(scratch), workspace)
            _transfer(Path(scratch, _FILE), path, "rw")
    _follow_move(path, workspace)


def reopen_for_each_call(workspace: Workspace) -> None:
    """Let a long-lived process see an SQLite database that is restored. Call before connecting.

    A pooled connection would go on reading a replaced file, or its cache of an overwritten one.
    """
    if workspace.tracking_uri.startswith("sqlite:"):
        os.environ["MLFLOW_SQLALCHEMYSTORE_POOLCLASS"] = "NullPool"
        for option in ("POOL_SIZE", "MAX_OVERFLOW"):  # That class refuses them.
            os.environ.pop(f"MLFLOW_SQLALCHEMYSTORE_{option}", None)


def check_present(workspace: Workspace) -> None:
    """Raise if the embedded database has gone, where a connection would make an empty file."""
    path = workspace.root / _FILE
    if workspace.is_embedded and not (path.exists() and path.stat().st_size):
        raise damaged(workspace, "has vanished")


def read_only_copy(workspace: Workspace) -> str:
    """Copy a read-only work folder's database to a temporary folder, and return its address."""
    if not (workspace.root / _FILE).exists():
        raise damaged(workspace, "has vanished")
    outdated, scratch = _is_outdated(workspace), Path(tempfile.mkdtemp(prefix="clickmill-"))
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    _copy(workspace.root / _FILE, scratch / _FILE)
    if outdated:
        _upgrade(scratch, workspace)
    _follow_move(scratch / _FILE, workspace)
    return Workspace(scratch).embedded_uri


def back_up(workspace: Workspace) -> None:
    """Keep a copy of the embedded database, if that is the one in use."""
    if not workspace.is_embedded:
        return
    with storage.lock(workspace.lock("backup")):
        _check(workspace)  # A damaged copy must not replace the intact backups.
        name = f"mlflow-{datetime.now(UTC):%Y%m%d-%H%M%S-%f}.db"
        _copy(workspace.root / _FILE, workspace.root / "backups" / name)
        for old in backups(workspace)[:-_KEPT_BACKUPS]:
            old.unlink()


def try_to_back_up(workspace: Workspace, warn: Callable[[str], None]) -> None:
    """Back the database up after a change. A failure only warns, since the change stands."""
    try:
        back_up(workspace)
    except (ClickmillError, OSError, sqlite3.Error) as error:
        warn(f"No backup was made. {error}")


def backups(workspace: Workspace) -> list[Path]:
    """The database's backups, oldest first."""
    return sorted((workspace.root / "backups").glob("mlflow-*.db"))


def damaged(workspace: Workspace, state: str) -> DamagedError:
    """The error for a damaged or missing database, which says how to restore it."""
    path = workspace.root / _FILE
    if sound := next((b for b in reversed(backups(workspace)) if not flaw(b)), None):
        command = shlex.join(["cp", str(sound), str(path)])
        remedy = f"Stop `clickmill up` if it runs, and restore the newest backup:\n{command}"
    else:
        remedy = (
            f"It has no sound backup. To start over at version 1, move it, {workspace.artifacts} "
            f"and {path.parent / 'backups'} away. Finished stages are still reused."
        )
    return DamagedError(f"{path}, which holds the runs and the model versions, {state}. {remedy}")


def _create(workspace: Workspace) -> None:
    if copy_empty("mlflow-skinny", workspace.root / _FILE):
        return
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    # Create it elsewhere, because MLflow cannot resume an interrupted migration.
    with tempfile.TemporaryDirectory(prefix="clickmill-") as scratch:
        uri = Workspace(Path(scratch)).embedded_uri
        SqlAlchemyStore(uri, workspace.artifacts.as_uri()).engine.dispose()
        keep_empty("mlflow-skinny", Path(scratch, _FILE))
        storage.copy(storage.join(scratch, _FILE), str(workspace.root / _FILE))


def _check(workspace: Workspace) -> None:
    if found := flaw(workspace.root / _FILE):
        raise damaged(workspace, f"is damaged ({found})")


def _is_outdated(workspace: Workspace) -> bool:
    """Whether the database needs an upgrade. Raises if it is damaged, or too new."""
    _check(workspace)
    with closing(open_database(workspace.root / _FILE)) as connection:
        (revision,) = connection.execute("SELECT version_num FROM alembic_version").fetchone()
    migrations = ScriptDirectory(str(files("mlflow.store") / "db_migrations"))
    if revision not in {each.revision for each in migrations.walk_revisions()}:
        raise UserError(
            f"A later MLflow than the installed {version('mlflow')} has upgraded "
            f"{workspace.root / _FILE}. Install that one, or go back to the copy from before the "
            f"upgrade, in {workspace.root / 'backups'}."
        )
    return revision != migrations.get_current_head()


def _upgrade(folder: Path, workspace: Workspace) -> None:
    command = [sys.executable, "-m", "mlflow", "db", "upgrade", Workspace(folder).embedded_uri]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise ClickmillError(
            f"MLflow {version('mlflow')} could not upgrade {workspace.root / _FILE}, which is "
            f"unchanged: {done.stderr.strip().splitlines()[-1]}"
        )


def _copy(source: Path, target: Path) -> None:
    """Copy a database atomically. The copy is consistent even while others write."""
    target.parent.mkdir(exist_ok=True)
    partial = target.with_suffix(".partial")
    partial.unlink(missing_ok=True)
    try:
        _transfer(source, partial, "rwc")
        partial.rename(target)
    finally:
        partial.unlink(missing_ok=True)


def _transfer(source: Path, target: Path, mode: str) -> None:
    with closing(open_database(source)) as original, closing(open_database(target, mode)) as copy:
        original.backup(copy)


def _follow_move(path: Path, workspace: Workspace) -> None:
    """Update the absolute paths in MLflow's tables, which none of its calls can change.

    Otherwise a moved or copied work folder would read, write and delete in its old place.
    """
    here = workspace.artifacts.as_uri()
    with closing(open_database(path, "rw")) as connection, connection:
        default = "SELECT artifact_location FROM experiments WHERE experiment_id = 0"
        old = (connection.execute(default).fetchone() or [""])[0].removesuffix("/0")
        if old == here or not old.endswith("/mlartifacts"):
            return
        for table, column in _PATH_COLUMNS.items():
            update = (
                f"UPDATE {table} SET {column} = :here || substr({column}, length(:old) + 1) "
                f"WHERE substr({column}, 1, length(:old)) = :old"
            )
            connection.execute(update, {"old": f"{old}/", "here": f"{here}/"})
