"""Which files a scheduled run reads, and which model may replace the champion."""

import os
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from clickmill.config.operations import PromotionConfig, ScheduleConfig
from clickmill.core.errors import UserError
from clickmill.data.sources.discovery import survey
from clickmill.formats.manifests import CalibrationShift, ExportManifest, from_record
from clickmill.modeling.evaluation.differences import Comparison
from clickmill.modeling.evaluation.meter import MetricSpec
from clickmill.operations.promotion.judging import (
    Exported,
    incomparable,
    interface_changes,
    is_calibrated,
    judge,
    small_losses,
)
from clickmill.schema.columns import Clock, Schema
from clickmill.schema.rows import Rows


def ready(folder: Path, **schedule: object) -> list[str]:
    found = survey([f"{folder}/*"], ScheduleConfig(**schedule))
    return [os.path.relpath(path, folder) for path in found.ready]


def write(path: Path, minutes_ago: float = 60, text: str = "rows") -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    os.utime(path, (time.time() - minutes_ago * 60,) * 2)


def test_fresh_and_empty_files_wait(tmp_path: Path) -> None:
    write(tmp_path / "day_10")
    write(tmp_path / "day_2")
    write(tmp_path / "day_11", minutes_ago=1)
    write(tmp_path / "day_12", text="")

    assert ready(tmp_path) == ["day_2", "day_10"]
    assert ready(tmp_path, quiet_minutes=0) == ["day_2", "day_10", "day_11"]


def test_a_marker_is_expected_once_any_folder_has_one(tmp_path: Path) -> None:
    write(tmp_path / "day=1/part-0")
    write(tmp_path / "day=2/part-0")
    assert len(ready(tmp_path)) == 2
    assert ready(tmp_path, success_marker="required") == []

    write(tmp_path / "day=1/_SUCCESS", text="")
    assert ready(tmp_path) == ["day=1/part-0"]
    assert len(ready(tmp_path, success_marker="ignored")) == 2


def test_one_vanished_path_of_two_is_an_error(tmp_path: Path) -> None:
    assert ready(tmp_path) == []
    write(tmp_path / "day_0")
    with pytest.raises(UserError, match="part of the data is missing"):
        survey([f"{tmp_path}/*", f"{tmp_path}/unmounted/*"], ScheduleConfig())


def compared(rows=5000, noise=0.3, seed=0, factor=1.0, rival_noise=0.3):
    """A rival and a candidate that each know the true logits but for some noise."""
    random = np.random.default_rng(seed)
    logits = random.normal(-1, 1.2, rows)
    labels = (random.random(rows) < 1 / (1 + np.exp(-logits))).astype(np.int8)
    errors = random.normal(size=(2, rows)) * [[rival_noise], [noise]]
    theirs, ours = (1 / (1 + np.exp(-logits - errors))).astype(np.float32)
    scores = theirs, np.minimum(ours * np.float32(factor), np.float32(0.999))
    return Comparison(MetricSpec(), Rows(labels, *np.empty((2, rows, 0))), scores)


def held_for(comparison, **limits):
    return " ".join(each.message for each in judge(comparison, PromotionConfig(**limits)).findings)


@pytest.mark.parametrize(
    ("comparison", "blocked_by"),
    [
        (compared(noise=0), ""),
        (compared(factor=0.96), ""),
        (compared(noise=0.8), "max_auc_loss"),
        (compared(400_000, noise=0.36), "max_auc_loss"),
        (compared(factor=0.8), "max_calibration_loss"),
        (compared(400_000, factor=1.07), "max_calibration_loss"),
        (compared(999), "min_rows"),
        (compared(noise=40, rival_noise=80), "no better than chance"),
    ],
)
def test_a_candidate_must_be_no_worse(comparison: Comparison, blocked_by: str) -> None:
    assert bool(found := held_for(comparison)) == bool(blocked_by)
    assert blocked_by in found


def test_a_calibration_that_catching_up_has_put_right_holds_nothing_back() -> None:
    off, limits = compared(factor=0.8), PromotionConfig()
    assert not judge(off, limits, calibrated=["label"]).findings
    shifts = (CalibrationShift("label", 0.8, after, 5000, 1500) for after in (0.95, 0.9))
    assert [is_calibrated(shift, limits) for shift in shifts] == [True, False]


