"""Leaking features, and held-out rows that repeat training rows."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from clickmill.data.quality.repeats import repeated_share
from clickmill.data.quality.strength import leaking_features
from clickmill.storage.store import Manifests
from tests.pipeline import run_stages

ROWS = 10_000


def log(seed, users=10**6):
    random = np.random.default_rng(seed)
    user, price = random.integers(0, users, ROWS), random.integers(0, 20, ROWS)
    clicked = random.random(ROWS) < 1 / (1 + np.exp(3 - price / 8 - user % 2))
    return pd.DataFrame({"label": clicked * 1, "price": price, "user": user})


def split(folder, frames, *settings):
    files = [folder / f"day_{number}" for number in range(len(frames))]
    for frame, file in zip(frames, files, strict=True):
        frame.to_parquet(file)
    columns = ['data.numbers=["price"]', 'data.categories=["user"]', *settings]
    return Manifests.of(run_stages(folder / "store", files, *columns, until="features"))


@pytest.mark.parametrize(
    ("frames", "settings", "share"),
    [
        ([log(0), log(0).sort_values("user")], [], 1),
        # Of the 12,000 held-out rows, 2,000 are the second day's.
        ([pd.concat(map(log, range(days))) for days in (1, 2, 3)], [], 1 / 6),
        ([log(0), log(0)[::-1]], ["data.split=random"], 0.8),
        ([log(0), log(1)], [], 0),
        ([log(0, users=5), log(1, users=5)], [], 0),
        ([log(0, users=2000), log(1, users=2000)], ["data.split=random"], 0),
    ],
    ids=["re-sorted", "cumulative", "random", "clean", "all alike", "some alike"],
)
def test_copies_are_told_from_rows_that_are_alike(tmp_path, frames, settings, share):
    assert repeated_share(split(tmp_path, frames, *settings)) == pytest.approx(share, rel=0.25)


def test_only_leaking_features_are_named(tmp_path):
    frame, random = log(0), np.random.default_rng(1)
    frame["noisy"] = frame["label"] * 2.2 + random.normal(size=ROWS)
    frame["strong"] = frame["label"] * 1.4 + random.normal(size=ROWS)
    frame["order"] = np.where(frame["label"] & (random.random(ROWS) < 0.4), frame["user"], np.nan)
    columns = 'data.numbers=["price", "noisy", "strong"]', 'data.categories=["user", "order"]'
    leaks = leaking_features(split(tmp_path, [frame], *columns), "train")
    found = {name: evidence for name, _, evidence in leaks}
    assert [*found] == ["noisy", "order"]
    auc = roc_auc_score(frame["label"][:8000], frame["noisy"][:8000])
    assert float(found["noisy"].split()[1]) == pytest.approx(auc, abs=0.003)
