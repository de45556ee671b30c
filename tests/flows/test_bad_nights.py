"""No bad night's model becomes the champion, and every place shows the same findings."""

import html
import json
from datetime import timedelta
from pathlib import Path

import pytest

from clickmill.core.errors import UserError
from clickmill.core.findings import Stopped
from clickmill.operations.promotion.status import status_of
from clickmill.operations.recipes import load_recipe
from clickmill.operations.registry import series
from clickmill.operations.registry.aliases import promote
from clickmill_cli import servers
from flows.backfill import backfill
from tests import nights
from tests.commands import User, eventually
from tests.flows.in_process import as_scheduled, flows_of
from tests.nights import CHAIN, COLUMNS, FIRST_DAY, TIMED, deliver, shop_day

TODAY = shop_day(4)
QUICK = ("train.rehearsals=0", "schedule.quiet_minutes=0")


def holds(result):
    assert not result["promoted"]
    return [each["subject"] for each in result["findings"] if each["effect"] == "hold"]


class Shop:
    """A champion of four good days. No test here may replace it, but for the last."""

    def __init__(self, user, run):
        self.user, self.logs, self._run = user, user.folder / "logs", run
        for day in range(4):
            deliver(self.logs, day, shop_day(day))
        assert self.night()["promoted"]

    def night(self, *settings, frame=None, columns=TIMED):
        if frame is not None:
            deliver(self.logs, 4, frame)
        with as_scheduled():
            return self._run(self.logs, *columns, *CHAIN, *QUICK, *settings)

    def status(self, *settings):
        return status_of(self.user.mlflow, load_recipe(None, [str(self.logs)], (*QUICK, *settings)))


@pytest.fixture(scope="module")
def shop(tmp_path_factory, prefect):
    with flows_of(user := User(tmp_path_factory.mktemp("shop")), prefect) as run:
        yield Shop(user, run)


def sent(prefect, event, words):
    def find():
        payloads = (each["payload"] for each in prefect.events(f"clickmill.{event}"))
        return next((payload for payload in payloads if words in payload["message"]), None)

    return eventually(find, seconds=60)


def test_a_leak_is_held_back_and_every_place_shows_the_same_list(shop, prefect):
    result = shop.night(frame=nights.leaking(TODAY))
    assert holds(result)[0] == "leak"
    findings, mlflow = result["findings"], shop.user.mlflow
    message = next(each["message"] for each in findings if each["effect"] == "hold")
    assert "price" in message
    assert message in result["decision"]
    assert mlflow.get_registered_model("criteo").aliases == {"champion": 1, "challenger": 2}

    stored = Path(mlflow.download_artifacts(result["mlflow_run_id"], "findings.json"))
    assert json.loads(stored.read_text())["findings"] == findings
    assert mlflow.get_run(result["mlflow_run_id"]).data.tags["clickmill.verdict"] == "held"
    assert "Hold (leak)" in mlflow.get_model_version("criteo", "2").description
    assert message in html.unescape(Path(result["report"]).read_text())
    assert sent(prefect, "model.held-back", message)["findings"] == findings
    assert shop.status()["last_run"]["findings"] == findings
    assert f"Hold (leak): {message}" in shop.user.run("show", "criteo/2").stdout


def test_status_fails_on_the_third_bad_night_however_early_it_stops(shop, prefect):
    limit = "schedule.max_champion_calibration_error=0.3"
    with pytest.raises(Stopped, match=r"label saved is 0\.00%"):
        shop.night(limit, frame=nights.second_label_zero(TODAY))
    failure = sent(prefect, "run.failed", "label saved is 0.00%")["findings"]
    assert [(each["effect"], each["subject"]) for each in failure] == [
        ("note", "degraded"),
        ("stop", "broken day"),
    ]
    assert shop.status()["last_run"]["findings"] == failure
    assert series.read(shop.user.mlflow, "criteo")[-1].labels["saved"]["clicks"] == 0
    assert "which saved is past" in shop.status(limit)["problems"][0]
    assert shop.status()["ok"]

    (extra := shop.logs / "extra.parquet").write_bytes(TODAY.to_parquet())
    try:
        with pytest.raises(Stopped, match="no date in the path"):
            shop.night(columns=COLUMNS)
    finally:
        extra.unlink()
    words = ("status", "--data", shop.logs, "--set", "schedule.quiet_minutes=0")
    printed = shop.user.run(*words, status=1).stdout
    assert "3 scheduled runs in a row failed or were held back" in printed
    assert "Stop (undated files)" in printed


def test_late_clicks_are_held_back_by_the_day_s_check_and_by_the_catch_up_s(shop):
    late = nights.late_clicks(shop_day(4, 24_000), hours=6, share=0.45)
    result = shop.night("checks.enabled=false", frame=late)
    assert holds(result) == ["catch-up"]
    assert "data.label_delay_hours" in result["decision"]
    result = shop.night(frame=nights.late_clicks(TODAY))
    assert "late labels" in holds(result)
    assert "data.label_delay_hours" in result["decision"]


