"""Other sites' pages cannot call our servers, and other users cannot read Prefect's database.

Every request goes to a server that the test started on loopback. Only its headers are foreign.
"""

import json
import os
import socket
import stat
from unittest.mock import patch

import httpx
import pytest
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from clickmill.core.errors import UserError
from clickmill.core.loopback import with_host_and_origin_check
from clickmill.modeling.quantization.quantized_model import Precisions
from clickmill.operations import environment
from clickmill.storage.workspace import Workspace
from clickmill_cli import servers
from tests.commands import User, copy_empty_databases
from tests.modeling.export.test_formats import MIXED, export, untrained
from tests.servers import up
from tests.serving.test_serve import ROW, serving

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")
FOREIGN = [
    {"host": "evil.example", "origin": "http://evil.example"},
    {"host": "evil.example"},
    {"host": "10.evil.example"},  # MLflow's own check takes it for a private address.
    {"origin": "http://evil.example"},
    {"origin": "http://localhost:1"},
    {"origin": "null"},
]
TUNNEL = {"host": "localhost:9999", "origin": "http://localhost:9999"}
DATABASE = ("prefect.db", "prefect.db-wal", "prefect.db-shm")
PRIVATE = {"prefect": 0o700} | dict.fromkeys(DATABASE, 0o600)


def modes(workdir):
    home = workdir / "prefect"
    return {p.name: stat.S_IMODE(p.stat().st_mode) for p in (home, *home.glob("prefect.db*"))}


def assert_refused(reply):
    assert reply.status_code == 403, reply.request.headers
    assert " header names another " in reply.text
    assert "evil" not in reply.text


def status_of(headers, on_loopback):
    app = PlainTextResponse("ok")
    checked = with_host_and_origin_check(app, PlainTextResponse, on_loopback=on_loopback)
    return TestClient(checked).get("/", headers=headers).status_code


@pytest.fixture(scope="module")
def owner(tmp_path_factory):
    """A user whose work folder is open to others, as earlier releases left it."""
    user = User(tmp_path_factory.mktemp("doors"))
    (user.folder / "clicks.toml").write_text('name = "clicks"\ndata.paths = ["day_0.tsv"]\n')
    copy_empty_databases(user.workdir)
    (user.workdir / "prefect").chmod(0o755)
    (user.workdir / "prefect" / "prefect.db").chmod(0o644)
    return user


@pytest.fixture(scope="module")
def running(owner):
    with up(owner, "clicks.toml") as started:
        yield started


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    export(folder, untrained(folder, "dlrm"), Precisions(MIXED, "fp32"), "torchscript", "onnx")
    return folder / "export"


@pytest.mark.parametrize(
    "host", ["localhost", "LocalHost:80", "127.0.0.1:4200", "127.8.9.10", "[::1]", "[::1]:9"]
)
def test_loopback_names_pass_with_any_port(host):
    assert status_of({"host": host}, on_loopback=True) == 200
    assert status_of({"host": host, "origin": f"http://{host}"}, on_loopback=True) == 200


@pytest.mark.parametrize(
    "host",
    [
        *("localhost.evil.example", "127.0.0.1.evil.example", "evil.localhost", "127.evil"),
        *("127.0.0.1@evil", "evil@127.0.0.1", "localhost:80@evil", "localhost:evil"),
        *("localhost/evil", "[::1].evil", "[::1%evil]", "[::2]", "::1", "0.0.0.0", ""),
    ],
)
def test_other_names_pass_only_beyond_loopback(host):
    assert status_of({"host": host}, on_loopback=True) == 403
    assert status_of({"host": host}, on_loopback=False) == 200


@pytest.mark.parametrize(
    ("host", "origin", "status"),
    [
        ("mill.example:4200", "http://mill.example:4200", 200),
        ("mill.example", "https://mill.example", 200),
        ("mill.example:443", "https://mill.example", 200),
        ("mill.example:443", "http://mill.example", 403),
        ("mill.example:4200", "http://mill.example:5000", 403),
        ("mill.example:4200", "http://mill.example", 403),
        ("mill.example", "http://mill.example.evil.example", 403),
        ("mill.example", "ftp://mill.example", 403),
        ("mill.example", "null", 403),
        ("mill.example", "", 403),
    ],
)
def test_an_origin_must_be_the_own_one_beyond_loopback_too(host, origin, status):
    assert status_of({"host": host, "origin": origin}, on_loopback=False) == status


def test_a_repeated_header_is_refused():
    host, origin = ("host", "localhost"), ("origin", "http://localhost")
    assert status_of([host, ("host", "evil.example")], on_loopback=True) == 403
    assert status_of([host, origin, ("origin", "null")], on_loopback=True) == 403


