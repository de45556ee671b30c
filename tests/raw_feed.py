"""A generated feed of raw events: impressions, their clicks apart, and two side tables."""

from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd

USERS, ITEMS, GENRES = 150, 80, 4
FIRST_DAY = date(2024, 3, 1)
HISTORY = "features.histories.liked={of='item', by='user', where={clicked='>= 1'}, last=5}"
RATES = "features.click_rates=['item']"
_APPEAL = np.random.default_rng(0).normal(0, 1, ITEMS)


def day_name(day):
    return (FIRST_DAY + timedelta(days=day)).isoformat()


@dataclass(frozen=True)
class Feed:
    folder: Path
    rows: int = 1500

    @property
    def logs(self):
        return self.folder / "impressions"

    def settings(self, *more, items=True):
        """The label comes from a join, ``level`` from a timed table, the others from a snapshot."""
        joins = [
            f"{{paths='{self.folder}/clicks', on=['id'], fill={{clicked=0}}}}",
            f"{{paths='{self.folder}/users', on=['user'], time='since'}}",
            f"{{paths='{self.folder}/items.parquet', on=['item']}}",
        ]
        return (
            *("data.label=clicked", "data.time=at", "launch.device=cpu", "model.embedding_dim=8"),
            f"data.numbers={['level', 'stock'] if items else ['level']}",
            f"data.categories={['user', 'item', 'genre'] if items else ['user', 'item']}",
            f"data.joins=[{', '.join(joins if items else joins[:2])}]",
            *more,
        )

    def events(self, day):
        random = np.random.default_rng([1, day])
        user, item = (random.integers(count, size=self.rows) for count in (USERS, ITEMS))
        slot = random.integers(4, size=self.rows)
        logit = _APPEAL[item] + 1.5 * (user % GENRES == item % GENRES) - 0.3 * slot - 0.8
        return pd.DataFrame(
            {
                "id": [f"{day}-{n}" for n in range(self.rows)],
                "at": _start(day) + np.sort(random.integers(86_400, size=self.rows)),
                "user": [f"u{n}" for n in user],
                "item": [f"i{n}" for n in item],
                "slot": slot,
                "clicked": (random.random(self.rows) < 1 / (1 + np.exp(-logit))).astype(int),
            }
        )

    def deliver(self, *days):
        """Each day's files, and the snapshot of the last one."""
        for day in days:
            events, random = self.events(day), np.random.default_rng([2, day])
            self.write(f"impressions/{day_name(day)}", events.drop(columns="clicked"))
            self.write_clicks(day, events)
            users = {"user": [f"u{n}" for n in range(USERS)], "since": _start(day) - 1}
            self.write(f"users/{day_name(day)}", users | {"level": random.integers(1, 9, USERS)})
        self.write("items", self.items(days[-1]))

    def items(self, day):
        numbers = np.arange(ITEMS)
        return pd.DataFrame(
            {
                "item": [f"i{n}" for n in numbers],
                "genre": [f"g{n % GENRES}" for n in numbers],
                "stock": np.random.default_rng([3, day]).integers(1, 100, ITEMS).astype(float),
                "look": [[each, 1.0] for each in _APPEAL],
            }
        )

    def write_clicks(self, day, events):
        self.write(f"clicks/{day_name(day)}", events.loc[events.clicked == 1, ["id", "clicked"]])

    def write(self, name, table):
        (path := self.folder / f"{name}.parquet").parent.mkdir(parents=True, exist_ok=True)
        pd.DataFrame(table).to_parquet(path, index=False)


def _start(day):
    return int(datetime.fromisoformat(day_name(day)).replace(tzinfo=UTC).timestamp())
