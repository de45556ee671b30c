"""The public contract of run, predict, runs, show and fetch, through the real command."""

import json
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import clickmill
from clickmill.data.sources.synthetic import write_criteo
from clickmill.schema.columns import CRITEO
from tests.commands import User, reused
from tests.http_server import probabilities, served
from tests.pipeline import overall
from tests.servers import Up

STAGES = ["preprocess", "features", "train", "evaluate", "quantize", "export", "register"]
RUN = ("run", "--data", "my logs/day_0.tsv")

SCORE_WITHOUT_CLICKMILL = """
import sys
for name in ("clickmill", "tasks", "flows", "torchrec", "fbgemm_gpu", "prefect"):
    sys.modules[name] = None
import mlflow, numpy as np, pandas as pd, torch

numbers, ids = [f"I{i}" for i in range(1, 14)], [f"C{i}" for i in range(1, 27)]
rows = pd.read_csv(
    "my logs/day_0.tsv", sep="\\t", names=["label", *numbers, *ids], dtype=dict.fromkeys(ids, str)
)
assert "int64" in set(map(str, rows[numbers].dtypes))
dense = torch.tensor(rows[numbers].to_numpy(np.float32))
raw = torch.tensor(rows[ids].map(lambda x: int(x, 16) if isinstance(x, str) else -1).to_numpy())
bare = torch.jit.load(sys.argv[1] + "/model.pt")(dense, raw).detach()

mlflow.set_tracking_uri("sqlite:///.clickmill/mlflow.db")
model = mlflow.pyfunc.load_model("models:/criteo@champion")
assert model.metadata.signature.inputs.input_names() == numbers + ids
one = model.predict(rows[7:8])["probability"]
np.savez("scores.npz", bare=bare, pyfunc=model.predict(rows)["probability"], one=one)
"""


@pytest.fixture(scope="module")
def user(tmp_path_factory: pytest.TempPathFactory, clicks: Path) -> User:
    user = User(tmp_path_factory.mktemp("user"))
    (user.folder / "my logs").mkdir()
    shutil.copy(clicks, user.folder / RUN[-1])
    return user


@pytest.fixture(scope="module")
def first(user: User, prefect: Up) -> dict:
    """This run starts its own Prefect server. The later ones are spared that."""
    result = user.json(*RUN)
    user.settings["PREFECT_API_URL"] = f"{prefect.address('Prefect')}/api"
    user.settings["PREFECT_HOME"] = str(user.workdir / "prefect")
    return result


def test_first_run_registers_a_champion_and_records_everything(user: User, first: dict) -> None:
    assert list(first["stages"]) == STAGES
    assert reused(first) == []
    assert all(Path(stage["path"]).is_dir() for stage in first["stages"].values())
    assert (first["model_uri"], first["promoted"]) == ("models:/criteo/1", True)
    rows = first["rows"]
    assert rows["read"] == rows["train"] + rows["val"] + rows["test"] == 20_000
    assert first["stages"]["train"]["resumed_from_step"] == 0

    client, run_id = user.mlflow, first["mlflow_run_id"]
    run = client.get_run(run_id)
    assert run.info.status == "FINISHED"
    assert run.data.params["model.kind"] == "dcn"
    assert run.data.metrics["test_auc"] == first["test"]["auc"]
    assert len(client.get_metric_history(run_id, "train_loss")) > 1
    listed = {entry.path for entry in client.list_artifacts(run_id)}
    assert listed == {
        "checkpoint",
        "export",
        "data_profile.json",
        "findings.json",
        "importance.json",
        "lineage.json",
        "recipe.toml",
        "report.html",
    }
    assert client.get_model_version_by_alias("criteo", "champion").run_id == run_id
    ours = {"tasks.py", "flows", "components.py", "uvicorn.py", "my logs", ".clickmill"}
    assert {path.name for path in user.folder.iterdir()} == ours


def test_rows_with_unseen_ids_are_measured_in_mlflow_and_the_report(
    user: User, first: dict
) -> None:
    column, own = next(iter(first["test"]["unseen"].items()))
    logged = user.mlflow.get_run(first["mlflow_run_id"]).data.metrics
    assert logged[f"test_unseen.{column}.rows"] == own["rows"] < first["test"]["rows"]
    assert f"Test, unseen {column}" in Path(first["report"]).read_text()


