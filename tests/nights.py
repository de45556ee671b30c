"""A generated shop's daily logs, and the ways in which a night's file goes wrong."""

from datetime import date, timedelta

import numpy as np
import pandas as pd

FIRST_DAY = date(2021, 3, 1)
COLUMNS = (
    "data.label=event",
    'data.positive=["click"]',
    'data.other_labels=["saved"]',
    'data.numbers=["price", "rank"]',
    'data.categories=["user", "item", "city"]',
    "data.lists.seen=3",
)
TIMED = (*COLUMNS, "data.time=at")
CHAIN = ("train.warm_start=models:/criteo@champion", "train.catch_up=true")
_EFFECTS = np.random.default_rng(0).normal(size=(4, 400))


def name_of(day):
    return (FIRST_DAY + timedelta(days=day)).isoformat()


def shop_day(day, rows=6000, seed=0):
    """In time order. Traffic follows the hours, and the items' appeal drifts."""
    random = np.random.default_rng([seed, day])
    busy = 1.2 + np.sin((np.arange(24) - 9) * np.pi / 12)
    seconds = np.sort(3600 * (random.choice(24, rows, p=busy / busy.sum()) + random.random(rows)))
    user, city = random.integers(400, size=rows), random.integers(8, size=rows)
    item = np.minimum(random.exponential(40, rows).astype(int), 199)
    price, rank = random.lognormal(2, 0.6, rows).round(2), random.integers(1, 11, rows)
    turn = day * np.pi / 120
    appeal = np.cos(turn) * _EFFECTS[0, item] + np.sin(turn) * _EFFECTS[1, item]
    logits = 1.1 * appeal + 0.4 * _EFFECTS[2, user] + 0.3 * _EFFECTS[3, city] - 0.15 * rank
    logits += 0.2 - 0.5 * np.log(price / 7) + random.normal(0, 0.03) - 0.6
    saving = 0.9 * _EFFECTS[3, item] - 0.1 * rank - 1.4
    clicked, saved = random.random((2, rows)) < 1 / (1 + np.exp(-np.stack([logits, saving])))
    return pd.DataFrame(
        {
            "at": pd.Timestamp(name_of(day)) + pd.to_timedelta(seconds.round(3), "s"),
            "event": np.where(clicked, "click", "view"),
            "saved": saved.astype(int),
            "price": price,
            "rank": rank,
            "user": user,
            "item": item,
            "city": city,
            "seen": [*random.integers(200, size=(rows, 3))],
        }
    )


def deliver(folder, day, frame):
    folder.mkdir(parents=True, exist_ok=True)
    frame.to_parquet(path := folder / f"{name_of(day)}.parquet", index=False)
    return path


def _some(frame, share):
    return np.random.default_rng(len(frame)).random(len(frame)) < share


def _clicked(frame):
    return frame.event == "click"


def leaking(frame, share=1.0):
    """The price is that of the order where there was a click."""
    return frame.assign(
        price=frame.price.mask(_clicked(frame) & _some(frame, share), frame.price * 9)
    )


def leaking_id(frame):
    return frame.assign(city=frame.city.mask(_clicked(frame) & _some(frame, 0.6), 3))


def leaking_gap(frame):
    return frame.assign(rank=frame["rank"].mask(_clicked(frame) & _some(frame, 0.7)))


def leaking_list(frame):
    """The history ends with the shop's page for thanks."""
    pairs = zip(frame.seen, _clicked(frame), strict=True)
    return frame.assign(seen=[[*seen[:2], 999] if clicked else [*seen] for seen, clicked in pairs])


def leaking_second_label(frame):
    return frame.assign(price=frame.price.mask(frame.saved == 1, frame.price / 8))


def shuffled_labels(frame):
    return frame.assign(event=np.random.default_rng(0).permutation(frame.event))


def second_label_zero(frame):
    return frame.assign(saved=0)


def second_label_missing(frame):
    return frame.assign(saved=np.nan)


def late_clicks(frame, hours=8, share=0.25):
    late = (frame["at"].dt.hour >= 24 - hours) & _some(frame, share)
    return frame.assign(event=frame.event.mask(late, "view"))


def respelt(frame, share=0.4):
    return frame.assign(event=frame.event.mask(_clicked(frame) & _some(frame, share), "tap"))


def stray_time(frame, days=3650):
    return frame.assign(at=frame["at"].mask(frame.index == 100, frame["at"] + timedelta(days=days)))


def repeating(frame, yesterday, share=1.0):
    return pd.concat([yesterday[_some(yesterday, share)], frame], ignore_index=True)
