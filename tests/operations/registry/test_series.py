"""The champion of a past moment, and the champion's series with its limits."""

import time

import pytest

from clickmill.config.recipe import parse_recipe
from clickmill.core.errors import UserError
from clickmill.operations.promotion.status import status_of
from clickmill.operations.registry import aliases, artifacts, runs, series
from clickmill.operations.registry.aliases import rollback
from clickmill.operations.registry.lineage import holder_as_of
from clickmill.operations.registry.lock import locked
from clickmill.operations.registry.series import Point


def promote(client, number, run_id=None):
    with locked(client, "ctr") as lock:
        return aliases.set_champion(lock, number, "better", run_id).time


def test_a_past_moment_has_the_champion_that_served_then(client, add_version):
    first, second = (promote(client, n, add_version(str(n))) for n in (1, 2))
    moments = (first - 1, (first + second) / 2, second + 1)
    assert [holder_as_of(client, "ctr", "champion", when) for when in moments] == [None, 1, 2]


def test_replayed_nights_count_at_their_own_times(client, add_version):
    for number in (1, 2, 3):
        run_id = add_version(str(number))
        client.set_tag(run_id, runs.AS_OF, repr(1000.0 * number))
        promote(client, number, run_id)

    def champions():
        return [holder_as_of(client, "ctr", "champion", t) for t in (1000, 2000, 2001, 4000)]

    assert champions() == [None, 1, 2, 3]
    rollback(client, "ctr", "worse")
    assert champions() == [None, 1, 2, 2]


def test_status_fails_on_the_newest_day_that_can_be_judged(client, add_version):
    limits = {"min_champion_auc": 0.7, "max_champion_calibration_error": 0.1}
    recipe = parse_recipe({"name": "ctr", "schedule": limits})
    promote(client, 1, add_version("first"))

    def problems(day, auc=0.75, calibration=1.05, rows=5000):
        point = Point(f"2030-02-0{day}", 1, rows, auc, 0.01, calibration, time.time())
        run_ids.append(add_version(f"export-{len(run_ids)}"))
        series.add(client, "ctr", run_ids[-1], point)
        return status_of(client, recipe)["problems"]

    run_ids = []
    assert problems(2) == []
    assert problems(1, auc=0.5) == []
    assert "max_champion_calibration_error is 0.1" in problems(3, calibration=0.85)[0]
    assert problems(3) == []
    assert len(problems(4, auc=None, calibration=None)) == 2
    assert "2030-02-05: AUC 0.6900" in problems(5, auc=0.69)[0]
    assert "2030-02-05" in problems(6, rows=10)[0]
    charted = client.get_metric_history(run_ids[-1], "champion_auc")
    assert [p.value for p in sorted(charted, key=lambda p: p.step)] == [0.5, 0.75, 0.75, 0.69, 0.75]

    promote(client, 2, run_ids[0])
    assert status_of(client, recipe)["problems"]
    rollback(client, "ctr", "the feed was at fault")
    assert not status_of(client, recipe)["problems"]


def test_another_label_is_held_to_the_limits_beyond_chance():
    limits = {"min_champion_auc": 0.7, "max_champion_calibration_error": 0.1}

    def breaches(**figures):
        label = {"auc": 0.8, "auc_stderr": 0.01, "calibration": 1.0, "clicks": 900, "rows": 5000}
        point = Point(None, 1, 5000, 0.8, 0.01, 1.0, 0, {"saved": label | figures})
        return len(series.breaches(point, parse_recipe({"schedule": limits})))

    assert breaches() == breaches(auc=0.68) == breaches(calibration=1.5, clicks=9) == 0
    assert breaches(auc=0.6) == breaches(calibration=1.5) == 1
    absent = {"auc": None, "calibration": None, "clicks": 0}
    assert (breaches(**absent, logloss=0.1), breaches(**absent, logloss=0.0002)) == (2, 0)


def test_status_counts_scheduled_nights_in_a_row_since_the_last_promotion(client, add_version):
    recipe, made = parse_recipe({"name": "ctr"}), []
    promote(client, 1, add_version("first"))

    def is_ok(status="FINISHED", decision="", trigger="schedule", flow_run=None):
        time.sleep(0.003)
        made.append(run_id := add_version(f"export-{len(made)}"))
        tags = {runs.TRIGGER: trigger, runs.DECISION: decision, runs.FLOW_RUN: flow_run or run_id}
        runs.set_tags(client, run_id, tags)
        client.set_terminated(run_id, status)
        return status_of(client, recipe)["ok"]

    assert is_ok("FAILED")
    assert is_ok("FAILED")
    assert is_ok(decision="it is the champion")
    assert is_ok("FAILED", flow_run="retried")
    assert is_ok("FAILED", flow_run="retried")
    assert is_ok("KILLED")
    assert is_ok("FAILED", trigger="command")
    assert not is_ok(decision="held back: It is worse.")
    assert not is_ok(decision="nothing new: no rows")
    promote(client, 2)
    assert is_ok("FAILED")


def test_a_later_release_s_series_is_refused_and_not_replaced_by_an_older_one(client, add_version):
    for number in (1, 2):
        point = Point(f"2030-02-0{number}", 1, 5000, 0.7, 0.01, 1.0, time.time())
        series.add(client, "ctr", run_id := add_version(str(number)), point)
    artifacts.write_record(client, run_id, series.SERIES, {"format_version": 2, "days": []})
    with pytest.raises(UserError, match=r"champion\.json has format version 2"):
        series.read(client, "ctr")
