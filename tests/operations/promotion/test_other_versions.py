"""A log that is not Criteo's, from `clickmill init` to served scores."""

import csv
import json
import re
import runpy
import tomllib
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

from clickmill.core.errors import UserError
from clickmill.core.events import Events
from clickmill.serving.predict import predict_files
from tests.commands import User
from tests.data.shop import as_csv, shop_rows
from tests.http_server import probabilities, served
from tests.pipeline import run_stages

COLUMNS = ['data.categories=["都市", "shop.id"]', "data.lists.étiquettes=4", "data.label=clicked"]


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    """Of a model without any numbers."""
    folder = tmp_path_factory.mktemp("shop")
    shop_rows(10_000)[0].to_parquet(folder / "day")
    settings = [*COLUMNS, "data.id_column=request", "train.epochs=3", "launch.device=cpu"]
    return run_stages(folder / "store", folder / "day", *settings)["export"].path


def read_scores(path):
    with open(path, newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["request", "probability"]
    return [row[0] for row in rows], np.array([float(row[1]) for row in rows])


def test_files_and_frames_get_the_same_scores_from_the_list(export, tmp_path):
    frame, logits = shop_rows(2000, seed=1)
    frame.loc[0, "request"] = 'a, "b"\nc'
    (tmp_path / "text").write_text(as_csv(frame.drop(columns="clicked"), ";", sep="\t"))
    frame.to_parquet(tmp_path / "parquet")
    files, out = [str(tmp_path / "parquet"), str(tmp_path / "text")], str(tmp_path / "out")
    result = predict_files(export, files, out, Events(), ["data.list_separator=;"])
    assert (result["rows"], result["metrics"]["rows"]) == (4000, 2000)
    ids, scores = read_scores(out)
    assert ids == ['a, "b"\nc', *(f"'{request}" for request in frame["request"][1:])] * 2
    assert scores[:2000] == pytest.approx(scores[2000:], abs=1e-6)
    best = roc_auc_score(frame["clicked"], logits)
    assert roc_auc_score(frame["clicked"], scores[:2000]) > best - 0.03

    scorer = runpy.run_path(f"{export}/scoring.py")["Scorer"](export)
    mixed = frame.astype(object)
    mixed.loc[::2, "shop.id"] = [f"{shop:.0f}" for shop in frame["shop.id"][::2]]
    mixed.loc[::2, "étiquettes"] = frame["étiquettes"][::2].map("|".join)
    for table in (frame, mixed, pl.from_pandas(frame)):
        assert scorer.predict(table) == pytest.approx(scores[:2000], abs=1e-6)
    assert scorer.predict(frame[:0]).shape == (0,)

    with pytest.raises(UserError, match=r"text, column étiquettes: .*data\.list_separator"):
        predict_files(export, files, out, Events())
    with pytest.raises(UserError, match="takes only"):
        predict_files(export, files, out, Events(), ["train.epochs=2"])


@pytest.mark.long
def test_a_log_of_numbers_alone(tmp_path):
    frame, logits = shop_rows(5000)
    pd.DataFrame({"label": frame["clicked"], "x": logits}).to_csv(day := tmp_path / "day")
    export = run_stages(tmp_path / "store", day, 'data.numbers=["x"]', "train.epochs=3")["export"]
    result = predict_files(export.path, [str(day)], str(tmp_path / "out"), Events())
    assert result["metrics"]["auc"] > roc_auc_score(frame["clicked"], logits) - 0.02


@pytest.mark.long
def test_from_init_to_served_scores(tmp_path):
    user = User(tmp_path)
    (tmp_path / "shop.csv").write_text(as_csv(shop_rows(30_000)[0]) + "a bad row\n")
    printed = user.run("init", "shop.csv")
    assert re.search("seconds on page +left out +alone gives the label away", printed.stdout)
    assert "after the impression: seconds on page" in printed.stderr
    assert "exists already" in user.run("init", "shop.csv", status=2).stderr
    assert tomllib.loads((tmp_path / "recipe.toml").read_text())["data"]["lists"]
    result = user.json("run", "recipe.toml", "--set", "data.max_bad_rows=1")
    run_id = result["mlflow_run_id"]
    assert user.mlflow.get_run(run_id).data.metrics["data_rejected"] == 1
    assert "rejects.csv" in [artifact.path for artifact in user.mlflow.list_artifacts(run_id)]

    frame, logits = shop_rows(3000, seed=1)
    (tmp_path / "new.csv").write_text(as_csv(frame))
    user.run("predict", result["model_uri"], "new.csv", "--out", "scores.csv")
    with served(user, result["model_uri"]) as post:
        records = json.loads(frame.to_json(orient="records"))
        answers = probabilities(post(json={"dataframe_records": records}))
    assert answers == pytest.approx(read_scores(tmp_path / "scores.csv")[1], abs=1e-6)
    found, best = (roc_auc_score(frame["clicked"], scores) for scores in (answers, logits))
    print(f"AUC of the served scores {found:.4f}, of the true logits {best:.4f}")
    assert found > best - 0.02


def test_the_export_records_the_validation_rows_shares(export):
    frame = shop_rows(10_000)[0][8000:9000]
    with open(f"{export}/inputs.json", encoding="utf-8") as file:
        record = json.load(file)["validation"]
    assert record["rows"] == 1000
    missing = frame[["都市", "shop.id"]].isna().mean().to_dict()
    missing["étiquettes"] = np.mean(frame["étiquettes"].map(len) == 0)
    assert record["columns"] == {
        name: {"missing": pytest.approx(share), "unknown": 0} for name, share in missing.items()
    }


def test_skewed_columns_are_named_in_a_warning(export, tmp_path):
    def warned(frame):
        events, scorer = [], runpy.run_path(f"{export}/scoring.py")["Scorer"](export)
        frame.to_parquet(tmp_path / "in")
        predict_files(export, [str(tmp_path / "in")], str(tmp_path / "out"), Events(events.append))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            scorer.predict(frame)
        found = [event["message"] for event in events if event.get("level") == "warning"]
        assert found == [str(each.message) for each in caught]
        return re.findall(r"(\S+) (?:has|is missing in) \d+%", "".join(found))

    clean = shop_rows(300, seed=2)[0]
    skewed = clean.assign(**{"都市": None, "shop.id": clean["shop.id"].map("{:02.0f}".format)})
    skewed["shop.id"] = skewed["shop.id"].where(clean["shop.id"].notna())
    assert warned(clean) == warned(skewed[:50]) == []
    assert warned(skewed) == ["都市", "shop.id"]