def test_predict_bare_torch_and_mlflow_give_the_same_scores(user: User, first: dict) -> None:
    export = first["stages"]["export"]["path"]
    script = [sys.executable, "-P", "-c", SCORE_WITHOUT_CLICKMILL, export]
    subprocess.run(script, cwd=user.folder, check=True)
    scores = np.load(user.folder / "scores.npz")

    user.run("predict", "models:/criteo@champion", RUN[-1], "--out", "scores.csv")
    header, *lines = (user.folder / "scores.csv").read_text().splitlines()
    predicted = np.array(lines, np.float32)

    assert header == "probability"
    np.testing.assert_allclose(predicted, scores["bare"], atol=1e-6)
    np.testing.assert_allclose(predicted, scores["pyfunc"], atol=1e-6)
    np.testing.assert_allclose(predicted[7:8], scores["one"], atol=1e-6)
    labels = [int(line[0]) for line in (user.folder / RUN[-1]).read_text().splitlines()]
    test = slice(-first["rows"]["test"], None)
    auc = roc_auc_score(labels[test], predicted[test])
    assert auc == pytest.approx(first["exported_test"]["auc"], abs=1e-5)


def test_the_served_model_takes_nulls_and_names_a_bad_column(user: User, first: dict) -> None:
    text = dict.fromkeys(CRITEO.sparse, str)
    frame = pd.read_csv(user.folder / RUN[-1], sep="\t", names=CRITEO.names, dtype=text)[:50]
    frame.loc[0] = None
    frame.loc[1:, "C1"] = "00123456"
    rows = json.loads(frame.to_json(orient="records"))
    expected = clickmill.load("models:/criteo@champion", workdir=user.workdir).predict(frame)

    with served(user, "models:/criteo@champion") as post:
        for request in (
            {"json": {"dataframe_records": rows}},
            {"json": {"dataframe_split": json.loads(frame.to_json(orient="split"))}},
            {"json": {"inputs": rows}},
            {
                "data": frame.to_parquet(),
                "headers": {"Content-Type": "application/vnd.apache.parquet"},
            },
        ):
            assert probabilities(post(**request)) == pytest.approx(expected, abs=1e-6)
        alone = probabilities(post(json={"dataframe_records": rows[:1]}))
        assert alone == pytest.approx(expected[:1], abs=1e-6)
        without = {name: value for name, value in rows[1].items() if name != "C7"}
        for row, cause in (
            (without, "missing inputs ['C7']"),
            (rows[1] | {"I3": "many"}, "Column I3"),
            (rows[1] | {"I4": [1, 2]}, "Column I4"),
            (rows[1] | {"C5": {"id": 1}}, "Column C5"),
            (rows[1] | {"C6": 123456}, "Column C6"),
        ):
            reply = post(json={"dataframe_records": [row]})
            assert reply.status_code == 400
            assert cause in reply.json()["message"]

    (requirements,) = user.workdir.glob(
        f"mlartifacts/*/{first['mlflow_run_id']}/**/requirements.txt"
    )
    packages = {line.partition("=")[0] for line in requirements.read_text().split()}
    assert packages == {"mlflow", "numpy", "pandas", "pyarrow", "torch"}


@pytest.mark.long
def test_a_version_s_checkpoint_is_evaluated_and_exported_again(user: User, first: dict) -> None:
    lines = (user.folder / RUN[-1]).read_text().splitlines(keepends=True)
    (user.folder / "my logs" / "test.tsv").write_text("".join(lines[-first["rows"]["test"] :]))

    measured = user.json("evaluate", "models:/criteo@champion", "my logs/test.tsv")
    uri, half = f"runs:/{first['mlflow_run_id']}/checkpoint", "quantize.precision=fp16"
    exported = user.json("export", uri, "--out", "half", "--set", half)

    assert measured["metrics"] == pytest.approx(overall(first["test"]), abs=1e-5)
    assert exported["quantized"]["table_bytes"] * 2 == first["quantized"]["fp32_table_bytes"]
    assert (user.folder / "half" / "model.pt").stat().st_size == exported["model_bytes"]
    assert "exists already" in user.run("export", uri, "--out", "half", status=2).stderr


