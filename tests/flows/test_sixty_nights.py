"""Sixty unattended nights, with faults planted at random and repaired the day after."""

import os

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import clickmill
from clickmill.core.errors import ClickmillError
from tests import nights
from tests.flows.in_process import as_scheduled
from tests.nights import CHAIN, COLUMNS, TIMED, deliver, shop_day

NIGHTS, FIRST_DAYS = 60, 4
#: A new champion is clearly worse if it loses so much to the old one on honest rows.
WORSE_AUC, WORSE_CALIBRATION = 0.015, 0.12
FILE_FAULTS = {
    "leak": nights.leaking,
    "leak in half the clicks": lambda frame: nights.leaking(frame, 0.5),
    "leak in an id": nights.leaking_id,
    "leak in missing values": nights.leaking_gap,
    "shuffled labels": nights.shuffled_labels,
    "second label is 0": nights.second_label_zero,
    "late clicks": nights.late_clicks,
    "very late clicks": lambda frame: nights.late_clicks(frame, 4, 0.6),
    "respelt clicks": nights.respelt,
}
RECIPE_FAULTS = {
    "other positive": 'data.positive=["view"]',
    "dropped column": 'data.categories=["user", "item"]',
    "shorter list": "data.lists.seen=2",
}
FAULTS = [*FILE_FAULTS, *RECIPE_FAULTS, "repeated rows", "undated file", "stray time"]


def plan(random, faults):
    """By night, its fault. Every kind comes once, and the night after each is a good one."""
    places = np.sort(random.choice(NIGHTS - 2 - len(faults), len(faults), replace=False))
    return dict(zip(places + np.arange(len(faults)) + 2, random.permutation(faults), strict=True))


def plant(fault, logs, day, frame, yesterday):
    """Deliver the day with its fault, and return the settings that go with it."""
    if fault == "repeated rows":
        frame = nights.repeating(frame, yesterday, 0.5)
    elif fault == "stray time":
        frame = nights.stray_time(frame)
    elif fault == "undated file":
        frame[::4].to_parquet(logs / "extra.parquet")
        frame = frame.drop(frame.index[::4])
    deliver(logs, day, FILE_FAULTS.get(fault, lambda same: same)(frame))
    return [RECIPE_FAULTS[fault]] if fault in RECIPE_FAULTS else []


def on_honest_rows(version, frame):
    """By label: the AUC, and how far the calibration is from 1."""
    scores = clickmill.load(f"models:/criteo/{version}").probabilities(frame)
    labels = {"event": frame.event == "click", "saved": frame.saved}
    return np.array(
        [
            (roc_auc_score(y, scores[n]), abs(scores[n].sum() / y.sum() - 1))
            for n, y in labels.items()
        ]
    )


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize("timed", [True, False], ids=["a chain by time", "fresh starts by path"])
def test_no_bad_model_ships_and_good_nights_do(user, run_flow, timed):
    seed = int(os.environ.get("NIGHTS_SEED", "0"))
    random, logs = np.random.default_rng([seed, timed]), user.folder / "logs"
    # With data.time, a file needs no date. Without it, the rows' times are not read.
    harmless = "undated file" if timed else "stray time"
    faults = plan(random, [fault for fault in FAULTS if fault != harmless])
    settings = (*TIMED, *CHAIN) if timed else (*COLUMNS, "train.catch_up=true")
    settings += ("data.last_days=7", "schedule.quiet_minutes=0")
    sizes = random.integers(5000, 9000, FIRST_DAYS + NIGHTS)
    days = [shop_day(day, rows, seed) for day, rows in enumerate(sizes)]
    for day in range(FIRST_DAYS):
        deliver(logs, day, days[day])

    log, champion = [], None
    for night in range(NIGHTS):
        day, fault = FIRST_DAYS + night, faults.get(night)
        (logs / "extra.parquet").unlink(missing_ok=True)
        if night - 1 in faults:
            deliver(logs, day - 1, days[day - 1])
        changed = plant(fault, logs, day, days[day], days[day - 1])
        try:
            with as_scheduled():
                result = run_flow(logs, *settings, *changed)
        except ClickmillError as error:
            result = {"promoted": False, "decision": f"stopped: {error}"}
        loss = np.zeros(2)
        if result["promoted"]:
            if champion:
                honest = shop_day(day + 1, 40_000, seed + 1000)
                old, new = (on_honest_rows(each, honest) for each in (champion, result["champion"]))
                loss = ((new - old) * [-1, 1]).max(axis=0)
            champion = result["champion"]
        log.append((fault, night - 1 in faults, result["promoted"], *loss))
        print(f"Night {night}, {fault or 'good'}, loss {loss.round(3)}: {result['decision']!r}")

    columns = ["fault", "repaired", "promoted", "auc_loss", "miscalibration"]
    table = pd.DataFrame(log, columns=columns)
    good = table[table.fault.isna()]
    assert not table[table.fault.notna()].promoted.any()
    assert table.auc_loss.max() < WORSE_AUC
    assert table.miscalibration.max() < WORSE_CALIBRATION
    assert (~good.promoted).mean() <= 0.05
    assert table[table.repaired].promoted.all()
