"""Write a generated shop's three tables into the folder ``shop``: events, users and items."""

from pathlib import Path

import numpy as np
import pandas as pd

USERS, ITEMS, EVENTS, DAYS = 2000, 1000, 200_000, 8
#: The last items are in the catalogue, but have never been shown.
NEW_ITEMS = 100

random = np.random.default_rng(0)
content = random.normal(size=(ITEMS, 8))
price = random.lognormal(3, 0.7, ITEMS).round(2)
country = random.integers(4, size=USERS)
taste = 0.4 * random.normal(size=(4, 8))[country] + 0.15 * random.normal(size=(USERS, 8))
age = random.integers(18, 80, USERS)


def true_logit(user, item):
    """How much a user likes an item, wherever on the page it is."""
    liking = (taste[user] * content[item]).sum(axis=-1)
    return liking - 0.5 * np.log(price[item] / 20) + (age[user] - 50) / 50 - 0.5


def main():
    user, item = (
        random.integers(USERS, size=EVENTS),
        random.integers(ITEMS - NEW_ITEMS, size=EVENTS),
    )
    position = random.integers(1, 11, EVENTS)
    chance = 1 / (1 + np.exp(0.5 * np.log(position) - true_logit(user, item)))
    seconds = np.sort(random.integers(DAYS * 86_400, size=EVENTS))
    events = {
        "time": pd.Timestamp("2020-02-01") + pd.to_timedelta(seconds, "s"),
        "user_id": user,
        "item_id": item,
        "position": position,
        "clicked": (random.random(EVENTS) < chance).astype(int),
    }
    users = {"id": range(USERS), "country": np.array(["fr", "de", "jp", "br"])[country], "age": age}
    items = {
        "item_id": range(ITEMS),
        "price": price,
        "embedding": content.astype(np.float32).tolist(),
        "total_clicks": np.bincount(item, events["clicked"], ITEMS).astype(int),
    }
    Path("shop").mkdir(exist_ok=True)
    pd.DataFrame(events).to_csv("shop/events.csv", index=False)
    pd.DataFrame(users).to_csv("shop/users.csv", index=False)
    pd.DataFrame(items).to_parquet("shop/items.parquet")


if __name__ == "__main__":
    main()
