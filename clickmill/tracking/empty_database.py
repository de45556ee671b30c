"""Starting an SQLite file from an empty one that is kept in the user's cache.

Prefect and MLflow make their tables by replaying years of migrations, which takes seconds.
"""

import sqlite3
import tempfile
from collections.abc import Callable
from contextlib import closing, suppress
from importlib.metadata import version
from pathlib import Path

from clickmill import storage
from clickmill.cache import cache_folder
from clickmill.errors import ClickmillError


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
