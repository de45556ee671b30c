"""KuaiRand-Pure's feed log (Gao et al., CIKM 2022; CC BY-SA 4.0), joined and split by day."""

import json
from pathlib import Path
from typing import Any

import pandas as pd

from clickmill.config.recipe import Recipe, parse_recipe

LABELS = ("is_click", "long_view", "is_like")
HISTORIES = ("watch_seq", "like_seq", "long_watch_seq")
SPLITS = ("train", "val", "test")


def columns(folder: Path) -> dict[str, Any]:
    """The features, as a recipe names them."""
    return json.loads((folder / "columns.json").read_text())


def write_splits(folder: Path, out: Path) -> dict[str, pd.DataFrame]:
    """The last two days are the test rows, and the two before them the validation rows."""
    log = pd.concat(map(pd.read_parquet, sorted((folder / "logs").glob("*.parquet"))))
    for file, key in (("users", "user_id"), ("videos", "video_id")):
        table = pd.read_parquet(folder / f"{file}.parquet")
        log = log.merge(table[[key, *table.columns.difference(log.columns)]], "left", key)
    log = log.sort_values("time_ms", kind="stable").assign(hour=log.hourmin // 100)
    times = pd.to_datetime(log.time_ms, unit="ms", utc=True).dt.tz_convert("Asia/Shanghai")
    age = (times.max().normalize() - times.dt.normalize()).dt.days
    features = [name for names in columns(folder).values() for name in names]
    splits = {}
    for name, chosen in zip(SPLITS, (age >= 4, age.isin([2, 3]), age < 2), strict=True):
        splits[name] = log.loc[chosen, [*LABELS, *features]].reset_index(drop=True)
        splits[name].to_parquet(out / f"{name}.parquet")
    return splits


def recipe(folder: Path, splits: Path, seed: int = 0, **sections: dict[str, Any]) -> Recipe:
    """For the files that ``write_splits`` wrote to ``splits``."""
    keys = zip(("paths", "val_paths", "test_paths"), SPLITS, strict=True)
    data = {key: [str(splits / f"{name}.parquet")] for key, name in keys} | columns(folder)
    data |= {"label": LABELS[0], "list_separator": ",", "group": "user_id"}
    return parse_recipe({"seed": seed, **sections, "data": data | sections.get("data", {})})
