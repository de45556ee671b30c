"""The pipeline on PostgreSQL, S3, MLflow and a Prefect worker, as infra/compose.yaml has them."""

import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psycopg2
import pytest

from clickmill import storage
from clickmill.core.errors import ClickmillError, UserError
from clickmill.data.sources.synthetic import write_criteo
from clickmill.schema.columns import CRITEO
from clickmill.storage import s3_requests
from clickmill.storage.store import Store
from tests.cluster.s3_meter import Meter
from tests.cluster.stack import PASSWORDS, compose_config, stack_with_s3
from tests.pipeline import losses, run_stages
from tests.processes import wait_until, workers

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def stack():
    with stack_with_s3() as stack:
        yield stack


@pytest.fixture(scope="module")
def servers(stack):
    for name in ("postgres", "mlflow", "prefect"):
        stack.start(name)
    return stack


def test_compose_accepts_the_file_and_insists_on_passwords(stack):
    services = stack.config["services"].values()
    assert {port["host_ip"] for service in services for port in service.get("ports", ())} == {
        "127.0.0.1"
    }
    assert all("healthcheck" in each or each["restart"] == "no" for each in services)
    for name in PASSWORDS:
        result = compose_config(stack.secrets | {"CLICKMILL_LOGS": "/logs", name: ""})
        assert f"set {name}" in result.stderr


def test_s3_trouble_is_named_without_the_secret(stack, monkeypatch):
    with pytest.raises(UserError, match="no S3 bucket 'absent'"):
        storage.read_bytes("s3://absent/file")
    monkeypatch.setattr(s3_requests, "client", s3_requests.client.__wrapped__)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    with pytest.raises(UserError, match="S3 refused") as refused:
        storage.read_bytes("s3://clickmill/file")
    assert "wrong-secret" not in str(refused.value)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{stack.addresses['s3']}:8334")
    monkeypatch.setattr(s3_requests, "PATIENCE_SECONDS", 1)
    with pytest.raises(ClickmillError, match="S3 has not served"):
        storage.read_bytes("s3://clickmill/file")


def test_each_service_refuses_a_request_without_the_password(servers):
    at = servers.addresses
    assert httpx.get(f"http://{at['s3']}:8333/clickmill").status_code == 403
    search = f"http://{at['mlflow']}:5000/api/2.0/mlflow/experiments/search"
    flows = f"http://{at['prefect']}:4200/api/flows/filter"
    for url, password in ((search, "MLFLOW_PASSWORD"), (flows, "PREFECT_PASSWORD")):
        body = {"max_results": 1} if url == search else {}
        logins = (None, ("admin", "wrong"), ("admin", servers.secrets[password]))
        answers = [httpx.post(url, json=body, auth=login, timeout=60) for login in logins]
        assert [answer.status_code for answer in answers] == [401, 401, 200]
    with pytest.raises(psycopg2.OperationalError, match="no password supplied"):
        psycopg2.connect(host=at["postgres"], user="clickmill", dbname="prefect")


RECIPE = """
name = "stack"
data.paths = ["day_0"]
train = { batch_size = 2048, checkpoint_every = 100 }
launch = { nodes = 2, device = "cpu" }
"""


def test_two_nodes_train_from_s3_through_a_restart_of_its_server(servers, tmp_path):
    stack, store = servers, Store("s3://clickmill/stages")
    write_criteo(stack.logs / "day_0", 600_000)
    (stack.logs / "stack.toml").write_text(RECIPE)
    meter = Meter((stack.addresses["s3"], 8333))
    stack.start("worker", AWS_ENDPOINT_URL=meter.url)

    def on_worker(*words):
        result = stack.run("worker", *words)
        assert result.returncode == 0, result.stdout + result.stderr + stack.log("worker")
        return result.stdout

    def checkpoint_saved():
        assert not flow.done(), flow.result()
        return any(
            name.endswith("checkpoint.json") for name in storage.files(f"{store.root}/train")
        )

    on_worker("clickmill", "deploy", "/logs/stack.toml", "--pool", "clickmill")
    with ThreadPoolExecutor(1) as pool:
        flow = pool.submit(on_worker, "prefect", "deployment", "run", "clickmill/stack", "--watch")
        wait_until(checkpoint_saved, seconds=600, pause=0.5)
        open_files = [{file.path for file in node.open_files()} for node in workers(store.root)]
        stack.stop("s3", signal.SIGKILL)
        time.sleep(5)
        stack.start("s3")
        flow.result()

    # Each node has only its own log open, and the work folder holds no stage data.
    assert len(open_files) == 2
    assert all(path.endswith(".log") for path in open_files[0] ^ open_files[1])
    assert not open_files[0] & open_files[1]
    assert not [*(stack.folder / "worker").rglob("*.arrow")]

    (trained,) = store.outputs("train")
    shards = storage.files(f"{store.root}/parse")
    stored = sum(size for name, size in shards.items() if name.endswith(".arrow"))
    # A node also scores half of the test rows. The validation rows that it reads count against it.
    shares = [(meter.shard_bytes[rank] - 0.05 * stored) / (0.8 * stored) for rank in "01"]
    print("Share of the training shards that each node fetched:", shares)
    assert all(0.45 < share <= 0.6 for share in shares)

    settings = ("train.batch_size=2048", "launch.nodes=2", "launch.device=cpu")
    local = run_stages(tmp_path, stack.logs / "day_0", *settings)
    assert losses(trained.path) == losses(local["train"].path)
    (exported,) = store.outputs("export")
    assert exported.manifest["test"] == local["export"].manifest["test"]

    head = stack.logs / "head"
    head.write_text("".join((stack.logs / "day_0").read_text().splitlines(True)[:100]))
    on_worker("clickmill", "predict", "models:/stack@champion", "/logs/head", "--out", "scores.csv")
    assert len((stack.folder / "worker" / "scores.csv").read_text().splitlines()) == 101
    assert any(name.endswith("model.pt") for name in storage.files("s3://clickmill/mlflow"))
    stack.start("serve")
    url, row = f"http://{stack.addresses['serve']}:8000/rank", dict.fromkeys(CRITEO.names)
    token = {"Authorization": f"Bearer {stack.secrets['SERVE_TOKEN']}"}
    assert httpx.post(url, json={"candidates": [row]}).status_code == 401
    assert httpx.post(url, json={"candidates": [row]}, headers=token).json()["version"] == 1
    shown = on_worker("clickmill", "show", "stack", "--json")
    assert json.loads(shown)
    everything = shown + "".join(
        stack.log(name) for name in ("worker", "mlflow", "prefect", "serve")
    )
    assert not any(secret in everything for secret in stack.secrets.values())
