"""What each release stored must open, score, resume and warm-start in this one.

Never rewrite an archive: when a test here fails, the code needs a migration.
"""

import json
import re
from pathlib import Path

import httpx
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score

from clickmill.core.events import Events
from clickmill.data.shards.row_sets import RowSet
from clickmill.modeling.evaluation.trained import load_model
from clickmill.serving.from_checkpoint import evaluate_files
from clickmill.storage.store import Store
from tests.commands import User
from tests.pipeline import checkpoint_of, losses, messages, run_stages
from tests.releases.make import SETTINGS
from tests.releases.probe import serving
from tests.releases.surface import ARCHIVES, unpack


def test_there_is_a_release():
    assert ARCHIVES


@pytest.fixture(scope="module", params=ARCHIVES, ids=lambda path: path.name)
def stored(request, tmp_path_factory):
    """The user of an unpacked folder, and the outputs of its first run."""
    user = unpack(request.param, tmp_path_factory.mktemp("release"))
    store = Store(str(user.workdir / "stages"))
    stages = ("preprocess", "features", "train", "export")
    return user, {stage: next(store.outputs(stage)) for stage in stages}


def test_the_registered_model_scores_as_it_did(stored):
    user, _ = stored
    user.run("predict", "models:/criteo@champion", "day_1.gz", "--out", "again.csv")
    then, now = (np.loadtxt(user.folder / n, skiprows=1) for n in ("scores.csv", "again.csv"))
    assert len(then) == 500
    np.testing.assert_allclose(now, then, atol=1e-5)


def test_shards_checkpoint_and_every_export_open_and_agree(stored):
    _, outputs = stored
    rows = next(
        RowSet.open(outputs["preprocess"].path, outputs["features"].path, "val").batches(99)
    )
    inputs, folder = (torch.tensor(rows.dense), torch.tensor(rows.ids)), outputs["export"].path
    scores = torch.jit.load(f"{folder}/model.pt")(*inputs).numpy()
    assert scores.std() > 0.01
    np.testing.assert_allclose(
        load_model(checkpoint_of(outputs["train"]))(*inputs), scores, atol=2e-3
    )
    exported = torch.export.load(f"{folder}/model.pt2").module()
    np.testing.assert_allclose(exported(*inputs), scores, atol=1e-5)
    session = onnxruntime.InferenceSession(f"{folder}/model.onnx")
    (from_onnx,) = session.run(None, {"dense": rows.dense, "ids": rows.ids})
    np.testing.assert_allclose(from_onnx, scores, atol=1e-5)


@pytest.mark.parametrize("archive", ARCHIVES[1:], ids=lambda path: path.name)
def test_the_data_checks_know_a_champion_s_day_that_has_missing_numbers(archive, tmp_path):
    user = unpack(archive, tmp_path)
    result = user.json("run", "recipe.toml")
    profile = user.mlflow.download_artifacts(result["mlflow_run_id"], "data_profile.json")
    (day,) = json.loads(Path(profile).read_text())["days"]
    assert day["verdict"] == "known to the champion"


def test_the_stopped_training_resumes(stored):
    user, _ = stored
    second = ("--set", "seed=1", "--set", "train.epochs=8", "--until", "train")
    result = user.json("run", "recipe.toml", *second)
    start = result["stages"]["train"]["resumed_from_step"]
    then, now = np.loadtxt(user.folder / "losses.txt"), losses(result["stages"]["train"]["path"])
    assert 0 < start < len(then) == len(now)
    following = [now[step + 1] for step in range(start, len(then))][:20]
    np.testing.assert_allclose(following, then[start:][:20], atol=1e-4)


def test_a_stopped_training_s_checkpoint_resumes_in_another_work_folder(stored, tmp_path):
    user, _ = stored
    indexes = sorted(user.workdir.glob("stages/train/*/*/checkpoints/*/checkpoint.json"))
    # The release's own second training: it has another seed, and lacks later settings.
    recipes = {path.parent: json.loads(path.read_text())["recipe"] for path in indexes}
    folder = next(f for f, r in recipes.items() if r["seed"] == 1 and "experts" not in r["model"])
    second = (user.folder / "day_0.gz", *SETTINGS, "seed=1", "train.epochs=8")
    trained = run_stages(tmp_path, *second, f"train.resume_from={folder}", until="train")["train"]
    start, now = trained.manifest["resumed_from_step"], losses(trained.path)
    assert folder.name == f"step-{start}"
    following = [now[step] for step in range(start + 1, start + 21)]
    then = np.loadtxt(user.folder / "losses.txt")
    np.testing.assert_allclose(following, then[start:][:20], atol=1e-4)


