"""The short cuts to a new work folder's databases give what the libraries would make."""

import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from clickmill.registry.client import create_if_absent
from clickmill.runtime import environment
from clickmill_cli.servers import __main__
from tests.commands import User

BOTH_WAYS = """
import asyncio, pathlib, flows.prefect_database, prefect.server.database as theirs
flows.prefect_database.migrate(pathlib.Path("ours.db").absolute())
asyncio.run(theirs.provide_database_interface().create_db())
"""


def contents(path):
    """Columns, keys, indexes and the number of rows of every table."""
    with closing(sqlite3.connect(path)) as database:

        def ask(query):
            return database.execute(query).fetchall()

        found = {*ask("SELECT type, name, sql FROM sqlite_master WHERE type != 'table'")}
        for (table,) in ask("SELECT name FROM sqlite_master WHERE type = 'table'"):
            found |= {(table, *row[1:]) for row in ask(f"PRAGMA table_info('{table}')")}
            found |= {(table, *row[2:]) for row in ask(f"PRAGMA foreign_key_list('{table}')")}
            found.add((table, *ask(f"SELECT count(*) FROM '{table}'")))
        return found | {*ask("SELECT version_num FROM alembic_version")}


def test_migrating_in_memory_gives_prefect_s_own_tables(tmp_path):
    env = User(tmp_path).env | environment.ALWAYS | {"PREFECT_HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", BOTH_WAYS], cwd=tmp_path, env=env, check=True)
    assert contents(tmp_path / "ours.db") == contents(tmp_path / "prefect.db")


def test_the_cache_is_used_unless_it_is_damaged_or_cannot_be_written(tmp_path, monkeypatch):
    made = []

    def migrate(path):
        made.append(path)
        with closing(sqlite3.connect(path)) as database:
            database.executescript("CREATE TABLE alembic_version AS SELECT 'a' AS version_num")

    def migrations_after(name):
        create_if_absent(tmp_path / name, "prefect", migrate)
        assert ("a",) in contents(tmp_path / name)
        return len(made)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert [migrations_after(name) for name in "aab"] == [1, 1, 1]
    (cached,) = (tmp_path / "cache" / "clickmill").iterdir()
    cached.write_bytes(cached.read_bytes()[:5000])
    assert [migrations_after(name) for name in "cd"] == [2, 2]
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a"))
    assert migrations_after("e") == 3


@pytest.mark.parametrize(("rows", "switch"), [(0, "false"), (1, None)])
def test_a_temporary_server_still_runs_automations(tmp_path, monkeypatch, rows, switch):
    monkeypatch.setattr(os, "environ", {})
    workspace = environment.Workspace(tmp_path)
    environment.use_embedded_prefect(workspace)
    with closing(sqlite3.connect(environment.prefect_database(workspace)[0])) as database:
        database.executescript(f"CREATE TABLE automation AS SELECT 1 LIMIT {rows}")
    __main__.prepare(workspace, temporary=True)
    assert os.environ.get("PREFECT_SERVER_SERVICES_TRIGGERS_ENABLED") == switch
