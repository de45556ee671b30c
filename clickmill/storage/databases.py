"""The embedded servers' SQLite files: integrity checks, compaction, and a cache of empty databases.

Copying an empty database is much quicker than running a library's migrations.
"""

import sqlite3
import tempfile
from contextlib import closing, suppress
from importlib.metadata import version
from pathlib import Path

from clickmill import storage
from clickmill.core.errors import ClickmillError
from clickmill.core.resources import cache_folder


def open_database(path: Path, mode: str = "ro") -> sqlite3.Connection:
    return sqlite3.connect(f"{path.as_uri()}?mode={mode}", timeout=60, uri=True)


def flaw(path: Path) -> str | None:
    """What is wrong with a database's file, if anything."""
    try:
        # Opened for writing where that is allowed, to roll back what a killed writer left.
        with closing(open_database(path, "rw")) as connection:
            (finding,) = connection.execute("PRAGMA quick_check(1)").fetchone()
            (tables,) = connection.execute("SELECT count(*) FROM sqlite_master").fetchone()
    except sqlite3.OperationalError:
        raise
    except sqlite3.DatabaseError as error:
        return str(error)
    return "it is empty" if not tables else None if finding == "ok" else finding.split("\n")[-1]


def compact(path: Path) -> None:
    """Empty a database's write-ahead log, and drop its free pages once they are a tenth of it."""
    with closing(open_database(path, "rw")) as connection:
        (free,) = connection.execute("PRAGMA freelist_count").fetchone()
        (pages,) = connection.execute("PRAGMA page_count").fetchone()
        if 10 * free > pages:
            connection.execute("VACUUM")
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")


def copy_empty(package: str, target: Path) -> bool:
    """Copy the package's cached empty database to ``target``. Returns False if there is none."""
    try:
        content = storage.read_checked(_cache_path(package))
    except (ClickmillError, OSError):
        return False
    storage.write_bytes(str(target), content)
    return True


def keep_empty(package: str, database: Path) -> None:
    """Cache a database that has just been migrated, unless the cache cannot be written."""
    with suppress(ClickmillError, OSError, sqlite3.Error), tempfile.TemporaryDirectory() as aside:
        with closing(sqlite3.connect(database)) as connection:
            connection.execute("VACUUM INTO ?", [copy := f"{aside}/copy"])
        with storage.lock(f"{_cache_path(package)}.lock"):
            storage.write_checked(_cache_path(package), storage.read_bytes(copy))


def _cache_path(package: str) -> str:
    return str(cache_folder() / "databases" / f"{package}-{version(package)}.db")
