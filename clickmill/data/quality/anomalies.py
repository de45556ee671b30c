"""Anomalies in a day's size and columns, and the feed's normal variation that explains some."""

import math
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from statistics import median_low
from typing import Literal, Self

import numpy as np

from clickmill.config.operations import ChecksConfig
from clickmill.data.quality.profiles import ColumnProfile, Profile, Profiles, median_of

#: A difference must also be this many standard errors, so that a small day raises no false alarm.
SIGMAS = 5
#: Columns that are closer than this to their baseline are not suspected of a swap.
_SWAP_DISTANCE = 0.1
#: A column's frequent ids must cover this share of its values for a shift to be measured.
_LEAST_FREQUENT_SHARE = 0.05
_FEWEST_VALUES = 100
#: With fewer days, a fault cannot be told from normal variation.
FEWEST_DAYS = 4
_MOST_DAYS = 30
#: A column turns over if its frequent ids lose this share of their rows on a typical day.
_TURNOVER = 0.7
#: This share is enough if those ids have many rows each, as with users who stay a few days.
PARTIAL_TURNOVER = 0.3
#: Sizes are uneven if a typical day is this factor away from each of the two before it.
_UNEVEN = 1.2
#: A normal variable's standard deviation over the median of the lesser of two absolute values.
_OF_THE_LESSER = 2.2
#: A column also turns over if, on this many days, this share of its frequent ids was new.
_OFTEN, _ALL_NEW = 3, 0.9

Measure = Literal["rows", "rate", "value", "missing", "shift", "ids", "strength", "hours"]
Key = tuple[Measure, str]
_MEASURED_AS: dict[Measure, Measure] = {"ids": "shift", "hours": "rate"}


@dataclass(frozen=True)
class Symptom:
    """One way in which a day differs from the days before it."""

    text: str
    measure: Measure
    #: The column or label, and how far its measure has moved, from 0 to 1.
    name: str = ""
    distance: float = 1.0


Symptoms = Iterator[Symptom]


def feature_for(feature: str, label: str) -> str:
    """The name under which a feature's strength for a label is measured."""
    return f"{feature} for {label}"


def added_or_dropped(
    day: Profile, baseline: Profile, limits: ChecksConfig, optional: Sequence[str]
) -> list[str]:
    """Columns that have their first values, and optional ones that files gain or lose."""
    found = []
    for name, new in day.columns.items():
        if name in baseline.columns and name not in limits.ignore_columns:
            before = baseline.columns[name].missing
            moved = new.missing == 1 or abs(new.missing - before) > limits.max_missing_change
            if before == 1 or (moved and name in optional):
                found.append(name)
    return found


def size_symptoms(day: Profile, baseline: Profile, limits: ChecksConfig, passed: float) -> Symptoms:
    """A symptom if the day has too few rows, given the share of it that has ``passed``."""
    if day.rows < limits.min_rows_share * passed * baseline.rows:
        text = f"it has {day.rows:,} rows, against the usual {baseline.rows:,}"
        yield Symptom(f"{text} (checks.min_rows_share)", "rows")


def column_symptoms(
    day: Profile, baseline: Profile, limits: ChecksConfig, excused: Container[str]
) -> Symptoms:
    """The symptoms of the columns that are swapped, empty or shifted, at most one for each."""
    names = [name for name in day.columns if name in baseline.columns and name not in excused]
    swapped = set()
    for first, second in _swaps(day, baseline, names):
        moved = shift(day.columns[first], baseline.columns[first]) or 1
        yield Symptom(f"the columns {first} and {second} look swapped", "shift", first, moved)
        swapped |= {first, second}
    others = (column_symptom(name, day, baseline, limits) for name in names if name not in swapped)
    yield from filter(None, others)


def shift(new: ColumnProfile, old: ColumnProfile) -> float | None:
    """The distance between two distributions, from 0 to 1. None if there are too few values.

    For a dense feature it is the Kolmogorov-Smirnov statistic. For ids it is the share of their
    rows that the frequent ids of ``old`` have lost.
    """
    if not old.shares or new.missing == 1:
        return None
    if old.is_number:
        bins = sorted({*new.shares, *old.shares})
        gaps = np.cumsum([new.shares.get(b, 0) - old.shares.get(b, 0) for b in bins])
        return float(np.abs(gaps).max())
    frequent = sum(old.shares.values())
    if frequent < _LEAST_FREQUENT_SHARE:
        return None
    return 1 - sum(min(s, new.shares.get(id, 0)) for id, s in old.shares.items()) / frequent


