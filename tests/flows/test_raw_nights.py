"""Raw events through the real flows: a growing log, side tables, histories and warm starts."""

import json
from datetime import date
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch

from clickmill import storage
from clickmill.core.events import Events
from clickmill.data.shards.blocks import Shards, to_rows
from clickmill.modeling.checkpoints.tensors import Checkpoint
from clickmill.operations.experiments.compare import compare
from clickmill.operations.recipes import load_recipe
from clickmill.operations.registry import lineage, series
from clickmill.storage.store import Manifests
from clickmill.storage.workspace import Workspace
from flows.backfill import backfill
from flows.sweep import sweep
from tests.flows.in_process import as_scheduled
from tests.pipeline import weights
from tests.raw_feed import HISTORY, RATES, Feed, day_name
from tests.servers import up
from tests.storage.test_s3 import moto

pytestmark = pytest.mark.long
CHAIN = (
    *("name=feed", "train.warm_start=models:/feed@champion", "train.catch_up=true"),
    *("schedule.quiet_minutes=0", "promotion.min_rows=500"),
)
RANKING = ("data.position=slot", "data.where={user='!= u7'}", "data.group=user")


@pytest.fixture
def feed(user):
    feed = Feed(user.folder / "feed", 4000)
    feed.deliver(0, 1, 2)
    return feed


def night(run_flow, feed, *settings, items=True):
    with as_scheduled():
        return run_flow(feed.logs, *feed.settings(*CHAIN, *settings, items=items))


def parent_of(user, result):
    return user.mlflow.get_run(result["mlflow_run_id"]).data.tags.get("clickmill.warm_start")


def test_nights_go_on_from_each_other_in_a_folder_that_stops_growing(user, run_flow, feed):
    settings = (HISTORY, RATES, *RANKING, "data.vectors={look=2}", "retention.days=0")
    settings += ("features.pooling={liked='attention'}", "retention.champions=1")
    run, results = partial(night, run_flow, feed, *settings), []
    for day in range(2, 6):
        feed.deliver(day)
        results.append(result := run())
        assert result["promoted"], result["decision"]
        assert [each for each in result["findings"] if each["effect"] != "note"] == []
        assert len(storage.names(str(user.workdir / "stages" / "past_summary"))) <= 2
        assert len(storage.names(str(user.workdir / "stages" / "preprocess"))) == 1
    assert [parent_of(user, r) for r in results[1:]] == [r["mlflow_run_id"] for r in results[:-1]]
    assert all(each["rows"]["train"] < feed.rows for each in results[1:])
    assert [point.auc > 0.65 for point in series.read(user.mlflow, "feed")] == [True] * 3
    assert run() is None, "nothing is new"

    last = user.mlflow.get_run(result["mlflow_run_id"])
    dropped = sum((feed.events(day).user == "u7").sum() for day in range(6))
    assert last.data.metrics["data_dropped"] == dropped
    assert last.data.metrics["data_matched.users"] == 1
    assert json.loads(last.data.params["data.joins.1.on"]) == ["user"]
    assert last.data.params["features.histories.liked.last"] == "5"
    assert sum("side table" in each.dataset.name for each in last.inputs.dataset_inputs) == 3
    files = lineage.read_lineage(user.mlflow, last)["files"]
    assert f"{feed.folder}/items.parquet" in [f["path"] for f in files if f.get("role") == "join"]


def test_a_chain_takes_its_first_history_and_then_another_definition(user, run_flow, feed):
    first = night(run_flow, feed, items=False)
    feed.deliver(3)
    changed = (HISTORY, RATES, "features.pooling={liked='attention'}")
    changed += ("promotion.allow_new_columns=true",)
    second = night(run_flow, feed, *changed)
    feed.deliver(4)
    third = night(run_flow, feed, *changed, "features.histories.liked.last=9", items=False)
    for earlier, result in ((first, second), (second, third)):
        assert parent_of(user, result) == earlier["mlflow_run_id"]
        assert "against the champion's" in result["decision"]
        assert "scored without" not in result["decision"]
    assert second["promoted"], second["decision"]

    versions = Workspace(user.workdir), "feed/2", "feed/3"
    found = compare(*versions, [], Events())
    assert found["settings"]["features.histories.liked.last"] == [5, 9]
    assert found["settings"]["data.joins.2.on"] == [["item"], None]
    feed.deliver(5)
    later = compare(*versions, [f"{feed.logs}/{day_name(5)}.parquet"], Events())
    whole = compare(*versions, [str(feed.logs)], Events())
    assert later["rows"] == feed.rows
    assert later["metrics"] == whole["metrics"]
    assert min(each["auc"] for each in later["metrics"]) > 0.65


