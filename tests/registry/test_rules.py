"""Which files a scheduled run reads, and which model may replace the champion."""

import os
import time
from dataclasses import replace
from pathlib import Path

import pytest

from clickmill.config.operations import PromotionConfig, ScheduleConfig
from clickmill.core.errors import UserError
from clickmill.core.manifests import ExportManifest, from_record
from clickmill.core.schema import Clock, Schema
from clickmill.ingest.discovery import survey
from clickmill.registry.promotion import Verdict, incomparable, judge, with_inputs_in_mind

CHAMPION = {"auc": 0.75, "auc_stderr": 0.005, "calibration": 1.02, "rows": 5000}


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


@pytest.mark.parametrize(
    ("change", "blocked_by"),
    [
        ({}, None),
        ({"auc": 0.7495, "calibration": 0.94}, None),
        ({"auc": 0.748}, "max_auc_loss"),
        ({"auc": 0.8, "calibration": 1.08}, "max_calibration_loss"),
        ({"auc": 0.8, "calibration": 0.92}, "max_calibration_loss"),
        ({"auc": 0.8, "rows": 999}, "min_rows"),
        ({"auc": None}, "all clicks or all non-clicks"),
    ],
)
def test_a_candidate_must_be_no_worse(change: dict, blocked_by: str | None) -> None:
    verdict = judge(CHAMPION | change, CHAMPION, PromotionConfig())
    assert verdict.promote == (blocked_by is None)
    assert (blocked_by or "against the champion's") in verdict.reason


def test_beating_the_champion_on_noise_is_not_enough() -> None:
    verdict = judge(CHAMPION | {"auc": 0.51}, CHAMPION | {"auc": 0.49}, PromotionConfig())
    assert not verdict.promote
    assert "no better than chance" in verdict.reason


def stored(schema: dict, days: str = "abc") -> dict:
    """An export's manifest. With a schema that names no id rule, it is as 0.1.0 wrote it."""
    sizes = {"files": [], "model_bytes": 0, "formats": {}, "max_difference": 0, "drift": 0}
    data = [{"digest": day, "rows": 1} for day in days]
    return sizes | {"schema": schema, "trained_on": {"ranges": {}, "hashes": [0, 1]}, "data": data}


def export(days: str) -> ExportManifest:
    return from_record(ExportManifest, stored(Schema.of("label", "n", "xy").to_json(), days))


@pytest.mark.parametrize(
    ("candidate", "its_time", "reason"),
    [
        (export("bcd"), 0, None),
        (export("abc"), 0, None),
        (export("ab"), 9, "its data is older than the champion's"),
        (export("pq"), 0, "its data is older than the champion's"),
        (export("pq"), 9, None),
    ],
)
def test_older_data_blocks(candidate: ExportManifest, its_time: int, reason: str) -> None:
    assert incomparable(candidate, export("abc"), (its_time, 5)) == reason


def columns(dense: str = "n", sparse: str = "xy", slots: int = 4, label: str = "label") -> Schema:
    return Schema.of(label, dense, sparse, [("tags", slots)])


@pytest.mark.parametrize(
    ("candidate", "needed"),
    [
        (columns(label="clicked"), None),
        (columns("", "y", slots=2), None),
        (replace(columns(), id_rule="fnv1a-63-v2"), None),
        (columns("nm", "xz"), "m, z"),
        (columns("x", "y"), "x in another form"),
        (columns(slots=8), "more ids of tags"),
        (columns(sparse="yx"), "its columns in another order"),
        (replace(columns(), id_rule="criteo"), "ids by the rule criteo, not fnv1a-63"),
        (columns().with_clock(Clock("at")), None),
        (columns().with_clock(Clock("at", calendar=("hour",))), "at"),
    ],
)
def test_a_version_that_needs_new_inputs_waits_for_its_callers(
    candidate: Schema, needed: str | None
) -> None:
    good, champion = Verdict(True, "better"), replace(columns(), id_rule="fnv1a-63")
    verdict = with_inputs_in_mind(good, candidate, champion, PromotionConfig())
    assert verdict.promote == (needed is None)
    assert verdict.reason.startswith(
        f"better, but it needs new inputs ({needed})" if needed else "better"
    )
    allowed = PromotionConfig(allow_new_columns=True)
    assert with_inputs_in_mind(good, candidate, champion, allowed).promote


@pytest.mark.parametrize(
    ("change", "note"),
    [
        ({}, ""),
        ({"label": "bought"}, "; its label is bought, not label"),
        ({"sparse": "y"}, "; whoever calls model.pt must leave out x"),
    ],
)
def test_a_promotion_says_what_callers_must_know(change: dict, note: str) -> None:
    def reason(candidate: Schema, champion: Schema) -> str:
        good = Verdict(True, "better")
        return with_inputs_in_mind(good, candidate, champion, PromotionConfig()).reason

    assert reason(columns(**change), columns()) == f"better{note}"
    new, old = (replace(columns(), id_rule=rule) for rule in ("fnv1a-63-v2", "fnv1a-63"))
    assert reason(new, old).endswith("must follow the rule fnv1a-63-v2")
