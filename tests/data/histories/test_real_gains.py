"""What histories and click rates add to the test AUC on real logs, with every other default."""

import os

import pandas as pd
import pytest

from tests.pipeline import run_stages

pytestmark = pytest.mark.long


def past(item, clicked, skipped, fresh="false"):
    history = 'features.histories.{}={{of="{}", by="user_id", where={{{}}}, fresh={}}}'.format
    both = history("clicked", item, clicked, fresh), history("skipped", item, skipped, fresh)
    return *both, f'features.click_rates=["user_id", "{item}"]'


def auc(store, logs, *settings):
    return run_stages(store, logs, *settings, until="train")["train"].manifest["test"]["auc"]


def test_kuairand_from_its_log_alone(tmp_path, real_data):
    logs = real_data / "kuairand" / "logs"
    settings = ["data.label=is_click", "data.time=time_ms", "data.timezone=Asia/Shanghai"]
    settings += ['data.categories=["user_id", "video_id", "author_id", "tab"]']
    settings += ['data.numbers=["duration_ms"]', "data.val_days=2", "data.test_days=2"]
    plain = auc(tmp_path, logs, *settings)
    nightly = auc(tmp_path, logs, *settings, *past("video_id", "is_click=1", "is_click=0"))
    print(f"Test AUC: {plain:.4f} without histories, {nightly:.4f} with them")
    assert nightly - plain >= 0.005


def test_movielens_by_time(tmp_path):
    if not (folder := os.environ.get("MOVIELENS")):
        pytest.skip("MOVIELENS names no folder with RecBole's ml-1m.inter and ml-1m.user")
    ratings, users = (
        pd.read_csv(f"{folder}/ml-1m.{kind}", sep="\t", dtype=str).rename(
            columns=lambda name: name.partition(":")[0]
        )
        for kind in ("inter", "user")
    )
    ratings.merge(users).to_parquet(logs := tmp_path / "ratings.parquet")
    settings = ["data.label=rating", "data.positive=>= 4", "data.time=timestamp"]
    settings += [f"data.categories={['item_id', *users]}"]
    # The default split holds out only about 2,000 rows of this log's long tail.
    settings += ["data.val_fraction=0.1", "data.test_fraction=0.1"]
    tests = "item_id", 'rating=">= 4"', 'rating="< 4"'
    plain, nightly, fresh = (
        auc(tmp_path / "store", logs, *settings, *more)
        for more in ((), past(*tests), past(*tests, fresh="true"))
    )
    print(f"Test AUC: {plain:.4f} without histories, {nightly:.4f} nightly, {fresh:.4f} fresh")
    assert nightly - plain >= 0.005
    assert fresh - plain >= 0.025