@pytest.mark.parametrize(
    "settings",
    [('data.positive=["view"]',), ("data.label=saved", "data.positive=1", "data.other_labels=[]")],
    ids=["positive", "column"],
)
def test_a_label_with_another_meaning_is_refused_or_held_back(shop, settings):
    with pytest.raises(UserError, match=r"Cannot warm-start .* data\.positive"):
        shop.night(*settings, frame=TODAY)
    fresh = (*TIMED, *QUICK, *settings, "promotion.allow_new_columns=true")
    assert holds(shop._run(shop.logs, *fresh, promote=True)) == ["label"]


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ('data.categories=["item", "user"]', "another order"),
        ("data.lists.seen=2", "fewer ids of lists (seen)"),
    ],
)
def test_a_dropped_column_or_a_shorter_list_is_held_back(shop, setting, words):
    result = shop.night(setting, frame=TODAY)
    assert "inputs and outputs" in holds(result)
    assert words in result["decision"]
    assert ("drops inputs (city)" in result["decision"]) == ("categories" in setting)


def test_the_repaired_night_is_promoted_without_its_stray_row(shop):
    result = shop.night("data.max_bad_rows=1", frame=nights.stray_time(TODAY))
    assert result["promoted"], result["decision"]
    assert [each["subject"] for each in result["findings"]] == ["bad rows"]
    assert shop.status()["ok"]
    deliver(shop.logs, 5, shop_day(5, 4500))
    # The champion reads a column that this run lacks, so its files are parsed again.
    fewer = ('data.categories=["user", "item"]', "promotion.allow_new_columns=true")
    after = shop.night("data.max_bad_rows=1", *fewer, "promotion.max_auc_loss=0.02")
    assert after["promoted"], after["decision"]


@pytest.fixture
def own(tmp_path, prefect):
    with flows_of(user := User(tmp_path), prefect) as run:
        yield user, tmp_path / "logs", run


def test_a_first_version_at_chance_or_with_a_leak_is_no_champion(own):
    user, logs, run = own
    deliver(logs, 0, nights.shuffled_labels(shop_day(0)))
    result = run(logs, *TIMED, *QUICK)
    assert holds(result) == ["chance", "champion"]
    assert "`clickmill promote criteo/1`" in result["decision"]
    assert result["champion"] is None

    deliver(logs, 0, nights.leaking(shop_day(0)))
    assert holds(run(logs, *TIMED, *QUICK)) == ["leak", "champion"]
    trusted = run(logs, *TIMED, *QUICK, 'checks.trusted_columns=["price"]')
    assert (trusted["promoted"], trusted["champion"], trusted["findings"]) == (True, 2, [])
    deliver(logs, 1, nights.leaking(shop_day(1)))
    assert run(logs, *TIMED, *QUICK, until="features")["findings"] == []
    assert promote(user.mlflow, "criteo/1", "a person may")[1].version == 1


def test_a_leak_that_begins_in_the_newest_rows_is_found_without_a_catch_up(own):
    _, logs, run = own
    for day in range(3):
        frame = shop_day(day).assign(dwell=lambda rows: (rows.event == "click") * 9.0)
        deliver(logs, day, frame if day == 2 else frame.drop(columns="dwell"))
    settings = ('data.numbers=["price", "dwell"]', 'data.optional_columns=["dwell"]')
    assert holds(run(logs, *TIMED, *settings, until="features")) == ["leak"]


def test_a_backfill_goes_on_from_the_last_version_that_passed(own):
    user, logs, _ = own
    for day, frame in enumerate((shop_day(0), shop_day(1), shop_day(2)[:0], shop_day(3))):
        deliver(logs, day, frame)
    deliver(logs, 4, nights.late_clicks(shop_day(4), share=0.5))
    deliver(logs, 5, shop_day(5))
    recipe = load_recipe(None, [str(logs)], (*COLUMNS, *QUICK))

    def nights_of(first, last):
        ends = (FIRST_DAY + timedelta(days=day) for day in (first, last))
        try:
            return backfill(**dict(zip(("from_day", "to_day"), ends, strict=True)), recipe=recipe)
        finally:
            servers.deliver_messages()

    days = nights_of(1, 4)["days"]
    deliver(logs, 4, shop_day(4))
    days += nights_of(5, 5)["days"]
    assert [(day["version"], day["passed"]) for day in days] == [
        (1, 1),
        (None, 1),
        (2, 2),
        (3, 2),
        (4, 4),
    ]
    assert "it would be held back" in days[3]["decision"]
    parent = user.mlflow.get_run(days[4]["mlflow_run_id"]).data.tags["clickmill.warm_start"]
    assert parent == days[2]["mlflow_run_id"]
