"""``clickmill serve``: real processes on loopback, following an alias in a real registry."""

import gzip
import json
import os
import shutil
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import numpy as np
import pandas as pd
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

import clickmill
from benchmarks.registered import register_export
from clickmill.core.errors import DamagedError
from clickmill.core.events import Events
from clickmill.modeling.export.parity import synthetic_rows
from clickmill.modeling.quantization.quantized_model import Precisions
from clickmill.operations.registry.client import connect
from clickmill.operations.registry.mirror import Mirror
from clickmill.schema.columns import CRITEO
from clickmill.serving import bodies
from clickmill.serving.asgi import MOST_WAITING
from clickmill.serving.following import Follower
from clickmill.serving.predict import predict_files
from clickmill.storage.workspace import Workspace
from tests.commands import PROGRAMS, User, copy_empty_databases, eventually
from tests.modeling.export.test_formats import MIXED, export, untrained
from tests.releases.surface import ARCHIVES, unpack
from tests.servers import alive, answers, descendants, free_port, stock_mlflow, stopped_after

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")
ROW = {"x": 1, "y": None, "z": 3.5, "a": "p", "b": 7, "c": None, "d": "é", "tags": ["k", "l"]}


@contextmanager
def serving(user, *words):
    """Gives the process, and a client of it."""
    with stopped_after(user.start("serve", *words, "--port", 0)) as process:
        line = process.stdout.readline()
        assert line.startswith("Serving "), process.stderr.read()
        with httpx.Client(base_url=line.split()[-1], timeout=120) as client:
            yield process, client


@pytest.fixture(scope="module")
def server(trained, tmp_path_factory):
    with serving(User(tmp_path_factory.mktemp("user")), trained["export"].path) as (_, client):
        yield client


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """Two models of the same columns, with other scores. The second has ONNX too."""
    made = []
    for kind, formats in (("dcn", ["torchscript"]), ("dlrm", ["torchscript", "onnx"])):
        folder = tmp_path_factory.mktemp(kind)
        export(folder, untrained(folder, kind), Precisions(MIXED, "fp32"), *formats)
        made.append(folder / "export")
    return made


def criteo_rows(path, count):
    texts = dict.fromkeys(CRITEO.sparse, str)
    frame = pd.read_csv(path, sep="\t", names=CRITEO.names, dtype=texts, nrows=count)
    return frame.drop(columns=CRITEO.label)


def scores_by_route(client, frame):
    rows = json.loads(frame.to_json(orient="records"))
    forms = {
        "dataframe_records": rows,
        "instances": rows,
        "dataframe_split": json.loads(frame.to_json(orient="split")),
        "inputs": {name: [row[name] for row in rows] for name in frame},
    }
    replies = [client.post("/invocations", json={name: form}) for name, form in forms.items()]
    as_csv = {"content": frame.to_csv(index=False), "headers": {"content-type": "text/csv"}}
    parquet = {"content-type": "application/vnd.apache.parquet"}
    replies.append(client.post("/invocations", content=frame.to_parquet(), headers=parquet))
    for reply in (*replies, client.post("/invocations", **as_csv)):
        yield [row["probability"] for row in reply.raise_for_status().json()["predictions"]]
    yield rank(client, rows)["probabilities"]


def rank(client, candidates, shared=None):
    body = {"candidates": candidates, "shared": shared or {}}
    return client.post("/rank", json=body).raise_for_status().json()


def samples(client):
    families = text_string_to_metric_families(client.get("/metrics").raise_for_status().text)
    return {(s.name, *sorted(s.labels.values())): s.value for f in families for s in f.samples}


def test_every_route_gives_the_scores_of_predict(server, trained, clicks, tmp_path):
    predict_files(trained["export"].path, [str(clicks)], str(tmp_path / "out.csv"), Events())
    expected = np.loadtxt(tmp_path / "out.csv", skiprows=1)[:300]
    for scores in scores_by_route(server, criteo_rows(clicks, 300)):
        np.testing.assert_allclose(scores, expected, atol=1e-5)


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.name)
def test_a_released_champion_is_served_with_the_scores_that_it_gave(archive, tmp_path):
    user = unpack(archive, tmp_path)
    expected = np.loadtxt(user.folder / "scores.csv", skiprows=1)
    with serving(user, "models:/criteo@champion") as (_, client):
        for scores in scores_by_route(client, criteo_rows(user.folder / "day_1.gz", 500)):
            np.testing.assert_allclose(scores, expected, atol=1e-5)
        assert samples(client)["clickmill_model_version",] == 1


