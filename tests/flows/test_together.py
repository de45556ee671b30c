"""Runs beside other runs, workers and servers that come and go."""

import json
import signal
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import pytest

from clickmill.storage.event_log import EventReader
from tests.commands import User, eventually, finish, reused
from tests.servers import QUIET, alive, descendants, free_port, stock_mlflow, stopped_after, up


@pytest.mark.long
def test_two_first_runs_at_the_same_moment_share_databases_and_one_training(
    tmp_path: Path, clicks: Path
) -> None:
    user = User(tmp_path, migrated=False)
    both = [user.start("run", "--data", clicks, "--json") for _ in range(2)]
    results = [json.loads(finish(process).stdout) for process in both]

    assert sorted("train" in reused(result) for result in results) == [False, True]
    assert len(list(user.workdir.glob("stages/train/*/*/jobs/*"))) == 1
    assert {result["model_uri"] for result in results} == {"models:/criteo/1"}
    assert sorted(result["promoted"] for result in results) == [False, True]
    assert [run.info.status for run in user.mlflow.search_runs(["1"])] == ["FINISHED"] * 2
    assert len(list(user.workdir.glob("mlartifacts/**/model.pt"))) == 1


@pytest.mark.long
def test_a_deployment_runs_on_a_process_worker(user: User, clicks: Path) -> None:
    (user.folder / "pooled.toml").write_text(f'name = "pooled"\ndata.paths = ["{clicks}"]\n')
    with up(User(user.folder / "server")) as servers:
        user.settings["PREFECT_API_URL"] = f"{servers.address('Prefect')}/api"
        user.settings["PREFECT_HOME"] = str(user.folder / "prefect-home")
        missing = user.run("deploy", "pooled.toml", "--pool", "cpus", status=2)
        assert "There is no work pool 'cpus'" in missing.stderr

        owner = User(user.folder / "worker", user.settings | QUIET)
        (owner.folder / "uvicorn.py").unlink()
        start = ("worker", "start", "--pool", "cpus", "--type", "process")
        silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with stopped_after(owner.start(*start, program="prefect", **silent)):
            eventually(lambda: servers.api("work_pools/filter", {}))
            deployed = user.json("deploy", "pooled.toml", "--pool", "cpus")
            created = servers.api(f"deployments/{deployed['id']}/create_flow_run", {})
            ended = servers.ended(created["id"])

        assert ended["state_name"] == "Completed", servers.logs(created["id"])
        assert ended["work_pool_name"] == "cpus"
    shown = user.json("show", "pooled")
    assert (shown["trigger"], shown["version"]) == ("deployment", 1)
    assert shown["flow_run_url"] == f"{servers.address('Prefect')}/v2/runs/flow-run/{ended['id']}"


@pytest.mark.long
@pytest.mark.parametrize("epochs", [3, 40], ids=["training ends first", "outage ends first"])
def test_an_mlflow_outage_loses_no_metric(user: User, clicks: Path, epochs: int) -> None:
    port = free_port()
    user.settings["MLFLOW_TRACKING_URI"] = f"http://127.0.0.1:{port}"
    settings = ("--set", f"train.epochs={epochs}", "--set", "train.batch_size=128")

    def live_losses() -> bool:
        runs = user.mlflow.search_runs(["1"])
        return bool(runs) and "train_loss" in runs[0].data.metrics

    with stock_mlflow(user, port) as server:
        process = user.start("run", "--data", clicks, *settings, "--json")
        eventually(user.workers)
        eventually(live_losses)
        for member in descendants(server):
            member.kill()
        server.kill()
        went_away = time.time()
    assert user.workers()
    (log,) = (user.workdir / "logs").glob("2*.log")
    eventually(lambda: "Could not report in the background" in log.read_text())
    if epochs == 3:
        eventually(lambda: not user.workers())

    with stock_mlflow(user, port):
        result = json.loads(finish(process).stdout)
        events = EventReader(result["stages"]["train"]["path"]).poll()
        events = [event for event in events if event["kind"] == "metrics"]
        assert events[0]["time"] < went_away < events[-1]["time"]
        for name in {name for event in events for name in event["values"]}:
            written = [(e["step"], e["values"][name]) for e in events if name in e["values"]]
            logged = user.mlflow.get_metric_history(result["mlflow_run_id"], name)
            assert sorted((point.step, point.value) for point in logged) == sorted(written)
        assert user.mlflow.get_run(result["mlflow_run_id"]).info.status == "FINISHED"
        user.run("predict", result["model_uri"], clicks, "--out", "scores.csv")


