"""The report and the lineage of a chain of warm starts."""

import html
import json
import re
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import KBinsDiscretizer, OneHotEncoder

from clickmill.modeling.evaluation import baseline
from clickmill.operations.registry import artifacts, lineage, references
from clickmill.operations.report import rivals
from tests.commands import User
from tests.flows.in_process import flows_of
from tests.nights import CHAIN, deliver, leaking, name_of, shop_day

IDS, NUMBERS = ["user", "item", "city"], ["price", "rank"]
SETTINGS = (
    *("data.label=event", 'data.positive=["click"]', f"data.numbers={NUMBERS}"),
    *(f"data.categories={IDS}", *CHAIN, "schedule.min_champion_auc=0.95"),
    *("promotion.max_auc_loss=0.1", "promotion.min_rows=100"),
)
ROWS = 3000


def text_of(result):
    page = re.sub(r"<style>.*?</style>", "", Path(result["report"]).read_text(), flags=re.DOTALL)
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", page)).split())


def with_few_test_rows():
    """Gives these small nights a baseline."""
    return patch.object(rivals, "_LEAST_WARM_TEST_ROWS", 0)


def shown(user, result):
    target = references.resolve(user.mlflow, result["model_uri"])
    return lineage.describe(user.mlflow, target)


@pytest.fixture(scope="module")
def chain(prefect, tmp_path_factory):
    """Three nights: six days from scratch, a seventh, and a small eighth with a window of two."""
    user = User(tmp_path_factory.mktemp("chain"))
    logs, days = user.folder / "logs", [shop_day(day, ROWS) for day in range(7)]
    for day in range(6):
        deliver(logs, day, days[day])
    with flows_of(user, prefect) as run, with_few_test_rows():
        first = run(logs, *SETTINGS, promote=True)
        deliver(logs, 6, days[6])
        warm = run(logs, *SETTINGS, promote=True)
        deliver(logs, 7, shop_day(7, ROWS * 3 // 4))
        windowed = run(logs, *SETTINGS, "data.last_days=2", promote=True)
    return user, pd.concat(days), (first, warm, windowed)


def test_a_warm_night_s_baseline_is_scikit_learn_s_on_all_the_learnt_rows(chain):
    user, rows, (_, warm, _) = chain
    learnt = len(rows) - warm["rows"]["val"] - warm["rows"]["test"]
    assert warm["rows"]["train"] < learnt / 6
    train, test = rows[:learnt], rows[-warm["rows"]["test"] :]
    inputs = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), IDS), (KBinsDiscretizer(8), NUMBERS)
    )
    model = make_pipeline(inputs, LogisticRegression(C=0.3, max_iter=300))
    model.fit(train, train.event == "click")
    expected = roc_auc_score(test.event == "click", model.decision_function(test))
    metrics = shown(user, warm)["metrics"]
    assert metrics["baseline_train_rows"] == learnt
    assert metrics["baseline_test_auc"] == pytest.approx(expected, abs=0.01)
    assert f"against {metrics['baseline_test_auc']:.4f}" in text_of(warm)
    assert f"Both learnt the same {learnt:,} rows" in text_of(warm)


def test_there_is_no_baseline_once_learnt_files_have_left_the_window(chain):
    user, _, (*_, windowed) = chain
    assert not [key for key in shown(user, windowed)["metrics"] if "baseline" in key]
    why = "No comparison: this model has also learnt 6 earlier file(s)"
    assert f"Against logistic regression. {why}" in text_of(windowed)