def test_metrics_show_missing_and_unknown_ids_beside_those_of_training(server, clicks):
    rows = json.loads(criteo_rows(clicks, 500).to_json(orient="records"))
    name, before = CRITEO.sparse[0], samples(server)
    rank(server, [row | {name: "ffffffff"} for row in rows] * 4)
    server.post("/rank", json={})
    after = samples(server)
    grown = {key: value - before.get(key, 0) for key, value in after.items()}
    assert grown["clickmill_rows_total", "0"] == 2000
    assert grown["clickmill_score_count", "label"] == 8
    assert grown["clickmill_requests_total", "/rank", "400"] == 1
    assert grown["clickmill_request_seconds_count", "/rank"] == 2
    ids, unknown = (("clickmill_column_values_total", name, kind) for kind in ("ids", "unknown"))
    assert grown[unknown] == grown[ids] > 0
    live, trained = (
        after["clickmill_unknown_share", name, of] for of in ("requests", "validation")
    )
    assert trained < live == after[unknown] / after[ids]


def test_metrics_show_a_dense_feature_in_another_unit(server, clicks):
    def sizes(source):
        found = samples(server)
        return [found["clickmill_typical_size", *sorted([name, source])] for name in names]

    frame, names = criteo_rows(clicks, 16), CRITEO.dense[:2]
    frame[names[0]] *= 1e12
    for _ in range(40):
        rank(server, json.loads(frame.to_json(orient="records")))
    changed, unchanged = np.divide(sizes("requests"), sizes("validation"))
    assert changed > 100
    assert 0.2 < unchanged < 5


@pytest.mark.parametrize(
    ("content", "status", "words"),
    [
        (b"{", 400, "not JSON"),
        (b"[" * 300 + b"]" * 300, 400, "recursion limit"),
        (b'{"candidates": [{"int_0": 1}]}', 400, "is absent"),
        (b'{"candidates": [1]}', 400, "Row 1"),
        (b'{"candidates": [%s{}]}' % (b"{}," * bodies.MOST_ROWS), 413, "10,000 rows"),
        (b" " * (bodies.MOST_BYTES + 1), 413, "16,777,216 bytes"),
        (gzip.compress(b'{"candidates": []}', mtime=0), 415, "compressed"),
    ],
    ids=["cut", "deep", "column", "row", "rows", "bytes", "gzip"],
)
def test_a_bad_request_is_told_its_fault(server, content, status, words):
    reply = server.post("/rank", content=content, headers={"content-type": "application/json"})
    assert (reply.status_code, words in reply.json()["message"]) == (status, True), reply.text


@contextmanager
def half_sent(client, body):
    """A request that lacks its last byte. Gives a function that sends it and reads the status."""
    head = "POST /rank HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    head += f"Expect: 100-continue\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection((client.base_url.host, client.base_url.port), 120) as link:
        link.sendall(head.encode())
        assert b" 100 " in link.recv(4096)  # The server has begun to read.
        link.sendall(body[:-1])
        yield lambda: link.sendall(body[-1:]) or int(link.recv(4096).split()[1])


def test_overload_is_refused_and_probes_and_small_requests_are_still_answered(server):
    # Each of these keys takes the sandbox's whole time to normalise.
    slow = {"candidates": [{"a" + "\u0301" * 50_000 + "\u0316" * 50_000: 1}]}
    with ThreadPoolExecutor(count := MOST_WAITING + 6) as pool:
        calls = [pool.submit(server.post, "/rank", json=slow) for _ in range(count)]
        assert server.get("/health").json()["status"] == "ok"
        next(as_completed(calls))
        assert server.post("/rank", json={"candidates": []}).is_success
    statuses = [call.result().status_code for call in calls]
    assert {*statuses} == {413, 503}
    assert statuses.count(503) >= MOST_WAITING
    assert calls[statuses.index(503)].result().headers["retry-after"] == "1"
    eventually(lambda: server.post("/rank", json={"candidates": []}).is_success)


