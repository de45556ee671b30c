"""Backfills, and runs as of a past time."""

import csv
import signal
from datetime import date
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score

import clickmill
from clickmill.core.errors import UserError
from clickmill.operations.backfill import Night
from clickmill.operations.recipes import load_recipe
from clickmill.operations.run import settings_fingerprint
from clickmill_cli import servers
from flows.backfill import backfill
from flows.pipeline import pipeline
from tests.commands import User, eventually
from tests.servers import alive, descendants

RECIPE = """
name = "feed"
[data]
paths = ["log.parquet"]
label = "clicked"
categories = ["item", "slot"]
time = "at"
timezone = "Asia/Tokyo"
"""
ROWS_A_DAY, DAYS = 8000, 4


def write_feed(user):
    """One file of 1 to 4 March, in no order. Returns it with each row's day of the month."""
    random, rows = np.random.default_rng(0), ROWS_A_DAY * DAYS
    seconds = random.permutation(rows) * 86_400 // ROWS_A_DAY
    item, slot = random.integers(0, 60, rows), random.integers(0, 5, rows)
    logits = random.normal(0, 1.2, 60)[item] - 0.4 * slot
    midnight = np.datetime64("2021-02-28T15:00:00")
    table = pa.table(
        {
            "at": pa.array(midnight + seconds, pa.timestamp("s", "UTC")),
            "item": item,
            "slot": slot,
            "clicked": (random.random(rows) < 1 / (1 + np.exp(-logits))).astype(int),
        }
    )
    pq.write_table(table, user.folder / "log.parquet")
    (user.folder / "feed.toml").write_text(RECIPE)
    return table, 1 + seconds // 86_400


def run_backfill(user, first, last, *settings, **choices):
    recipe = load_recipe(str(user.folder / "feed.toml"), [], settings)
    days = {"from_day": date(2021, 3, first), "to_day": date(2021, 3, last)}
    try:
        return backfill(recipe=recipe, **days, **choices)
    finally:
        servers.deliver_messages()


@pytest.mark.usefixtures("run_flow")
@pytest.mark.long
def test_each_night_goes_on_from_the_last_and_is_measured_on_the_next_day(user: User):
    table, days = write_feed(user)
    with pytest.raises(UserError, match=r"no rows of 2021-03-09\. The last day before it is .*-04"):
        run_backfill(user, 2, 9)
    with pytest.raises(UserError, match="is before the first"):
        run_backfill(user, 3, 2)

    (first,) = run_backfill(user, 2, 2)["days"]
    result = run_backfill(user, 2, 3)
    again, second = result["days"]
    assert again == first | {"reused": True}
    runs = [user.mlflow.get_run(night["mlflow_run_id"]).data for night in (first, second)]
    assert runs[1].tags["clickmill.warm_start"] == first["mlflow_run_id"]
    assert sum(runs[0].metrics[f"rows_{s}"] for s in ("train", "val", "test")) == 2 * ROWS_A_DAY
    assert "with version 1 as champion it would be" in second["decision"]
    assert not user.mlflow.get_registered_model("feed").aliases

    for night, following in ((first, 3), (second, 4)):
        rows = table.filter(days == following)
        scores = clickmill.load(f"models:/feed/{night['version']}").predict(rows)
        assert night["next_day"]["rows"] == ROWS_A_DAY
        assert night["next_day"]["auc"] == pytest.approx(roc_auc_score(rows["clicked"], scores))
    charted = user.mlflow.get_metric_history(result["mlflow_run_id"], "next_day_auc")
    assert [point.value for point in charted] == [n["next_day"]["auc"] for n in (first, second)]
    assert "03-03" in Path(result["chart"]).read_text()


def test_the_same_files_at_another_moment_are_other_work():
    changes = ("data.as_of=2021-03-02", "data.label_delay_hours=24", "data.timezone=Asia/Tokyo")
    recipes = [load_recipe(), *(load_recipe(settings=[change]) for change in changes)]
    assert len({*map(settings_fingerprint, recipes)}) == 4
    night = Night(date(2021, 3, 1), recipes[1], None, False)
    keys = {each.tags(())["clickmill.backfill_key"] for each in (night, night.followed(None))}
    assert len(keys) == 2


@pytest.mark.long
def test_a_killed_backfill_ends_in_the_same_bits_and_leaves_a_history_of_champions(tmp_path):
    words = ("backfill", "feed.toml", "--from", "2021-03-02", "--to", "2021-03-04", "--promote")
    words += ("--set", "train.catch_up=true", "--set", "promotion.max_auc_loss=0.05")
    calm, killed = User(tmp_path / "calm"), User(tmp_path / "killed")
    for user in (calm, killed):
        write_feed(user)
    expected = calm.json(*words)

    process = killed.start(*words)
    eventually(lambda: [*killed.workdir.glob("runs/*.2021-03-03")] and killed.workers())
    family = descendants(process)
    process.send_signal(signal.SIGKILL)
    for member in alive(family):
        member.kill()
    process.communicate()
    result = killed.json(*words)

    assert [day["reused"] for day in result["days"]] == [True, False, False]
    assert [day["next_day"] for day in result["days"]] == [d["next_day"] for d in expected["days"]]
    scores, weights = [], []
    for user in (calm, killed):
        user.run("predict", "models:/feed@champion", "log.parquet", "--out", "scores.csv")
        scores.append([*csv.reader((user.folder / "scores.csv").open())])
        folder = Path(user.json("fetch", "feed/3", "checkpoint")["path"])
        weights.append({file.name: file.read_bytes() for file in folder.rglob("*.safetensors")})
    assert scores[0] == scores[1]
    assert weights[0] == weights[1] != {}
    assert "RUNNING" not in [run["status"] for run in killed.json("runs")["runs"]]

    warm = ("--set", "train.warm_start=models:/feed@champion", "--until", "features")
    past = calm.json("run", "feed.toml", "--as-of", "2021-03-04", *warm)
    tags = calm.mlflow.get_run(past["mlflow_run_id"]).data.tags
    assert tags["clickmill.warm_start"] == expected["days"][0]["mlflow_run_id"]
    assert past["days"]["test"][1] == "2021-03-03"


@pytest.mark.long
def test_nights_go_on_across_an_added_column_a_rollback_and_a_dropped_column(user, run_flow):
    write_feed(user)

    def night(day, columns, *settings):
        settings += (f"data.as_of=2021-03-0{day + 1}", f"data.categories={columns}")
        settings += ("train.warm_start=models:/feed@champion", "train.catch_up=true")
        settings += ("promotion.max_auc_loss=0.1", "promotion.max_calibration_loss=0.2")
        recipe = load_recipe(str(user.folder / "feed.toml"), [], settings)
        result = pipeline(recipe=recipe, promote=True)
        servers.deliver_messages()
        tags = user.mlflow.get_run(result["mlflow_run_id"]).data.tags
        return result | {"parent": tags.get("clickmill.warm_start")}

    first = night(1, ["item"])
    held = night(2, ["item", "slot"])
    assert not held["promoted"]
    assert "against the champion's" in held["decision"]
    assert "allow_new_columns" in held["decision"]
    assert night(2, ["item", "slot"], "promotion.allow_new_columns=true")["promoted"]
    user.run("rollback", "feed")
    again = night(3, ["item", "slot"], "promotion.allow_new_columns=true")
    assert again["promoted"]
    assert held["parent"] == first["mlflow_run_id"]
    assert again["parent"] is not None
    dropped = night(4, ["item"])
    assert dropped["parent"] == again["mlflow_run_id"]
    assert "against the champion's" in dropped["decision"]