def test_a_backfill_ends_in_the_weights_of_real_nights(user, run_flow, feed):
    def checkpoint(run_id):
        folder = user.mlflow.download_artifacts(run_id, "checkpoint", str(user.folder / run_id))
        return weights(Checkpoint.open(folder))

    def deliver(day):  # A backfill has only today's snapshot.
        feed.deliver(day)
        feed.write("items", feed.items(0))

    for day in (2, 3):
        deliver(day)
        real = night(run_flow, feed, HISTORY, RATES)
    deliver(4)
    settings = feed.settings(HISTORY, RATES, "name=replay", "train.catch_up=true")
    days = [date.fromisoformat(day_name(day)) for day in (2, 3)]
    recipe = load_recipe(None, [str(feed.logs)], (*settings, "promotion.min_rows=500"))
    replayed = backfill(from_day=days[0], to_day=days[1], recipe=recipe)
    assert replayed["mean_next_day_auc"] > 0.65
    ids = real["mlflow_run_id"], replayed["days"][-1]["mlflow_run_id"]
    for run_id in ids:
        (user.folder / run_id).mkdir()
    torch.testing.assert_close(*map(checkpoint, ids), atol=0, rtol=0)


def test_a_sweep_over_a_historys_length(user, run_flow, feed):
    space = "sweep.space={'features.histories.liked.last' = {low=10, high=20}}"
    recipe = load_recipe(None, [str(feed.logs)], feed.settings(HISTORY, space))
    trials = sweep(trials=2, recipe=recipe)["trials"]
    lengths = {each["settings"]["features.histories.liked.last"] for each in trials}
    trained = Workspace(user.workdir).store.outputs("features")
    assert {each.manifest["schema"]["lists"]["liked"] for each in trained} == lengths
    assert len(lengths) == 2


def test_nights_with_the_store_in_s3_survive_damage_and_a_redo(user, run_flow, feed, monkeypatch):
    with moto():
        monkeypatch.setenv("CLICKMILL_STORE", root := "s3://clickmill/store")
        first = night(run_flow, feed, HISTORY, RATES, *RANKING)
        for kind in ("past", "past_summary", "joined"):
            name = min(name for name in storage.files(f"{root}/{kind}") if name.endswith(".arrow"))
            storage.write_bytes(f"{root}/{kind}/{name}", b"zeros")
        feed.deliver(3)
        feed.write("items", feed.items(2))
        second = night(run_flow, feed, HISTORY, RATES, *RANKING)
        assert second["promoted"], second["decision"]
        assert parent_of(user, second) == first["mlflow_run_id"]
        assert "damage" in [each["subject"] for each in second["findings"]]

        lists = [second["stages"]["preprocess"]["path"]]
        settings = feed.settings(*CHAIN, HISTORY, RATES, *RANKING)
        again = run_flow(feed.logs, *settings, redo="preprocess", until="preprocess")
        lists.append(again["stages"]["preprocess"]["path"])
        before, after = (Shards.of(Manifests({"preprocess": each})) for each in lists)
        paths = [{p for s in each.shard_of for p in (s.path, *s.added)} for each in (before, after)]
        assert paths[0].isdisjoint(paths[1])
        rows = [to_rows(each.read(len(each) - 1), each.schema) for each in (before, after)]
        np.testing.assert_equal(*map(vars, rows))


def test_a_deployment_takes_another_side_table_from_its_form(user, feed):
    recipe = load_recipe(None, [str(feed.logs)], feed.settings("name=feed", HISTORY, *RANKING))
    (user.folder / "feed.toml").write_text(recipe.to_toml())
    feed.write("other", feed.items(9))
    other = f"data.joins.2.paths={feed.folder}/other.parquet\nfeatures.histories.liked.last=3"
    with up(user, "feed.toml") as servers:
        form = {"until": "features", "settings": {"other": other}}
        assert servers.ended(servers.start("Recipe feed", form))["state_name"] == "Completed"
    (run,) = user.mlflow.search_runs(["1"])
    assert run.data.params["features.histories.liked.last"] == "3"
    assert run.data.metrics["data_matched.other"] == 1


def test_kuairand_from_its_own_files(user, run_flow, real_data):
    folder, logs = real_data / "kuairand", user.folder / "logs"
    log = pd.read_parquet(folder / "logs")
    log = log[["user_id", "video_id", "tab", "time_ms", "is_click"]]
    joins = [
        f"{{paths='{folder}/{name}s.parquet', on=['{name}_id']}}" for name in ("user", "video")
    ]
    settings = (
        *("data.label=is_click", "data.time=time_ms", "data.timezone=Asia/Shanghai"),
        "data.categories=['user_id', 'video_id', 'tab', 'upload_type', 'user_active_degree']",
        "data.numbers=['server_width', 'follow_user_num']",
        f"data.joins=[{', '.join(joins)}]",
        "features.click_rates=['user_id', 'video_id']",
        "features.histories.clicked={of='video_id', by='user_id', where={is_click='>= 1'}}",
    )
    logs.mkdir()
    dates = pd.to_datetime(log.time_ms + 8 * 3_600_000, unit="ms").dt.date
    for number, (day, rows) in enumerate(log.groupby(dates), 1):
        rows.to_parquet(logs / f"{day}.parquet")
        if number >= 9:
            with as_scheduled():
                result = run_flow(logs, *CHAIN, *settings)
            print(f"Night {number}: {result['decision']}", result["findings"])
            assert result["promoted"], result["decision"]