def column_symptom(
    name: str, day: Profile, baseline: Profile, limits: ChecksConfig
) -> Symptom | None:
    """The first thing that is wrong with a column, if anything is."""
    new, old = day.columns[name], baseline.columns[name]
    change, usual = abs(new.missing - old.missing), 1 - old.missing
    if new.missing == 1 and old.missing < 0.95 and day.sampled * usual >= _FEWEST_VALUES:
        text = f"the column {name} is empty, where usually {usual:.0%} of rows have a value"
        return Symptom(text, "missing", name, change)
    if change > max(limits.max_missing_change, _noise(day.sampled, baseline.sampled)):
        text = (
            f"{new.missing:.0%} of the column {name} is missing, against the usual "
            f"{old.missing:.0%} (checks.max_missing_change)"
        )
        return Symptom(text, "missing", name, change)
    values = day.sampled * (1 - new.missing), baseline.sampled * usual
    if min(values) < _FEWEST_VALUES:
        return None
    moved = shift(new, old)
    if new.constant and not old.constant and max(old.shares.values(), default=0) < 0.9:
        text = f"the column {name} has one value in every row, where usually it varies"
        return Symptom(text, "shift", name, moved or 1)
    if moved is None:
        return None
    if new.is_number and moved > max(limits.max_number_shift, _noise(*values)):
        text = (
            f"the column {name} has shifted by {moved:.2f}; its median is about "
            f"{median_of(new):.3g}, against the usual {median_of(old):.3g} "
            "(checks.max_number_shift)"
        )
        return Symptom(text, "shift", name, moved)
    if not new.is_number and moved > limits.max_id_shift and has_frequent_ids(old, min(values)):
        text = (
            f"the frequent ids of the column {name} have lost {moved:.0%} of their rows to other "
            "ids (checks.max_id_shift)"
        )
        return Symptom(text, "ids", name, moved)
    return None


def has_frequent_ids(column: ColumnProfile, rows: float) -> bool:
    """Whether a sample of this size should show the column's frequent ids again.

    A small sample misses frequent ids by chance, and a small baseline takes rare ones for them.
    """
    sure = sum(share for share in column.shares.values() if share * rows >= 10)
    return sure >= sum(column.shares.values()) / 5


def _swaps(day: Profile, baseline: Profile, names: list[str]) -> Iterator[tuple[str, str]]:
    """Pairs of columns that are each much more like the other's baseline than their own."""

    def distance(new: str, old: str) -> float:
        ours, theirs = day.columns[new], baseline.columns[old]
        if ours.is_number != theirs.is_number:
            return 1
        moved = shift(ours, theirs)
        if moved is None:
            # Without frequent ids of its own, a column has changed if it gained some.
            moved = sum(ours.shares.values()) if not ours.is_number else 1
        return max(moved, abs(ours.missing - theirs.missing))

    floor = max(_SWAP_DISTANCE, _noise(day.sampled, baseline.sampled))
    moved = {name: own for name in names if (own := distance(name, name)) > floor}
    for one, other in combinations(moved, 2):
        if distance(one, other) < moved[one] / 2 and distance(other, one) < moved[other] / 2:
            yield one, other


def _noise(first: float, second: float) -> float:
    """The most that a share can differ by chance between samples of these two sizes."""
    return SIGMAS * 0.5 * math.sqrt(1 / first + 1 / second)


@dataclass(frozen=True)
class Variation:
    """A feed's normal changes from day to day, which are no fault. A steady feed has the defaults.

    Where users come in bursts, a day's rows are far fewer independent pieces of evidence than they
    seem. Its click rate and its columns then swing with whoever came that day.
    """

    #: The id columns, such as the user, whose frequent ids are often new.
    turnover: tuple[str, ...] = ()
    #: The rows that one such id brings, on average over the rows.
    burst_rows: float = 0.0
    #: By measure, the standard deviation of one burst. It is at most that of a coin.
    spread: dict[Key, float] = field(default_factory=dict)
    is_uneven: bool = False

    @classmethod
    def of(cls, days: Profiles) -> Self:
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
        of_ids = {name: own for (measure, name), own in changes.items() if measure == "ids"}
        daily = [name for name, own in of_ids.items() if _turns_over(name, own, largest)]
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


def _pairs(days: Profiles) -> Iterator[tuple[Profile, Profiles]]:
    """Each day but the first, with up to two days before it."""
    return ((day, days[max(place - 2, 0) : place]) for place, day in enumerate(days) if place)


def _changes(days: Profiles) -> dict[Key, list[tuple[float, float]]]:
    """For each measure that most days have: each day's change, and the scale of its rows' error."""
    changes: dict[Key, list[tuple[float, float]]] = defaultdict(list)
    for day, two in _pairs(days):
        moves = [dict(_distances(day, old)) for old in two]
        error = math.sqrt(1 / day.sampled + 1 / two[-1].sampled)
        for key in moves[0].keys() & moves[-1].keys():
            changes[key].append((min(each[key] for each in moves), error))
    return {key: own for key, own in changes.items() if 2 * len(own) >= len(days)}


def _turns_over(name: str, changes: list[tuple[float, float]], days: Profiles) -> bool:
    """Whether an id column's frequent ids change on a typical day, and not just by chance."""
    moved = median_low(each for each, _ in changes)
    sure = [
        has_frequent_ids(day.columns[name], day.sampled / 2) for day in days if name in day.columns
    ]
    return moved > (PARTIAL_TURNOVER if median_low(sure) else _TURNOVER)


def _often_replaced(days: Profiles) -> list[str]:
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


def _burst_rows(days: Profiles, name: str) -> float:
    known = [(day.sampled, day.columns[name].shares) for day in days if name in day.columns]
    return median_low(max(rows * sum(s**2 for s in shares.values()), 1) for rows, shares in known)
