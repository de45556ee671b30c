"""What a server follows and reports after rollbacks, and after its registry is restored."""

import shutil
import sqlite3
import threading
from contextlib import closing

import httpx
import psutil
import pytest

from benchmarks.registered import register_export
from clickmill.operations.registry import aliases
from clickmill.operations.registry.client import connect
from clickmill.operations.registry.mirror import Mirror
from clickmill.serving import following
from clickmill.serving.following import Follower
from clickmill.storage.workspace import Workspace
from tests.commands import User, copy_empty_databases, eventually
from tests.servers import up
from tests.serving.test_connections import model  # noqa: F401
from tests.serving.test_serve import ROW, rank, samples, serving

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")


@pytest.fixture
def user(model, tmp_path):  # noqa: F811
    """A user whose model has the champion 1, and the challenger 2."""
    user = User(tmp_path / "project")
    copy_empty_databases(user.workdir)
    registry = connect(workspace := Workspace(user.workdir))
    for _ in range(2):
        register_export(registry, workspace, "ctr", model)
    aliases.promote(registry, "ctr/1", "the first")
    registry.set_registered_model_alias("ctr", "challenger", 2)
    return user


def health(client, **expected):
    """Wait until the health check has these values."""

    def matching():
        found = client.get("/health").json()
        return expected.items() <= found.items() and found

    return eventually(matching, 60, 0.05)


def move_champion(database, version):
    """As another process would, which opens the file that is there now."""
    with closing(sqlite3.connect(database)) as connection, connection:
        update = "UPDATE registered_model_aliases SET version = ? WHERE alias = 'champion'"
        connection.execute(update, [version])


def test_it_follows_a_registry_that_is_restored_in_any_way(user, tmp_path):
    database, backup = user.workdir / "mlflow.db", tmp_path / "backup"
    shutil.copytree(user.folder, backup)
    saved = backup / ".clickmill" / "mlflow.db"
    with serving(user, "models:/ctr@champion") as (process, client):
        client.headers["connection"] = "close"
        shutil.move(shutil.copy(saved, user.workdir / "restored"), database)
        move_champion(database, 2)
        health(client, status="ok", version=2)

        # With the same count of changes in its header, SQLite takes a file for unchanged.
        content = saved.read_bytes()
        database.write_bytes(content[:24] + database.read_bytes()[24:28] + content[28:])
        health(client, status="ok", version=1)

        database.unlink()
        health(client, status="stale")
        assert not database.exists()
        with closing(sqlite3.connect(database)) as connection:
            connection.execute("CREATE TABLE other (x)")
        eventually(lambda: "no such table" in health(client, status="stale")["problem"], 60)

        shutil.rmtree(user.folder)
        shutil.copytree(backup, user.folder)
        user.run("promote", "ctr/2")
        health(client, status="ok", version=2)
        psutil.Process(process.pid).children()[0].kill()
        user.run("rollback", "ctr")
        health(client, status="ok", version=1)
        assert rank(client, [ROW])["version"] == 1
        process.terminate()
        assert "Traceback" not in process.communicate(timeout=120)[1]


@pytest.mark.long
def test_the_mlflow_server_of_up_sees_a_restored_registry(user):
    database = user.workdir / "mlflow.db"
    with up(user) as running:
        url = f"{running.address('MLflow')}/api/2.0/mlflow/registered-models/alias"

        def champion():
            reply = httpx.get(url, params={"name": "ctr", "alias": "champion"}, timeout=120)
            return reply.json()["model_version"]["version"]

        assert champion() == "1"
        move_champion(restored := shutil.copy(database, user.workdir / "restored"), 2)
        shutil.move(restored, database)
        assert champion() == "2"


def test_a_challenger_that_was_rolled_back_says_so(user):
    registry = connect(Workspace(user.workdir))
    with serving(user, "models:/ctr@challenger") as (process, client):
        assert client.get("/health").json() == {"status": "ok", "version": 2}
        assert samples(client)["clickmill_model_rolled_back",] == 0
        aliases.promote(registry, "ctr", "it looks good")
        aliases.rollback(registry, "ctr", "too few\nclicks")
        said = "Version 2 was rolled back (too few clicks)."
        assert said in health(client, status="stale", version=2, rolled_back=True)["problem"]
        assert samples(client)["clickmill_model_rolled_back",] == 1
        process.terminate()
        assert process.communicate(timeout=120)[1].count(said) == 1


def test_a_pinned_version_is_rolled_back_until_it_is_promoted_again(user):
    registry = connect(workspace := Workspace(user.workdir))

    def problems():
        follower.poll()
        return {follower.problem, Follower(Mirror("models:/ctr/2", workspace)).problem}

    follower = Follower(Mirror("models:/ctr/2", workspace))
    aliases.promote(registry, "ctr/2", "it looks good")
    assert problems() == {None}
    aliases.rollback(registry, "ctr", "slow")
    assert problems() == {"Version 2 was rolled back (slow)."}
    for version in (2, 1):
        aliases.promote(registry, f"ctr/{version}", "by hand")
        assert problems() == {None}
    registry.delete_model_version("ctr", "2")
    follower.poll()
    assert "no version 2" in follower.problem


def test_a_poll_that_hangs_is_a_problem(user, monkeypatch):
    monkeypatch.setattr(following, "SLOW_POLL_SECONDS", 0.1)
    follower = Follower(Mirror("models:/ctr@champion", Workspace(user.workdir)))
    with closing(sqlite3.connect(user.workdir / "mlflow.db")) as connection:
        connection.execute("BEGIN EXCLUSIVE")
        (polling := threading.Thread(target=follower.poll)).start()
        eventually(lambda: follower.problem == "MLflow is slow to answer.", 30, 0.02)
    polling.join()
    assert follower.problem is None


def test_a_replaced_worker_holds_back_a_version_that_needs_new_columns(user, trained):
    registry = connect(workspace := Workspace(user.workdir))
    Follower(Mirror("models:/ctr@champion", workspace))
    register_export(registry, workspace, "ctr", trained["export"].path)
    registry.set_registered_model_alias("ctr", "champion", 3)
    follower = Follower(Mirror("models:/ctr@champion", workspace), resume=True)
    eventually(lambda: "have not been sending" in follower.problem, 60)
    assert follower.served.version.number == 1


def test_a_backup_from_the_folders_earlier_place_is_followed(user, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_SQLALCHEMYSTORE_POOLCLASS", "NullPool")
    move_champion(saved := shutil.copy(user.workdir / "mlflow.db", tmp_path), 2)
    moved = user.workdir.rename(tmp_path / "moved")
    follower = Follower(Mirror("models:/ctr@champion", Workspace(moved)))
    shutil.move(saved, moved / "mlflow.db")
    follower.poll()
    assert (follower.served.version.number, follower.problem) == (2, None)