def test_the_champion_s_checkpoint_evaluates(stored):
    user, outputs = stored
    measured = evaluate_files(
        checkpoint_of(outputs["train"]).folder, [str(user.folder / "day_1.gz")], Events(), []
    )
    labels = pd.read_csv(user.folder / "day_1.gz", sep="\t", header=None)[0]
    then = np.loadtxt(user.folder / "scores.csv", skiprows=1)
    assert measured["auc"] == pytest.approx(roc_auc_score(labels, then), abs=2e-3)


def test_the_champion_gives_a_warm_start(stored):
    user, _ = stored
    warm = ("--data", "day_*.gz", "--set", "train.warm_start=models:/criteo@champion")
    trained = user.json("run", "recipe.toml", *warm, "--until", "train")["stages"]["train"]["path"]
    assert any("Starting from the weights" in message for message in messages(trained))
    # Of 2,500 training rows, the champion has learnt 2,000.
    assert len(losses(trained)) == 10


@pytest.fixture(params=ARCHIVES[1:], ids=lambda path: path.name)
def feed(request, tmp_path):
    """The user of the nightly ranking model. Its third version was held back."""
    return User(unpack(request.param, tmp_path).folder / "feed")


def test_the_server_starts_from_its_copy_and_scores_every_label_as_it_did(feed):
    then = pd.read_csv(feed.folder / "scores.csv")
    (feed.workdir / "mlflow.db").unlink()
    with serving("models:/feed@champion", cwd=feed.folder, env=feed.env) as address:
        answer = httpx.post(
            f"{address}/invocations",
            content=(feed.folder / "day_4.parquet").read_bytes(),
            headers={"Content-Type": "application/vnd.apache.parquet"},
        ).json()
    assert (answer["version"], then.shape) == (2, (500, 3))
    np.testing.assert_allclose(pd.DataFrame(answer["predictions"])[then.columns], then, atol=1e-5)


def test_a_rollback_gives_the_stored_pages_today_s_state(feed):
    assert "out of date" not in feed.run("rollback", "feed", "--reason", "slow").stderr
    for number, state in enumerate(("Champion again", "Rolled back", "Challenger since"), 1):
        version = feed.mlflow.get_model_version("feed", str(number))
        report = Path(feed.mlflow.download_artifacts(version.run_id, "report.html")).read_text()
        assert re.match(rf"(?s){state}.*Open the report.*9,000 read", version.description)
        assert f"Version {number} today.</b> {state}" in report
        assert ("Ignore the logistic regression" in report) == (number > 1)


def test_a_backfill_s_finished_days_are_found(feed):
    days = ("--from", "2021-03-01", "--to", "2021-03-02")
    nights = feed.json("backfill", "recipe.toml", *days, "--promote")["days"]
    found = [(night["version"], night["passed"], night["reused"]) for night in nights]
    assert found == [(1, 1, True), (2, 2, True)]


def test_a_champion_that_caught_up_is_compared_with_as_it_was_before(feed):
    recipe = (feed.folder / "recipe.toml").read_text()
    (feed.folder / "cold.toml").write_text(re.sub(r"(?m)^warm_start = .*\n", "", recipe))
    result = feed.json("run", "cold.toml", "--data", "day_[12].parquet", "--promote")
    assert "as it was before its catch-up" in result["decision"]


def test_the_next_night_learns_what_the_champion_lacks_and_extends_its_series(feed):
    result = feed.json("run", "recipe.toml", "--data", "day_*.parquet")
    assert sum(result["rows"][split] for split in ("train", "val", "test")) == 3000 + 500
    assert result["model_uri"] == "models:/feed/4"
    profile = feed.mlflow.download_artifacts(result["mlflow_run_id"], "data_profile.json")
    verdicts = [day["verdict"] for day in json.loads(Path(profile).read_text())["days"]]
    assert verdicts[:2] == ["known to the champion"] * 2
    series = feed.mlflow.download_artifacts(result["mlflow_run_id"], "champion.json")
    points = json.loads(Path(series).read_text())["points"]
    assert [point["day"] for point in points][-2:] == ["2021-03-03", "2021-03-04"]