def test_an_equally_good_model_on_a_small_day_is_seldom_held_back() -> None:
    days = [compared(1500, seed=seed) for seed in range(200)]
    losses = [roc_auc_score(d.rows.labels, d.scores[0]) - d.after["auc"] for d in days]
    assert np.mean(np.array(losses) > PromotionConfig().max_auc_loss) > 0.25
    assert sum(bool(held_for(day)) for day in days) <= 3


def test_a_run_of_small_losses_is_held_back_once_it_has_added_up() -> None:
    """Each night's model has a little more noise than the champion, and version 1 the least."""
    limits, champion, served = PromotionConfig(), 0.3, []
    for night in range(40):
        with_champion, with_best = (
            compared(3000, champion + 0.03, night, rival_noise=rival) for rival in (champion, 0.3)
        )
        hold = small_losses(with_champion, with_best, 1, limits)
        served.append((not held_for(with_champion), hold is None))
        champion += 0.03 * all(served[-1])
        assert hold is None or "have added up since version 1" in hold.message
    assert np.mean([alone for alone, _ in served]) > 0.9
    assert sum(map(all, served)) < 15


def stored(schema: dict, days: str = "abc") -> dict:
    """An export's manifest."""
    sizes = {"files": [], "model_bytes": 0, "formats": {}, "max_difference": 0, "drift": 0}
    data = [{"digest": day, "rows": 1} for day in days]
    return sizes | {"schema": schema, "trained_on": {"ranges": {}, "hashes": [0, 1]}, "data": data}


def export(days: str = "abc", time: float = 5, positive=None, **fields) -> Exported:
    record = stored(Schema.of(fields.pop("label", "y"), "n", "xy").to_json(), days) | fields
    return Exported(from_record(ExportManifest, record), positive, time)


@pytest.mark.parametrize(
    ("candidate", "champion", "subject"),
    [
        (export("bcd", 0), export(), None),
        (export("abc", 0), export(), None),
        (export("ab", 9), export(), "older data"),
        (export("pq", 0), export(), "older data"),
        (export("pq", 9), export(), None),
        (export(newest_time=10**15), export(newest_time=10**15 + 1), "older data"),
        (export(newest_time=10**15), export(newest_time=5 * 10**15), None),
        (export(label="bought"), export(), "label"),
        (export(positive=">= 4"), export(positive=">= 3"), "label"),
        (export(positive=["a"]), export(), "label"),
        (export(positive=["A", "b"]), export(positive=["b", "a"]), None),
    ],
)
def test_older_data_or_another_label_blocks(candidate, champion, subject) -> None:
    hold = incomparable(candidate, champion)
    assert (hold and hold.subject) == subject


def columns(dense: str = "n", sparse: str = "xy", slots: int = 4) -> Schema:
    return Schema.of("label", dense, sparse, [("tags", slots)])


@pytest.mark.parametrize(
    ("candidate", "change"),
    [
        (columns(), None),
        (columns().with_clock(Clock("at")), None),
        (columns(sparse="y"), "drops inputs (x)"),
        (columns(slots=2), "takes fewer ids of lists (tags)"),
        (columns("nm", "xyz"), "needs new inputs (m, z)"),
        (columns("nx", "y"), "takes inputs in another form (x)"),
        (columns(slots=8), "takes more ids of lists (tags)"),
        (columns(sparse="yx"), "takes its columns in another order"),
        (replace(columns(), id_rule="fnv1a-63"), "takes ids by the rule fnv1a-63, not fnv1a-63-v2"),
        (columns().with_clock(Clock("at", calendar=("hour",))), "needs new inputs (at)"),
    ],
)
def test_a_version_with_other_inputs_waits_for_its_callers(candidate, change) -> None:
    for allowed, effect in ((False, "hold"), (True, "note")):
        found = interface_changes(candidate, columns(), PromotionConfig(allow_new_columns=allowed))
        expected = [(effect, f"It {change}.")] if change else []
        assert [(each.effect, each.evidence) for each in found] == expected


def test_a_calendar_of_another_zone_is_another_input() -> None:
    utc, tokyo = (
        columns().with_clock(Clock("at", None, zone, ("hour",))) for zone in ("UTC", "Asia/Tokyo")
    )
    assert "another time zone" in interface_changes(tokyo, utc, PromotionConfig())[0].evidence