def test_running_again_reuses_everything_and_links_to_the_files(user: User, first: dict) -> None:
    again = replace(user, settings={"PYTHONPROFILEIMPORTTIME": "1"}).json(*RUN)

    log = max((user.workdir / "logs").glob("2*.log")).read_text()
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert imported & {"prefect", "torch", "torchx", "numba", "matplotlib"} == {"prefect"}
    assert reused(again) == STAGES
    assert (again["model_uri"], again["promoted"]) == (first["model_uri"], False)
    assert again["exported_test"] == first["exported_test"]
    client, run_id = user.mlflow, again["mlflow_run_id"]
    assert len(client.search_model_versions("name = 'criteo'")) == 1
    assert "export" not in {entry.path for entry in client.list_artifacts(run_id)}
    curves = [client.get_metric_history(r["mlflow_run_id"], "train_loss") for r in (first, again)]
    assert [point.value for point in curves[0]] == [point.value for point in curves[1]]
    shown = user.json("show", run_id)
    assert shown["artifacts"]["export"] == f"runs:/{first['mlflow_run_id']}/export"


@pytest.mark.long
def test_changing_quantize_redoes_only_what_follows(user: User, first: dict) -> None:
    done = user.run(*RUN, "--set", "quantize.precision=fp16")

    assert [line.split()[0] for line in done.stderr.splitlines() if "reused" in line] == STAGES[:4]
    assert "models:/criteo/2 (not considered for champion" in done.stdout
    assert "clickmill predict models:/criteo/2 'my logs/day_0.tsv'" in done.stdout
    assert user.mlflow.get_registered_model("criteo").aliases == {"champion": 1}


def test_a_bad_row_is_not_retried_and_fails_the_mlflow_run(user: User, first: dict) -> None:
    bad = user.folder / "my logs" / "[red]bad.tsv"
    write_criteo(bad, 10)
    bad.write_bytes(bad.read_bytes() + b"maybe" + b"\t" * 39 + b"\n")

    done = user.run("run", "--data", bad, "--json", status=2)

    assert done.stdout == ""
    assert "[red]bad.tsv, line 11" in done.stderr
    latest = user.json("runs", "criteo", "--limit", 1)["runs"][0]
    assert latest["status"] == "FAILED"
    assert "line 11" in latest["error"]
    assert "Retry 1/" not in max((user.workdir / "logs").glob("2*.log")).read_text()


def test_show_and_fetch_give_a_version_s_lineage(user: User, first: dict, tmp_path: Path) -> None:
    shown = user.json("show", "criteo")
    user.run("fetch", "criteo/1", "recipe", "--out", tmp_path)

    assert (shown["version"], shown["aliases"]) == (1, ["champion"])
    assert [(Path(file["path"]).name, file["rows"]) for file in shown["files"]] == [
        ("day_0.tsv", 20_000)
    ]
    assert {"clickmill", "torch", "torchrec"} <= set(shown["packages"])
    assert shown["moves"][0]["reason"] == "it is the first version"
    assert tomllib.loads((tmp_path / "recipe.toml").read_text()) == shown["recipe"]


@pytest.mark.long
def test_plan_lists_the_tables_without_training(user: User, first: dict) -> None:
    plan = user.json("plan", *RUN[1:], "--set", "launch.procs_per_node=2")

    assert "C26" in json.dumps(plan)
    assert len(list((user.workdir / "stages" / "train").iterdir())) == 1


def test_changing_a_file_redoes_preprocessing(
    user: User, first: dict, run_flow: Callable[..., dict]
) -> None:
    path = user.folder / RUN[-1]
    original = path.read_bytes()
    try:
        path.write_bytes((b"1" if original.startswith(b"0") else b"0") + original[1:])
        changed = run_flow(path, until="features")
    finally:
        path.write_bytes(original)

    assert list(changed["stages"]) == STAGES[:2]
    assert reused(changed) == []
    assert abs(changed["rows"]["clicks"] - first["rows"]["clicks"]) == 1
    assert changed["model_uri"] is None


def test_redo_forces_a_stage_and_those_after_it(
    user: User, first: dict, run_flow: Callable[..., dict]
) -> None:
    assert reused(run_flow(user.folder / RUN[-1], redo="quantize")) == STAGES[:4]
