"""DuckDB, which does the joins, sorts and windows within a limit on memory."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from clickmill.core.resources import cores, total_memory

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_MOST_BYTES = 2**30


@contextmanager
def connected(threads: int | None = None) -> Iterator["DuckDBPyConnection"]:
    """A database in memory, which spills to ``TMPDIR``. It fetches no extension.

    Give it Arrow columns under names of our own, so that no user's text enters a query.
    """
    import duckdb

    with tempfile.TemporaryDirectory(prefix="clickmill-") as spill:
        config: dict = {
            "threads": threads or cores(),
            "memory_limit": f"{min(_MOST_BYTES, total_memory() // 4)}B",
            "temp_directory": spill,
            "autoinstall_known_extensions": False,
            "preserve_insertion_order": False,
        }
        with duckdb.connect(config=config) as connection:
            connection.execute("SET enable_progress_bar = false")
            yield connection
