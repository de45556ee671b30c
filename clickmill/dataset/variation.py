"""How much a feed's days differ by nature, so that the data checks ask only for what is unusual.

Where users come in bursts, a day's rows are far fewer independent pieces of evidence than they
seem. Its click rate and its columns then swing with whoever came that day.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median_low
from typing import Self

from clickmill.dataset.anomalies import (
    SIGMAS,
    Measure,
    Symptom,
    feature_for,
    has_frequent_ids,
    shift,
)
from clickmill.dataset.profiles import Profile

#: With fewer days, a fault cannot be told from a habit.
FEWEST_DAYS = 4
_MOST_DAYS = 30
#: A column turns over if its frequent ids lose this share of their rows on a typical day.
_TURNOVER = 0.7
#: Sizes are uneven if a typical day is this factor away from each of the two before it.
_UNEVEN = 1.2
#: The median of a normal variable's absolute value, in standard deviations.
_MEDIAN_SIGMAS = 0.674

_MEASURED_AS: dict[Measure, Measure] = {"ids": "shift", "hours": "rate"}

Key = tuple[Measure, str]


@dataclass(frozen=True)
class Variation:
    """A feed's typical changes from day to day. A steady feed has the defaults."""

    #: The id columns, such as the user, whose frequent ids are others each day.
    turnover: tuple[str, ...] = ()
    #: The rows that one such id brings, on average over the rows.
    burst_rows: float = 0.0
    #: By measure, the standard deviation of one burst. It is at most that of a coin.
    spread: dict[Key, float] = field(default_factory=dict)
    is_uneven: bool = False

    @classmethod
    def of(cls, days: Sequence[Profile]) -> Self:
        """A day's change is the lesser from either day before it, so a fault counts once."""
        if len(days) < FEWEST_DAYS:
            return cls()
        sizes = [
            min(abs(math.log(day.rows / old.rows)) for old in two) for day, two in _pairs(days)
        ]
        is_uneven = len(sizes) > FEWEST_DAYS and median_low(sizes) > math.log(_UNEVEN)
        least = sorted(day.rows for day in days)[-_MOST_DAYS:][0]
        days = [day for day in days if day.rows >= least][-_MOST_DAYS:]
        changes: dict[Key, list[tuple[float, float]]] = defaultdict(list)
        for day, two in _pairs(days):
            moves = [dict(_distances(day, old)) for old in two]
            rows = math.sqrt(1 / day.sampled + 1 / two[-1].sampled)
            for key in moves[0].keys() & moves[-1].keys():
                changes[key].append((min(each[key] for each in moves), rows))
        usual = {key: own for key, own in changes.items() if 2 * len(own) >= len(days)}
        turnover = sorted(
            name
            for (measure, name), own in usual.items()
            if measure == "ids" and median_low(moved for moved, _ in own) > _TURNOVER
        )
        if not turnover:
            return cls(is_uneven=is_uneven)
        burst = max(_burst_rows(days, name) for name in turnover)
        spread = {
            # The lesser of two changes is about two thirds of either.
            key: min(
                1.5 * median_low(a / b for a, b in own) / math.sqrt(burst) / _MEDIAN_SIGMAS, 0.5
            )
            for key, own in usual.items()
        }
        return cls((*turnover,), burst, spread, is_uneven)

    def explains(self, symptom: Symptom, day: Profile, baseline: Profile) -> bool:
        """Whether this feed's days differ so much by themselves."""
        if symptom.measure == "rows":
            return self.is_uneven
        if symptom.measure == "ids" and symptom.name in self.turnover:
            return True
        measure = _MEASURED_AS.get(symptom.measure, symptom.measure)
        bursts = sum(self.burst_rows / each.sampled for each in (day, baseline))
        spread = self.spread.get((measure, symptom.name), 0)
        return symptom.distance < SIGMAS * spread * math.sqrt(bursts)

    def describe(self) -> str:
        """The habits, as a clause."""
        habits = []
        if self.turnover:
            habits.append(f"the frequent ids of {', '.join(self.turnover)} are others each day")
        if self.is_uneven:
            habits.append("the days' sizes are uneven")
        return ", and ".join(habits)


def _pairs(days: Sequence[Profile]) -> Iterator[tuple[Profile, Sequence[Profile]]]:
    return ((day, days[max(place - 2, 0) : place]) for place, day in enumerate(days) if place)


def _distances(day: Profile, old: Profile) -> Iterator[tuple[Key, float]]:
    for name in day.columns.keys() & old.columns.keys():
        ours, theirs = day.columns[name], old.columns[name]
        yield ("missing", name), abs(ours.missing - theirs.missing)
        if (moved := shift(ours, theirs)) is not None:
            yield ("shift", name), moved
            if not ours.is_number and has_frequent_ids(theirs, min(day.sampled, old.sampled)):
                yield ("ids", name), moved
    for label in day.labels.keys() & old.labels.keys():
        new, before = day.labels[label], old.labels[label]
        yield ("rate", label), abs(new.rate - before.rate)
        for name in new.strengths.keys() & before.strengths.keys():
            moved = abs(new.strengths[name] - before.strengths[name])
            yield ("strength", feature_for(name, label)), moved


def _burst_rows(days: Sequence[Profile], name: str) -> float:
    return median_low(
        max(day.sampled * sum(share**2 for share in day.columns[name].shares.values()), 1)
        for day in days
        if name in day.columns
    )
