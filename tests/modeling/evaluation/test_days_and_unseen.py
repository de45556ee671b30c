"""The AUC within groups and days, when it applies, and the slices of rows with an unseen id."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score

from clickmill.config.features import HistoryConfig
from clickmill.core.events import Events
from clickmill.data.shards.row_sets import RowSet
from clickmill.metrics.counts import flatten
from clickmill.modeling.evaluation import unseen
from clickmill.modeling.evaluation.differences import Comparison
from clickmill.modeling.evaluation.meter import MetricSpec
from clickmill.modeling.features.encoder import load_encoder
from clickmill.operations.recipes import load_recipe
from clickmill.operations.result import describe_metrics, metric_fields
from clickmill.schema.rows import Rows
from clickmill.serving.from_checkpoint import evaluate_files
from clickmill.serving.predict import predict_files
from clickmill.storage.store import Manifests, Spec
from tests.pipeline import checkpoint_of, run_stages

ZONE = "Asia/Shanghai"
COLUMNS = ('data.categories=["user", "item"]', "data.group=user", "data.time=at")
PLAIN = load_recipe(settings=[*COLUMNS, f"data.timezone={ZONE}", "data.weight=w"])
WITH_PAST = PLAIN.changed("features", click_rates=["user"])


def draw(rows=4000, users=40, days=8):
    """Events in order of time. Clicks are pure chance, and users do not differ."""
    random = np.random.default_rng(0)
    seconds = np.sort(random.integers(days * 86_400, size=rows))
    return pd.DataFrame(
        {
            "at": pd.Timestamp("2026-03-01", tz=ZONE) + pd.to_timedelta(seconds, "s"),
            "user": random.integers(users, size=rows),
            "item": random.zipf(1.2, rows) % 3000,
            "label": random.integers(2, size=rows),
            "w": random.integers(1, 4, rows).astype(np.float32),
        }
    )


def rows_of(log):
    times = log["at"].dt.as_unit("us").astype("int64")
    extras = {"at": times, "group(user)": log["user"], "weight(w)": log["w"]}
    extras = {name: values.to_numpy() for name, values in extras.items()}
    return Rows(log["label"].to_numpy(), *np.empty((2, len(log), 0)), extras)


def nightly_rates(log):
    """Each user's click rate on earlier days. It cannot rank one day's rows well or badly."""
    day = log["at"].dt.date
    daily = log.groupby(["user", day])["label"].agg(["sum", "size"])
    before = daily.groupby("user").cumsum() - daily
    rates = (before["sum"] + 1) / (before["size"] + 2)
    return rates[[*zip(log["user"], day, strict=True)]].to_numpy(np.float32)


def test_the_auc_within_groups_and_days_matches_scikit_learn():
    log = draw(1000, 25, 4)
    log["score"] = np.random.default_rng(1).normal(0.4 + 0.1 * log["label"], 0.1).round(2)
    cells = [own for _, own in log.groupby(["user", log["at"].dt.date])]
    cells = [own for own in cells if own["label"].nunique() == 2]
    aucs = [roc_auc_score(own["label"], own["score"], sample_weight=own["w"]) for own in cells]
    found = MetricSpec(WITH_PAST.columns).metrics(rows_of(log), log["score"].to_numpy(np.float32))
    expected = np.average(aucs, weights=[own["w"].sum() for own in cells])
    assert (found["group_auc"], found["groups"]) == (pytest.approx(expected), 25)
    assert dict(flatten("test", found))["test_groups_by_day"] == 1
    assert "within groups and days" in describe_metrics(found)
    assert "AUC within groups and days" in metric_fields(found)


def test_a_nightly_history_is_not_punished():
    log = draw(8000, 400)
    plain, by_day = (
        MetricSpec(recipe.columns).metrics(rows_of(log), nightly_rates(log))
        for recipe in (PLAIN, WITH_PAST)
    )
    assert plain["group_auc"] < 0.42
    assert "groups_by_day" not in plain
    assert by_day["group_auc"] == pytest.approx(0.5)


@pytest.mark.parametrize("models", [(PLAIN, WITH_PAST), (WITH_PAST, PLAIN)])
def test_two_models_are_compared_by_day_if_either_has_histories(models):
    log, spec = draw(), MetricSpec(PLAIN.columns).between(*(each.columns for each in models))
    scores = np.full(len(log), 0.5, np.float32), nightly_rates(log)
    lines = {line["title"]: line for line in Comparison(spec, rows_of(log), scores).lines()}
    assert lines["AUC within groups and days"]["difference"] == pytest.approx(0)


def test_a_fresh_history_is_compared_with_none_within_instants():
    log = draw(8000, 100)
    log["at"] = log["at"].dt.floor("8h")
    history = HistoryConfig(of="item", by="user", fresh=True)
    fresh = PLAIN.changed("features", histories={"seen": history}).columns
    pages = log.groupby(["user", "at"])["label"].agg(["sum", "size"])
    before = pages.groupby("user").shift(fill_value=0)
    rates = ((before["sum"] + 1) / (before["size"] + 2))[[*zip(log.user, log["at"], strict=True)]]
    scores = np.full(len(log), 0.5, np.float32), rates.to_numpy(np.float32)

    def change(other, title):
        paired = Comparison(MetricSpec(fresh).between(other, fresh), rows_of(log), scores)
        return next(line["difference"] for line in paired.lines() if line["title"] == title)

    assert change(fresh, "AUC within groups and days") < -0.03
    assert change(WITH_PAST.columns, "AUC within groups and instants") == pytest.approx(0)


def listed(log, kind):
    """A list for each row: a kind of history of the user's clicks, or another list of items."""
    past, until_today, today, lists = {}, {}, None, []
    for day, user, item, label in zip(
        log["at"].dt.date, log.user, log.item, log.label, strict=True
    ):
        if day != today:
            until_today, today = dict(past), day
        choices = {"fresh": past.get(user, []), "nightly": until_today.get(user, [])}
        choices |= {"fixed": [user, user + 1], "similar items": [item + 1, item // 2, 1]}
        lists.append(choices[kind])
        if label:
            past[user] = [item, *past.get(user, [])][:10]
    return lists


@pytest.mark.parametrize("kind", ["fresh", "nightly", "fixed", "similar items"])
def test_a_history_in_the_log_is_told_from_other_lists(kind, tmp_path):
    log = draw(users=100)
    log.assign(items=listed(log, kind)).to_parquet(path := tmp_path / "log.parquet")
    settings = *COLUMNS, "data.lists={items=10}", "data.val_days=1", "data.test_days=3"
    outputs = run_stages(tmp_path, path, *settings, until="features")
    schema = Manifests.of(outputs).features.schema
    assert MetricSpec(schema).by_day == (kind in ("fresh", "nightly"))


@pytest.mark.long
def test_scored_files_are_grouped_as_the_runs_rows_were(tmp_path):
    log = draw(users=100)
    log = log.assign(items=listed(log, "nightly"))
    log.to_parquet(path := tmp_path / "log.parquet")
    settings = *COLUMNS, "data.lists={items=10}", "data.val_days=1", "data.test_days=3"
    outputs = run_stages(tmp_path / "store", path, *settings, f"data.timezone={ZONE}")
    log[log["at"].dt.day > 5].to_parquet(test := tmp_path / "test.parquet")
    log[log["at"].dt.day > 5].drop(columns="at").to_csv(undated := tmp_path / "undated.csv")

    def predicted(file):
        out = str(tmp_path / "scores.csv")
        return predict_files(outputs["export"].path, [str(file)], out, Events())["metrics"]

    evaluated = evaluate_files(checkpoint_of(outputs["train"]).folder, [str(test)], Events())
    for stage, found in (("export", predicted(test)), ("evaluate", evaluated)):
        assert found["groups_by_day"]
        assert found["group_auc"] == pytest.approx(outputs[stage].manifest["test"]["group_auc"])
    assert "groups_by_day" not in predicted(undated)


def test_unseen_rows_are_found_whatever_the_ranks_and_batches(tmp_path, monkeypatch):
    log = draw()
    log.assign(item=log["item"].astype("Int64").mask(log.index % 9 == 0)).to_csv(tmp_path / "a.csv")
    settings = COLUMNS[0], "features.min_count=2", "data.test_fraction=0.3"
    outputs = run_stages(tmp_path / "store", tmp_path / "a.csv", *settings, until="features")
    manifests, encoder = Manifests.of(outputs), load_encoder(outputs["features"].path)
    rows, scores = RowSet.of(manifests, "test"), torch.rand(1200, generator=torch.manual_seed(0))
    monkeypatch.setattr(unseen, "_ROWS_AT_ONCE", 100)
    counts = []
    for share in (rows.share(rank, 7) for rank in range(7)):
        spec = MetricSpec(rows.shards.schema)
        meter = unseen.UnseenMeter(["user", "item"], encoder, spec, rows, share)
        for batch in torch.cat([scores[slice(*share)], torch.zeros(150)]).split(64):
            meter.add(batch)
        counts.append(meter.counts())
    log = log[log.index % 9 > 0]
    seen, test = log.loc[:2399, "item"].value_counts(), log.loc[2800:]
    test = test[test["item"].map(seen).fillna(0) < 2]
    ((name, found),) = unseen.unseen_metrics(counts).items()
    assert (name, found["rows"]) == ("item", len(test))
    assert found["auc"] == pytest.approx(roc_auc_score(test["label"], scores[test.index - 2800]))

    recipe = load_recipe(settings=settings)
    spec = Spec("train", recipe, "", "", inputs={n: o.path for n, o in outputs.items()})
    assert unseen.sliced_columns(spec) == ["item", "user"]
    assert not unseen.sliced_columns(replace(spec, recipe=recipe.changed("features", ids="hash")))
