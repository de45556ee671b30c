"""A feed's normal variation from day to day, which the data checks must not take for a fault.

Where users come in bursts, a day's rows are far fewer independent pieces of evidence than they
seem. Its click rate and its columns then swing with whoever came that day.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median_low
from typing import Self

from clickmill.data.quality.anomalies import (
    SIGMAS,
    Measure,
    Symptom,
    feature_for,
    has_frequent_ids,
    shift,
)
from clickmill.data.quality.profiles import Profile

#: With fewer days, a fault cannot be told from normal variation.
FEWEST_DAYS = 4
_MOST_DAYS = 30
#: A column turns over if its frequent ids lose this share of their rows on a typical day.
_TURNOVER = 0.7
#: Sizes are uneven if a typical day is this factor away from each of the two before it.
_UNEVEN = 1.2
#: A normal variable's standard deviation over the median of the lesser of two absolute values.
_OF_THE_LESSER = 2.2
#: A column also turns over if, on this many days, this share of its frequent ids was new.
_OFTEN, _ALL_NEW = 3, 0.9

_MEASURED_AS: dict[Measure, Measure] = {"ids": "shift", "hours": "rate"}

Key = tuple[Measure, str]


@dataclass(frozen=True)
class Variation:
    """A feed's typical changes from day to day. A steady feed has the defaults."""

    #: The id columns, such as the user, whose frequent ids are often new.
    turnover: tuple[str, ...] = ()
    #: The rows that one such id brings, on average over the rows.
    burst_rows: float = 0.0
    #: By measure, the standard deviation of one burst. It is at most that of a coin.
    spread: dict[Key, float] = field(default_factory=dict)
    is_uneven: bool = False

    @classmethod
    def of(cls, days: Sequence[Profile]) -> Self:
        """Estimate the variation of these days.

        A day's change is the smaller of those from the two days before it, so a fault counts once.
        """
        sizes = [
            min(abs(math.log(day.rows / old.rows)) for old in two) for day, two in _pairs(days)
        ]
        is_uneven = len(sizes) > FEWEST_DAYS and median_low(sizes) > math.log(_UNEVEN)
        least = sorted(day.rows for day in days)[-_MOST_DAYS:][0]
        largest = [day for day in days if day.rows >= least][-_MOST_DAYS:]
        changes = _changes(largest) if len(days) >= FEWEST_DAYS else {}
        daily = [
            name
            for (measure, name), own in changes.items()
            if measure == "ids" and median_low(moved for moved, _ in own) > _TURNOVER
        ]
        turnover = (*sorted({*daily, *_often_replaced(days)}),)
        if not daily:
            return cls(turnover, is_uneven=is_uneven)
        burst = max(_burst_rows(largest, name) for name in daily)
        scale = _OF_THE_LESSER / math.sqrt(burst)
        spread = {
            key: min(scale * median_low(moved / error for moved, error in own), 0.5)
            for key, own in changes.items()
        }
        return cls(turnover, burst, spread, is_uneven)

    def explains(self, symptom: Symptom, day: Profile, baseline: Profile) -> bool:
        """Whether the symptom lies within the feed's normal variation."""
        if symptom.measure == "rows":
            return self.is_uneven
        if symptom.measure == "ids" and symptom.name in self.turnover:
            return True
        measure = _MEASURED_AS.get(symptom.measure, symptom.measure)
        bursts = sum(self.burst_rows / each.sampled for each in (day, baseline))
        spread = self.spread.get((measure, symptom.name), 0)
        return symptom.distance < SIGMAS * spread * math.sqrt(bursts)

    def describe(self) -> str:
        """How the feed varies, as a clause for a message."""
        clauses = []
        if self.turnover:
            clauses.append(f"the frequent ids of {', '.join(self.turnover)} are often new")
        if self.is_uneven:
            clauses.append("the days' sizes are uneven")
        return ", and ".join(clauses)


def _pairs(days: Sequence[Profile]) -> Iterator[tuple[Profile, Sequence[Profile]]]:
    """Each day but the first, with up to two days before it."""
    return ((day, days[max(place - 2, 0) : place]) for place, day in enumerate(days) if place)


def _changes(days: Sequence[Profile]) -> dict[Key, list[tuple[float, float]]]:
    """For each measure that most days have: each day's change, and the scale of its rows' error."""
    changes: dict[Key, list[tuple[float, float]]] = defaultdict(list)
    for day, two in _pairs(days):
        moves = [dict(_distances(day, old)) for old in two]
        error = math.sqrt(1 / day.sampled + 1 / two[-1].sampled)
        for key in moves[0].keys() & moves[-1].keys():
            changes[key].append((min(each[key] for each in moves), error))
    return {key: own for key, own in changes.items() if 2 * len(own) >= len(days)}


def _often_replaced(days: Sequence[Profile]) -> list[str]:
    """The id columns that have turned over several times, or on both of only two occasions."""

    def is_replaced(name: str, day: Profile, old: Profile) -> bool:
        theirs = old.columns.get(name)
        if theirs is None or theirs.is_number:
            return False
        is_sure = has_frequent_ids(theirs, min(day.sampled, old.sampled))
        return is_sure and (shift(day.columns[name], theirs) or 0) > _ALL_NEW

    times = Counter(
        name
        for day, two in _pairs(days)
        for name in day.columns
        if all(is_replaced(name, day, old) for old in two)
    )
    return [name for name, count in times.items() if count >= (2 if len(days) == 3 else _OFTEN)]


def _distances(day: Profile, old: Profile) -> Iterator[tuple[Key, float]]:
    for name in day.columns.keys() & old.columns.keys():
        ours, theirs = day.columns[name], old.columns[name]
        yield ("missing", name), abs(ours.missing - theirs.missing)
        if (moved := shift(ours, theirs)) is not None:
            yield ("shift", name), moved
            if not ours.is_number:
                yield ("ids", name), moved
    for label in day.labels.keys() & old.labels.keys():
        new, before = day.labels[label], old.labels[label]
        yield ("rate", label), (rate := abs(new.rate - before.rate))
        for name in new.strengths.keys() & before.strengths.keys():
            # A user's feature seems as strong on a day as that day's users differ in their rates.
            moved = max(abs(new.strengths[name] - before.strengths[name]), rate)
            yield ("strength", feature_for(name, label)), moved


def _burst_rows(days: Sequence[Profile], name: str) -> float:
    return median_low(
        max(day.sampled * sum(share**2 for share in day.columns[name].shares.values()), 1)
        for day in days
        if name in day.columns
    )
