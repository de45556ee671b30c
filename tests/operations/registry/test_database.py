"""The embedded MLflow database when it is damaged, too old or too new."""

import shlex
import sqlite3
import subprocess
from contextlib import closing

import pytest

from clickmill.core.errors import DamagedError, UserError
from clickmill.operations import environment
from clickmill.operations.registry import database, versions
from tests.flows.test_damage import WAYS, damage


@pytest.mark.parametrize("way", WAYS)
def test_a_damaged_database_is_refused_and_its_backup_restores_it(
    workspace, client, add_version, way
):
    add_version("first")
    for _ in range(5):
        database.back_up(workspace)
    damage(workspace.root / "mlflow.db", way)
    with pytest.raises(DamagedError, match="restore the newest backup") as caught:
        database.prepare(workspace)
    assert len(database.backups(workspace)) == 3
    subprocess.run(shlex.split(str(caught.value).splitlines()[-1]), check=True)
    database.prepare(workspace)
    assert len(versions.list_versions(client, "ctr")) == 1


def test_a_database_of_a_later_mlflow_is_explained(workspace, client):
    with closing(sqlite3.connect(workspace.root / "mlflow.db")) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = 'f00d'")
    with pytest.raises(UserError, match="A later MLflow than the installed"):
        database.prepare(workspace)


def test_databricks_is_refused_at_the_start(tmp_path, monkeypatch):
    monkeypatch.setattr("os.environ", {"MLFLOW_REGISTRY_URI": "databricks-uc"})
    with pytest.raises(UserError, match="MLFLOW_REGISTRY_URI names Databricks"):
        environment.prepare(tmp_path)