def test_a_foreign_page_cannot_edit_or_start_a_deployment(running):
    path = f"deployments/{running.links['Recipe clicks'].rpartition('/')[2]}"
    url, before = f"{running.address('Prefect')}/api/{path}", running.api(path)
    edit = {"description": "edited"}
    for headers in FOREIGN:
        assert_refused(httpx.patch(url, json=edit, headers=headers))
        # Without a Content-Type, a browser sends this without asking the server first.
        assert_refused(httpx.post(f"{url}/create_flow_run", content="{}", headers=headers))
    assert running.api(path)["description"] == before["description"]
    assert running.flow_runs() == []
    httpx.patch(url, json=edit, headers=TUNNEL, timeout=60).raise_for_status()
    assert running.api(path)["description"] == "edited"


def test_a_foreign_page_cannot_read_or_write_mlflow(running):
    api = f"{running.address('MLflow')}/api/2.0/mlflow/experiments"
    for headers in FOREIGN:
        assert_refused(httpx.get(f"{api}/get?experiment_id=0", headers=headers))
        assert_refused(httpx.post(f"{api}/create", json={"name": "new"}, headers=headers))
    # It would fail if the name were taken.
    httpx.post(f"{api}/create", json={"name": "new"}, headers=TUNNEL, timeout=60).raise_for_status()


def test_only_prefects_own_pages_get_its_events(running):
    address = httpx.URL(running.address("Prefect"))

    def subscribe(host, origin):
        with (
            socket.create_connection((address.host, address.port)) as sock,
            connect(
                f"ws://{host}/api/events/out", sock=sock, origin=origin, subprotocols=["prefect"]
            ) as events,
        ):
            events.send(json.dumps({"type": "auth", "token": None}))
            return json.loads(events.recv(60))["type"]

    own = address.netloc.decode()
    assert subscribe(own, None) == subscribe(own, f"http://{own}") == "auth_success"
    for host, origin in (("evil.example", None), (own, "http://evil.example"), (own, "null")):
        with pytest.raises(InvalidStatus, match="403"):
            subscribe(host, origin)


def test_an_open_database_becomes_private(running, owner):
    assert modes(owner.workdir) == PRIVATE


def test_a_runs_temporary_server_is_closed_and_its_new_database_private(tmp_path):
    """The second work folder gets a copy of the empty database that the first one left."""
    settings = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "PREFECT_HOME": str(tmp_path / "home")}
    env = User(tmp_path, settings).env
    for name in ("migrated", "copied"):
        with (
            patch.dict(os.environ, env, clear=True),
            servers.prefect_for_one_run(environment.prepare(tmp_path / name)) as wait,
        ):
            wait()
            url = f"{os.environ['PREFECT_API_URL']}/flows/filter"
            password = tuple(os.environ["PREFECT_API_AUTH_STRING"].split(":"))
            httpx.post(url, auth=password, timeout=60).raise_for_status()
            assert modes(tmp_path / name) == PRIVATE
            for headers in FOREIGN:
                assert_refused(httpx.post(url, auth=password, headers=headers))


def test_the_logs_that_a_killed_server_left_become_private(tmp_path):
    (tmp_path / "prefect").mkdir()
    for name in DATABASE:
        (tmp_path / "prefect" / name).touch(0o644)
    with patch.dict(os.environ):
        environment.use_embedded_prefect(Workspace(tmp_path))
    assert modes(tmp_path) == PRIVATE


def test_another_users_prefect_folder_is_one_message(tmp_path):
    with (
        patch.dict(os.environ),
        patch("os.access", return_value=False),  # Tests may run as root, who is never denied.
        pytest.raises(UserError, match="--workdir"),
    ):
        environment.use_embedded_prefect(Workspace(tmp_path))


@pytest.mark.parametrize("workers", [1, 2])
def test_serve_without_a_token_refuses_foreign_pages(model, tmp_path, workers):
    body = {"candidates": [ROW]}
    with serving(User(tmp_path), model, "--workers", workers) as (_, client):
        usual = client.post("/rank", json={}).json()
        for headers in FOREIGN:
            assert_refused(client.get("/metrics", headers=headers))
            assert_refused(reply := client.post("/rank", json=body, headers=headers))
            assert reply.json().keys() == usual.keys()
            assert reply.json()["error_code"] == "FORBIDDEN"
        assert client.post("/rank", json=body, headers=TUNNEL).status_code == 200


def test_serve_with_a_token_takes_any_host_and_origin(model, tmp_path):
    with serving(User(tmp_path, {"CLICKMILL_SERVE_TOKEN": "s3cret"}), model) as (_, client):
        client.headers["authorization"] = "Bearer s3cret"
        for headers in FOREIGN:
            assert client.post("/rank", json={"candidates": [ROW]}, headers=headers).is_success
