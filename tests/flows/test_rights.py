"""A real MLflow with passwords, and two users who may edit but not manage."""

import os
import subprocess
from unittest.mock import patch

import httpx
import pytest

from clickmill.data.sources.synthetic import write_criteo
from clickmill.operations.registry import versions
from tests.commands import User, eventually
from tests.servers import QUIET, answers, free_port, stopped_after

PASSWORD = "twelve-letters"


@pytest.fixture
def address(tmp_path):
    settings = {
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_AUTH_CONFIG_PATH": "auth.ini",
        "MLFLOW_AUTH_ADMIN_PASSWORD": PASSWORD,
        "MLFLOW_FLASK_SERVER_SECRET_KEY": "only for this test",
    }
    owner, port = User(tmp_path / "mlflow", QUIET | settings), free_port()
    (owner.folder / "uvicorn.py").unlink()
    (owner.folder / "auth.ini").write_text(
        "[mlflow]\ndefault_permission = EDIT\ndatabase_uri = sqlite:///auth.db\n"
        "admin_username = admin\nauth_cache_ttl_seconds = 600\n"
    )
    words = ("--app-name=basic-auth", "--backend-store-uri=sqlite:///mlflow.db", "--workers=1")
    silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with stopped_after(owner.start("server", *words, "--port", port, program="mlflow", **silent)):
        eventually(lambda: answers(f"http://127.0.0.1:{port}/health"))
        yield f"http://127.0.0.1:{port}"


@pytest.mark.long
def test_two_editors_register_promote_and_roll_back(tmp_path, address):
    admin = httpx.Client(base_url=f"{address}/api/2.0/mlflow/", auth=("admin", PASSWORD))
    for kind in ("experiments", "registered-models"):  # Their creator would have MANAGE.
        admin.post(f"{kind}/create", json={"name": "criteo"}).raise_for_status()

    def editor(name):
        admin.post("users/create", json={"username": name, "password": PASSWORD}).raise_for_status()
        login = {"MLFLOW_TRACKING_USERNAME": name, "MLFLOW_TRACKING_PASSWORD": PASSWORD}
        return User(tmp_path / name, login | {"MLFLOW_TRACKING_URI": address})

    one, other = editor("one"), editor("other")
    write_criteo(data := tmp_path / "clicks.tsv", 20_000)
    assert one.json("run", "--data", data)["promoted"]
    weak = ("--set", "train.batch_size=8192", "--set", "retention.days=0")
    assert "held back" in other.json("run", "--data", data, *weak, "--promote")["decision"]

    one.run("promote", "criteo")
    assert other.json("show", "criteo")["aliases"] == ["champion"]
    other.run("rollback", "criteo")
    shown = one.json("show", "criteo")
    assert (shown["version"], shown["moves"][-1]["user"]) == (1, "other")
    assert "has the alias challenger" in one.run("promote", "criteo", status=2).stderr
    assert "out of date" not in one.run("promote", "criteo/2").stderr
    assert "out of date" not in other.run("promote", "criteo/1").stderr
    one.run("fetch", "criteo/2", "report")
    assert "today.</b> Replaced by version 1" in (one.folder / "report.html").read_text()
    with patch.dict(os.environ, one.settings):
        (model,) = one.mlflow.search_registered_models()
        second = one.mlflow.get_model_version("criteo", "2")
    assert model.description.startswith("Version 1 serves.")
    assert (second.tags["clickmill.rolled_back"], versions.rollback_reason(second)) == ("", None)
    assert [*model.tags] == ["clickmill.ended.challenger"]
