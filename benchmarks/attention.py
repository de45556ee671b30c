"""Attention beside the other poolings, on Amazon's Beauty and on KuaiRand's lists.

    python -m benchmarks.attention --amazon FOLDER --kuairand FOLDER

The first folder holds ``Beauty.txt`` and ``Beauty_item2attributes.json`` (McAuley et al., SIGIR
2015, as prepared for S3-Rec). The second is that of ``benchmarks.ranking``.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import kuairand
from benchmarks.comparison import Figure, report
from benchmarks.stages import run_stages
from clickmill.config.recipe import Recipe, parse_recipe

POOLINGS = ("sum", "mean", "sqrt", "attention")
HISTORY = 20
#: By name: the categories, each list with the category whose table it shares, and ``[train]``.
AMAZON: dict[str, tuple[list[str], dict[str, str], dict[str, Any]]] = {
    "items": (["item"], {"items": "item"}, {}),
    "items, users and attributes": (["user", "item", "kind"], {"items": "item"}, {}),
    "items and their attributes": (["item", "kind"], {"items": "item", "kinds": "kind"}, {}),
    "items, users and attributes, two epochs": (
        ["user", "item", "kind"],
        {"items": "item"},
        {"epochs": 2},
    ),
    "items, three epochs": (["item"], {"items": "item"}, {"epochs": 3}),
}


def write_amazon(folder: Path, out: Path) -> None:
    """Each purchase after a user's first is a click, beside an item drawn at random.

    A user's last purchase is a test row, and the one before it a validation row.
    """
    attributes = json.loads((folder / "Beauty_item2attributes.json").read_text())
    kinds = {int(item): own[-1] for item, own in attributes.items() if own}
    random = np.random.default_rng(0)
    rows: dict[str, list[tuple]] = {split: [] for split in kuairand.SPLITS}
    for line in (folder / "Beauty.txt").read_text().splitlines():
        user, *items = map(int, line.split())
        for place in range(1, len(items)):
            split = {1: "test", 2: "val"}.get(len(items) - place, "train")
            before = items[max(place - HISTORY, 0) : place]
            lists = before, [kinds.get(item, 0) for item in before]
            for label, item in ((1, items[place]), (0, int(random.integers(len(attributes))) + 1)):
                rows[split].append((label, user, item, kinds.get(item, 0), *lists))
    for split, own in rows.items():
        frame = pd.DataFrame(own, columns=["label", "user", "item", "kind", "items", "kinds"])
        frame.to_parquet(out / f"{split}.parquet")


def amazon_recipe(splits: Path, variant: str, pooling: str, seed: int) -> Recipe:
    categories, lists, train = AMAZON[variant]
    keys = zip(("paths", "val_paths", "test_paths"), kuairand.SPLITS, strict=True)
    data: dict[str, Any] = {key: [str(splits / f"{name}.parquet")] for key, name in keys}
    data |= {"categories": categories, "lists": dict.fromkeys(lists, HISTORY)}
    features = {"shared_tables": lists, "pooling": dict.fromkeys(lists, pooling)}
    return parse_recipe({"seed": seed, "data": data, "features": features, "train": train})


def kuairand_recipe(folder: Path, splits: Path, pooling: str, seed: int) -> Recipe:
    owners, poolings = (dict.fromkeys(kuairand.HISTORIES, each) for each in ("video_id", pooling))
    features = {"shared_tables": owners, "pooling": poolings}
    return kuairand.recipe(folder, splits, seed, features=features)


def gains(name: str, recipe: Callable[[str, int], Recipe], root: Path, seeds: int) -> list[float]:
    """For each seed, attention's test AUC less that of the best other pooling."""
    found = []
    for seed in range(seeds):
        trained = (run_stages(root, recipe(each, seed), "train")["train"] for each in POOLINGS)
        aucs = [output.manifest["test"]["auc"] for output in trained]
        shown = (f"{pooling} {auc:.4f}" for pooling, auc in zip(POOLINGS, aucs, strict=True))
        print(f"{name}, seed {seed}: {', '.join(shown)}", flush=True)
        found.append(aucs[-1] - max(aucs[:-1]))
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--amazon", type=Path, required=True)
    parser.add_argument("--kuairand", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    given, lines = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        splits, root = Path(folder), Path(folder, "store")
        write_amazon(given.amazon, splits)
        for variant in AMAZON:
            name, recipe = f"Beauty: {variant}", partial(amazon_recipe, splits, variant)
            found = gains(name, recipe, root, given.seeds)
            lines.append(Figure(f"AUC gained, {name}", found, "+.4f", least=0.01))
        if given.kuairand:
            kuairand.write_splits(given.kuairand, splits)
            recipe = partial(kuairand_recipe, given.kuairand, splits)
            found = gains("KuaiRand", recipe, root, given.seeds)
            # Seeds differ by as much.
            lines.append(Figure("AUC gained, KuaiRand", found, "+.4f", least=-0.003))
    return report(lines)


if __name__ == "__main__":
    sys.exit(main())
