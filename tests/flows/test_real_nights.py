"""Real logs draw no stop and no hold, as a whole and night after night."""

import gzip
import json
import os

import numpy as np
import pandas as pd
import pytest

from tests.flows.in_process import as_scheduled
from tests.nights import CHAIN, name_of

pytestmark = pytest.mark.long


def night_after_night(run_flow, logs, days, first, *settings):
    """``days`` gives a function for each day that writes its file."""
    logs.mkdir()
    for number, deliver in enumerate(days, 1):
        deliver()
        if number >= first:
            with as_scheduled():
                result = run_flow(logs, *CHAIN, "schedule.quiet_minutes=0", *settings)
            print(f"Night {number}: {result['decision']}", result["findings"])
            assert result["promoted"], result["decision"]


def test_a_week_of_criteo(user, run_flow, real_data):
    lines = gzip.decompress((real_data / "kaggle_week.tsv.gz").read_bytes()).splitlines(True)
    logs, edges = user.folder / "logs", np.linspace(0, len(lines), 8).astype(int)
    days = (
        lambda n=n: (logs / name_of(n)).write_bytes(b"".join(lines[edges[n] : edges[n + 1]]))
        for n in range(7)
    )
    night_after_night(run_flow, logs, days, 1)


def test_kuairand(user, run_flow, real_data):
    folder, logs = real_data / "kuairand", user.folder / "logs"
    log = pd.read_parquet(folder / "logs").assign(hour=lambda rows: rows.hourmin // 100)
    for file, key in (("users", "user_id"), ("videos", "video_id")):
        table = pd.read_parquet(folder / f"{file}.parquet")
        log = log.merge(table[[key, *table.columns.difference(log.columns)]], "left", key)
    dates = pd.to_datetime(log.time_ms + 8 * 3_600_000, unit="ms").dt.date
    days = (lambda d=d, own=own: own.to_parquet(logs / f"{d}") for d, own in log.groupby(dates))
    columns = json.loads((folder / "columns.json").read_text())
    settings = [f"data.{kind}={columns[kind]}" for kind in ("numbers", "categories")]
    settings += [f"data.lists.{name}={slots}" for name, slots in columns["lists"].items()]
    settings += ["data.label=is_click", 'data.other_labels=["long_view", "is_like"]']
    settings += ["data.group=user_id", 'data.list_separator=","']
    settings += ["data.time=time_ms", "data.timezone=Asia/Shanghai"]
    night_after_night(run_flow, logs, days, 2, *settings)


def test_movielens_from_init(user):
    if not (folder := os.environ.get("MOVIELENS")):
        pytest.skip("MOVIELENS names no folder with RecBole's ml-1m.inter")
    user.run("init", f"{folder}/ml-1m.inter", "--label", "rating")
    result = user.json("run", "recipe.toml")
    assert result["promoted"], result["decision"]
    assert result["days"]["train"][1] <= result["days"]["test"][0]
    assert result["test"]["auc"] >= 0.70


def test_movielens_by_time(user, run_flow):
    if not (folder := os.environ.get("MOVIELENS")):
        pytest.skip("MOVIELENS names no folder with RecBole's ml-1m.inter and ml-1m.user")
    ratings, users = (
        pd.read_csv(f"{folder}/ml-1m.{kind}", sep="\t", dtype=str).rename(
            columns=lambda name: name.partition(":")[0]
        )
        for kind in ("inter", "user")
    )
    ratings.merge(users).to_parquet(path := user.folder / "ratings.parquet")
    settings = ("data.label=rating", "data.positive=>= 4", "data.time=timestamp")
    result = run_flow(path, *settings, f"data.categories={['item_id', *users]}", *CHAIN)
    assert result["promoted"], result["decision"]
    assert [each["subject"] for each in result["findings"]] == ["uneven days"]
    assert result["rows"]["val"] > 2000