def test_schemathesis_finds_no_server_error(exports, tmp_path):
    with serving(User(tmp_path / "user"), exports[1]) as (_, client):
        command = [PROGRAMS / "schemathesis", "run", client.base_url.join("/openapi.json")]
        command += ["--checks", "not_a_server_error,response_schema_conformance", "--seed", "1"]
        command += ["--max-examples", os.environ.get("CLICKMILL_TEST_EXAMPLES", "15")]
        done = subprocess.run([*map(str, command)], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout
        counts = samples(client)
        assert counts["clickmill_requests_total", "/rank", "200"] > 5
        assert not [key for key in counts if "500" in key]


def test_another_address_needs_a_token_and_the_token_guards_the_scores(exports, tmp_path):
    refused = User(tmp_path).run("serve", exports[1], "--host", "0.0.0.0", status=2)
    assert "CLICKMILL_SERVE_TOKEN" in refused.stderr

    user = User(tmp_path, {"CLICKMILL_SERVE_TOKEN": "s3cret"})
    with serving(user, exports[1], "--workers", 2) as (process, client):
        assert client.get("/health").is_success
        assert client.get("/metrics").status_code == 401
        wrong = client.post("/rank", json={}, headers={"authorization": "Bearer other"})
        assert wrong.status_code == 401
        client.headers.update({"authorization": "Bearer s3cret", "connection": "close"})
        for _ in range(20):
            rank(client, [ROW])
        assert samples(client)["clickmill_rows_total", "0"] == 20
        family = descendants(process)
        assert not any("libtorch" in m.path for each in family for m in each.memory_maps())
        process.terminate()
        assert "s3cret" not in "".join(process.communicate(timeout=120))
        assert process.returncode == 0
        eventually(lambda: not alive(family))


class Callers:
    """Steady load, which keeps every answer."""

    def __init__(self, client):
        self.client, self.answers, self.over = client, [], threading.Event()

    def call(self):
        while not self.over.wait(0.01):
            self.answers.append(rank(self.client, [ROW]))

    def reach(self, version):
        eventually(lambda: self.answers and self.answers[-1]["version"] == version, 30, 0.02)


def test_it_follows_the_alias_under_load_and_outlasts_bad_versions(exports, trained, tmp_path):
    user = User(tmp_path)
    copy_empty_databases(user.workdir)
    workspace = Workspace(user.workdir)
    registry = connect(workspace)
    damaged = shutil.copytree(exports[0], tmp_path / "damaged")
    content = bytearray((damaged / "model.pt").read_bytes())
    content[len(content) // 2] ^= 1
    (damaged / "model.pt").write_bytes(content)
    for folder in (*exports, damaged, trained["export"].path):
        register_export(registry, workspace, "ctr", folder)
    expected = {n: clickmill.load(exports[n - 1]).predict([ROW])[0] for n in (1, 2)}
    assert abs(expected[1] - expected[2]) > 1e-3

    def problem(words):
        return eventually(lambda: words in client.get("/health").json().get("problem", ""), 60)

    registry.set_registered_model_alias("ctr", "champion", 1)
    with serving(user, "models:/ctr@champion") as (process, client), ThreadPoolExecutor() as pool:
        callers = Callers(client)
        running = [pool.submit(callers.call) for _ in range(2)]
        try:
            for version in (1, 2, 1):
                registry.set_registered_model_alias("ctr", "champion", version)
                callers.reach(version)
            for version, words in ((3, "model.pt"), (4, "have not been sending")):
                registry.set_registered_model_alias("ctr", "champion", version)
                problem(words)
                assert samples(client)["clickmill_model_stale",] == 1
        finally:
            callers.over.set()
        for caller in running:
            caller.result()
        assert callers.answers[-1]["version"] == 1
        for answer in callers.answers:
            assert answer["probabilities"] == pytest.approx([expected[answer["version"]]], abs=1e-5)

        with half_sent(client, json.dumps({"candidates": [ROW]}).encode()) as finish:
            process.terminate()
            eventually(lambda: not answers(str(client.base_url.join("/health"))))
            assert finish() == 200
        log = process.communicate(timeout=120)[1]
        assert process.returncode == 0
        assert "Version 3 is not served" in log
        assert "Traceback" not in log


@pytest.mark.long
def test_with_mlflow_down_it_goes_on_and_restarts_from_its_copy(exports, tmp_path, monkeypatch):
    port = free_port()
    address = {"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{port}"}
    monkeypatch.setenv(*next(iter(address.items())))
    user = User(tmp_path, address)
    with ExitStack() as mlflow:
        mlflow.enter_context(stock_mlflow(user, port))
        workspace = Workspace(user.workdir)
        register_export(user.mlflow, workspace, "ctr", exports[1])
        user.mlflow.set_registered_model_alias("ctr", "champion", 1)
        with serving(user, "models:/ctr@champion") as (_, client):
            before = rank(client, [ROW])
            mlflow.close()
            eventually(lambda: client.get("/health").json()["status"] == "stale")
            assert rank(client, [ROW]) == before
    with serving(user, "models:/ctr@champion") as (_, client):
        assert rank(client, [ROW]) == before
        assert "MLflow" in client.get("/health").json()["problem"]


def test_a_server_whose_registry_is_gone_starts_from_its_copy(exports, tmp_path):
    copy_empty_databases(tmp_path)
    workspace = Workspace(tmp_path)
    register_export(connect(workspace), workspace, "ctr", exports[1])
    connect(workspace).set_registered_model_alias("ctr", "champion", 1)
    Follower(Mirror("models:/ctr@champion", workspace))
    (moved := tmp_path / "moved").mkdir()
    shutil.move(tmp_path / "serving", moved)
    follower = Follower(Mirror("models:/ctr@champion", Workspace(moved)))
    assert follower.served.version.number == 1
    assert "Started from the cached copy" in follower.problem


@pytest.mark.parametrize("harm", [Path.unlink, lambda file: file.write_bytes(b"cut")])
def test_damage_in_mlflow_gets_a_remedy_that_works_there(exports, tmp_path, harm):
    copy_empty_databases(tmp_path)
    workspace = Workspace(tmp_path)
    register_export(connect(workspace), workspace, "ctr", exports[0])
    connect(workspace).set_registered_model_alias("ctr", "champion", 1)
    harm(next(tmp_path.rglob("model.pt")))
    with pytest.raises(DamagedError, match=r"files of models:/ctr/1, model\.pt .* --redo train"):
        Follower(Mirror("models:/ctr@champion", workspace))
    assert not [*tmp_path.glob("serving/*/1-*")]


def test_a_worker_that_refuses_a_version_leaves_its_copy_to_the_others(exports, tmp_path):
    copy_empty_databases(tmp_path)
    registry = connect(workspace := Workspace(tmp_path))
    for folder in exports:
        register_export(registry, workspace, "ctr", folder)
    registry.set_registered_model_alias("ctr", "champion", 1)
    first, second = (Follower(Mirror("models:/ctr@champion", workspace)) for _ in range(2))
    second.last_request = lambda scorer: scorer.arrays([ROW | {"x": "many"}])
    registry.set_registered_model_alias("ctr", "champion", 2)
    first.poll()
    second.poll()
    assert "refuses values" in second.problem
    assert [copy.name[:2] for copy in tmp_path.glob("serving/*/*-*")] == ["2-"]


def test_rank_gives_the_scores_of_predict(exports):
    scorer = clickmill.load(exports[0])
    shared = {name: ROW[name] for name in ("x", "a", "b", "d", "tags")}
    candidates = [{"y": n, "z": None, "c": n} for n in range(500)]
    expected = scorer.predict([shared | each for each in candidates])
    assert expected.std() > 0
    np.testing.assert_allclose(scorer.rank(shared, candidates), expected, atol=1e-6)


def test_the_models_rank_method_equals_its_forward(tmp_path):
    checkpoint = untrained(tmp_path, "dcn", multi_hot=False)
    export(tmp_path, checkpoint, Precisions(MIXED, "fp32"), "torchscript")
    model, rows = torch.jit.load(tmp_path / "export/model.pt"), synthetic_rows(checkpoint, 300)
    dense = torch.tensor(rows.dense)
    for own in ([], [1], [0, 3, 5], [4, 5, 6], [*range(7)]):
        ids = torch.tensor(rows.ids[[7] * 300])
        ids[:, own] = torch.tensor(rows.ids[:, own])
        ranked = model.rank(dense, ids, torch.tensor(own, dtype=torch.int64))
        torch.testing.assert_close(ranked, model(dense, ids), atol=1e-6, rtol=0)
