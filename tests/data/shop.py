"""A generated click log that is not Criteo's. Nearly all of its signal lies in a list column."""

import numpy as np
import pandas as pd

TAGS = [f"{word}{number}" for word in ("猫", "épicé", "звук", "tag ") for number in range(10)]
CITIES = ["東京", "São Paulo", "Zürich", "القاهرة", 'The "Big" Apple, NY', "NA", None]


def shop_rows(rows, seed=0):
    """The frame, and each row's true logit."""
    random = np.random.default_rng(seed)
    lists = [
        [*random.choice(len(TAGS), size, replace=False)] for size in random.integers(0, 5, rows)
    ]
    logits = np.array([sum(1.5 if tag % 2 else -1.5 for tag in tags) - 1.0 for tags in lists])
    clicked = random.random(rows) < 1 / (1 + np.exp(-logits))
    frame = {
        "request": [f"=r{seed}-{number}" for number in range(rows)],
        "when": pd.date_range("2030-01-01", periods=rows, freq="s").astype(str),
        "clicked": clicked.astype(int),
        "цена": np.round(random.lognormal(3, 1, rows), 2),
        "都市": random.choice(np.array(CITIES, object), rows),
        "shop.id": np.where(random.random(rows) < 0.1, np.nan, random.integers(1, 30, rows)),
        "étiquettes": [[TAGS[tag] for tag in tags] for tags in lists],
        "seconds on page": np.where(clicked, random.integers(1, 900, rows), np.nan),
    }
    return pd.DataFrame(frame), logits


def as_csv(frame, mark="|", **options):
    joined = frame.assign(étiquettes=frame["étiquettes"].map(mark.join))
    return joined.to_csv(index=False, **options)
