"""Empty SQLite databases, kept so that a machine runs each library's migrations only once."""

import sqlite3
import tempfile
from contextlib import closing, suppress
from importlib.metadata import version
from pathlib import Path

from clickmill import storage
from clickmill.core.errors import ClickmillError
from clickmill.core.resources import cache_folder
from clickmill.storage.checksums import read_checked, write_checked


def copy_empty(package: str, target: Path) -> bool:
    """Put the installed package's empty database there, if this machine has made one before."""
    try:
        content = read_checked(_place(package))
    except (ClickmillError, OSError):
        return False
    storage.write_bytes(str(target), content)
    return True


def keep_empty(package: str, database: Path) -> None:
    """Keep a database that has just been migrated. A cache that cannot be written is no fault."""
    with suppress(ClickmillError, OSError, sqlite3.Error), tempfile.TemporaryDirectory() as aside:
        with closing(sqlite3.connect(database)) as connection:
            connection.execute("VACUUM INTO ?", [copy := f"{aside}/copy"])
        with storage.lock(f"{_place(package)}.lock"):
            write_checked(_place(package), storage.read_bytes(copy))


def _place(package: str) -> str:
    return str(cache_folder() / "databases" / f"{package}-{version(package)}.db")