@pytest.mark.long
def test_an_interrupted_run_resumes_from_mlflow_in_an_empty_folder(
    user: User, clicks: Path
) -> None:
    port = free_port()
    user.settings["MLFLOW_TRACKING_URI"] = f"http://127.0.0.1:{port}"
    run = ["run", "--data", clicks, "--until", "train"]
    # A checkpoint must outlast its upload, and the next one replaces it.
    for setting in ("epochs=40", "batch_size=128", "checkpoint_every=1000"):
        run += ["--set", f"train.{setting}"]

    with stock_mlflow(user, port):
        process = user.start(*run)
        eventually(lambda: list(user.folder.glob("mlflow/**/resume/*/checkpoint.json")), every=0.1)
        process.send_signal(signal.SIGINT)
        assert "Interrupted" in finish(process, status=1).stderr
        assert user.workers() == []
        (killed,) = user.json("runs")["runs"]
        assert killed["status"] == "KILLED"
        uri = user.json("show", killed["mlflow_run_id"])["artifacts"]["resume"]

        result = user.json(*run, "--set", f"train.resume_from={uri}", "--workdir", "empty")

    assert result["stages"]["train"]["resumed_from_step"] == int(uri.rpartition("-")[2]) > 0


@pytest.mark.long
def test_passwords_guard_both_servers_and_sigkill_leaves_none(user: User) -> None:
    user.settings["PREFECT_SERVER_API_AUTH_STRING"] = "me:one"
    user.settings.update(MLFLOW_TRACKING_USERNAME="me", MLFLOW_TRACKING_PASSWORD="two")

    with up(user) as servers:
        for url, password in (
            (f"{servers.address('Prefect')}/api/flows/filter", "one"),
            (f"{servers.address('MLflow')}/api/2.0/mlflow/experiments/search", "two"),
        ):
            body = {"max_results": 1} if password == "two" else {}
            tries = (None, ("me", "wrong"), ("me", password))
            codes = [
                httpx.post(url, json=body, auth=auth, timeout=60).status_code for auth in tries
            ]
            assert codes == [401, 401, 200]
        assert (
            "is serving" in user.run("up", "--prefect-port", 0, "--mlflow-port", 0, status=2).stderr
        )

        family = descendants(servers.process)
        assert len(family) >= 2
        servers.process.kill()
        eventually(lambda: not alive(family), seconds=60)


@pytest.mark.long
def test_the_documented_automation_notifies_of_a_failure(user: User) -> None:
    received = []

    class Webhook(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    manual = (Path(__file__).parents[2] / "docs" / "operations.md").read_text()
    script = manual.split("```python\n")[1].split("```")[0]
    (user.folder / "rows.tsv").write_text("no rows\n")
    with up(user) as servers, ThreadingHTTPServer(("127.0.0.1", 0), Webhook) as webhook:
        threading.Thread(target=webhook.serve_forever, daemon=True).start()
        settings = {
            "PREFECT_API_URL": f"{servers.address('Prefect')}/api",
            "PREFECT_HOME": str(user.folder / "prefect-home"),
            "WEBHOOK_URL": f"http://127.0.0.1:{webhook.server_port}/hook",
        }
        finish(User(user.folder, QUIET | settings).start("-c", script, program="python"))

        user.run("run", "--data", "rows.tsv", status=2)

        eventually(lambda: received, seconds=120)
        webhook.shutdown()
    assert received[0]["text"].startswith("clickmill.run.failed (criteo): ")
    assert "rows.tsv" in received[0]["text"]
