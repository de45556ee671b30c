"""``data.position`` beside its alternatives, on generated rows with a planted position bias.

python -m benchmarks.position
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import clickmill
from benchmarks.comparison import Figure, report
from benchmarks.stages import run_stages
from clickmill.config.recipe import parse_recipe

_ITEMS, _USERS = 500, 50


@dataclass(frozen=True)
class Design:
    """How a page's items are ordered, and how their places change their clicks."""

    places: int = 10
    #: The logging policy sorts a page by this share of the relevance, plus two errors.
    knowledge: float = 1.0
    #: The errors' spreads: one that it always makes about an item, and one for each impression.
    error: float = 0.8
    noise: float = 1.0
    #: The place n, from 0, is looked at with a chance of (n + 1) to the minus this.
    steepness: float = 1.0
    #: Whether that factor applies to a click's odds, and not to its probability.
    on_odds: bool = True


DESIGNS = {
    "odds fall as 1/n": Design(),
    "probabilities fall as 1/n": Design(on_odds=False),
    "little shuffling": Design(noise=0.5),
    "a mild bias": Design(steepness=0.4),
    "50 places": Design(places=50, steepness=0.7, on_odds=False),
    "no lasting errors": Design(error=0, on_odds=False),
    "sorted by popularity": Design(knowledge=0, error=1, on_odds=False),
    "a random order": Design(knowledge=0, error=0, on_odds=False),
}


def impressions(rows: int, design: Design, seed: int) -> pd.DataFrame:
    """A log in which better items tend to be shown higher. ``relevance`` is the true logit."""
    world, random = np.random.default_rng(0), np.random.default_rng([1, seed])
    quality, traits, tastes = (world.normal(size=n) for n in (_ITEMS, _ITEMS, _USERS))
    shape = (rows // design.places, design.places)
    item, price = random.integers(_ITEMS, size=shape), random.random(shape)
    user = random.integers(_USERS, size=(shape[0], 1)).repeat(design.places, axis=1)
    relevance = 0.8 * quality[item] + 0.4 * traits[item] * tastes[user] - price
    errors = design.error * world.normal(size=_ITEMS)[item] + design.noise * random.normal(
        size=shape
    )
    slot = (-design.knowledge * relevance - errors).argsort().argsort()
    seen, odds = (slot + 1.0) ** -design.steepness, np.exp(relevance)
    chance = seen * odds / (1 + (seen * odds if design.on_odds else odds))
    columns = {"label": (random.random(shape) < chance).astype(int), "user": user, "item": item}
    columns |= {"price": price, "slot": slot, "relevance": relevance}
    return pd.DataFrame({name: values.ravel() for name, values in columns.items()})


def agreements(
    train: Callable[[dict[str, Any]], Callable[[pd.DataFrame], np.ndarray]], rows: pd.DataFrame
) -> dict[str, float]:
    """By use of the position, the rank correlation of the rows' scores with their relevance.

    ``train`` takes the recipe's ``[data]``, and returns the function that scores rows.
    """
    data = {"categories": ["user", "item"], "numbers": ["price"]}
    as_feature = train(data | {"categories": ["user", "item", "slot"]})
    scores = {
        "data.position": train(data | {"position": "slot"})(rows.drop(columns="slot")),
        "a feature, scored first": as_feature(rows.assign(slot=0)),
        "a feature, scored in the middle": as_feature(rows.assign(slot=rows.slot.max() // 2)),
        "a feature, scored as missing": as_feature(rows.assign(slot=None)),
        "left out": train(data)(rows),
    }
    truth = rows.relevance.rank().to_numpy()
    return {name: np.corrcoef(pd.Series(s).rank(), truth)[0, 1] for name, s in scores.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--seeds", type=int, default=3)
    given, lines = parser.parse_args(), []
    for name, design in DESIGNS.items():
        margins = []
        for seed in range(given.seeds):
            found = _measure(design, given.rows, seed)
            print(f"{name}, seed {seed}:", "; ".join(f"{k} {v:.4f}" for k, v in found.items()))
            margins.append(found.pop("data.position") - max(found.values()))
        lines.append(Figure(f"Rank correlation gained, {name}", margins, "+.4f", least=0))
    return report(lines)


def _measure(design: Design, rows: int, seed: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        impressions(rows, design, seed).to_parquet(log := f"{folder}/log.parquet")

        def train(data: dict[str, Any]) -> Callable[[pd.DataFrame], np.ndarray]:
            recipe = parse_recipe({"seed": seed, "data": data | {"paths": [log]}})
            export = run_stages(Path(folder, "store"), recipe, "export")["export"]
            return clickmill.load(export.path).predict

        return agreements(train, impressions(20_000, design, seed + 1000))


if __name__ == "__main__":
    sys.exit(main())