def test_the_lineage_has_the_whole_chain_s_files_and_the_parent(chain):
    user, _, (first, warm, windowed) = chain
    assert shown(user, first)["parent"] is None
    record = shown(user, windowed)
    assert [(Path(f["path"]).stem, f["rows"], f["read"], f["learnt"]) for f in record["files"]] == [
        (name_of(day), ROWS if day < 7 else ROWS * 3 // 4, day >= 6, True) for day in range(8)
    ]
    assert record["parent"]["version"] == 2
    assert record["parent"]["mlflow_run_id"] == warm["mlflow_run_id"]
    text = text_of(windowed)
    assert "A warm start from version 2 of criteo. The model has learnt rows of 8 file(s)" in text
    assert f"Files: adds {name_of(7)}.parquet. Packages" in text


def test_a_stored_lineage_without_its_chain_gets_it_from_the_checkpoint(chain):
    user, _, (*_, windowed) = chain
    client, run_id = user.mlflow, windowed["mlflow_run_id"]
    whole = artifacts.read_record(client, run_id, lineage.LINEAGE)
    keys = ("path", "digest", "bytes", "modified", "rows")
    files = [{key: file[key] for key in keys} for file in whole["files"][6:]]
    stored = {"files": files, "stages": whole["stages"], "packages": whole["packages"]}
    client.log_text(run_id, json.dumps({"format_version": 1, **stored}), lineage.LINEAGE)
    try:
        record = shown(user, windowed)
    finally:
        artifacts.write_record(client, run_id, lineage.LINEAGE, whole)
    assert [f["digest"] for f in record["files"]] == [f["digest"] for f in whole["files"]]
    assert record["parent"] == whole["parent"]


def test_the_report_shows_every_finding_the_small_day_and_the_champion_s_days(chain):
    _, _, (first, _, windowed) = chain
    text = text_of(windowed)
    assert "degraded" in [finding["subject"] for finding in windowed["findings"]]
    for finding in windowed["findings"]:
        assert " ".join(finding["message"].split()) in text
    small = f"Data. {name_of(7)}.parquet has 2,250 rows, 25% fewer than the usual 3,000."
    assert small in text
    assert "passed the checks" not in text
    assert "5 of 6 days passed the checks" in text_of(first)
    assert "Version 2 was the champion when this run began" in text
    assert f"{name_of(6)[5:]} v1 {name_of(7)[5:]} v2" in text
    assert f"day and version, {name_of(6)} to {name_of(7)}" in text
    assert "last weeks" not in text_of(first)


@pytest.mark.long
@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ("train.keep_negatives=0.5", "this model's ancestors had another train.keep_negatives"),
        ("train.max_steps_per_epoch=1", "this model did not finish an epoch"),
        ("seed=1", "it is fitted on at most 10,000 rows, and this model learnt 24,750"),
    ],
)
def test_there_is_no_baseline_on_other_rows(chain, prefect, monkeypatch, settings, why):
    user = chain[0]
    monkeypatch.setattr(baseline, "_MOST_INPUTS", 100_000)
    deliver(user.folder / "logs", 8, shop_day(8, ROWS))
    with flows_of(user, prefect) as run, with_few_test_rows():
        result = run(user.folder / "logs", *SETTINGS, settings, until="evaluate")
    assert f"Against logistic regression. No comparison: {why}" in text_of(result)
    assert "baseline_test_auc" not in user.mlflow.get_run(result["mlflow_run_id"]).data.metrics


def test_a_warm_night_with_few_test_rows_has_no_baseline(chain, prefect):
    user = chain[0]
    deliver(user.folder / "logs", 8, shop_day(8, ROWS))
    with flows_of(user, prefect) as run:
        result = run(user.folder / "logs", *SETTINGS, until="evaluate")
    why = f"a warm start needs 2,000 test rows for it, and has {result['rows']['test']}"
    assert f"Against logistic regression. No comparison: {why}" in text_of(result)
    assert "baseline_test_auc" not in user.mlflow.get_run(result["mlflow_run_id"]).data.metrics


def test_a_leak_gets_no_verdict_against_the_champion(chain, prefect):
    user = chain[0]
    deliver(user.folder / "logs", 8, leaking(shop_day(8, ROWS)))
    with flows_of(user, prefect) as run, with_few_test_rows():
        text = text_of(run(user.folder / "logs", *SETTINGS, until="evaluate"))
    assert text.count("No verdict, as the rows are in doubt (leak).") == 2
    assert "This model is" not in text
    assert "See the findings above: leak." in text
