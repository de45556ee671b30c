"""Finding anomalies in a day's size and columns: differences from a baseline beyond chance."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Literal

import numpy as np

from clickmill.config.checks import ChecksConfig
from clickmill.data.quality.profiles import ColumnProfile, Profile, median_of

#: A difference must also be this many standard errors, so that a small day raises no false alarm.
SIGMAS = 5
#: Columns that are closer than this to their baseline are not suspected of a swap.
_SWAP_DISTANCE = 0.1
#: A column's frequent ids must cover this share of its values for a shift to be measured.
_LEAST_FREQUENT_SHARE = 0.05
_FEWEST_VALUES = 100

Measure = Literal["rows", "rate", "value", "missing", "shift", "ids", "strength", "hours"]


@dataclass(frozen=True)
class Symptom:
    """One way in which a day differs from the days before it."""

    text: str
    measure: Measure
    #: The column or label, and how far its measure has moved, from 0 to 1.
    name: str = ""
    distance: float = 1.0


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


def size_symptoms(
    day: Profile, baseline: Profile, limits: ChecksConfig, passed: float
) -> list[Symptom]:
    """A symptom if the day has too few rows, given the share of it that has ``passed``."""
    if day.rows >= limits.min_rows_share * passed * baseline.rows:
        return []
    text = f"it has {day.rows:,} rows, against the usual {baseline.rows:,} (checks.min_rows_share)"
    return [Symptom(text, "rows")]


def column_symptoms(
    day: Profile, baseline: Profile, limits: ChecksConfig, optional: Sequence[str] = ()
) -> list[Symptom]:
    """The symptoms of the columns that are swapped, empty or shifted, at most one for each."""
    excused = {*limits.ignore_columns, *added_or_dropped(day, baseline, limits, optional)}
    names = [name for name in day.columns if name in baseline.columns and name not in excused]
    found, swapped = [], set()
    for first, second in _swaps(day, baseline, names):
        moved = shift(day.columns[first], baseline.columns[first]) or 1
        text = f"the columns {first} and {second} look swapped"
        found.append(Symptom(text, "shift", first, moved))
        swapped |= {first, second}
    others = (column_symptom(name, day, baseline, limits) for name in names if name not in swapped)
    return [*found, *filter(None, others)]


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
    change = abs(new.missing - old.missing)
    expected_values = day.sampled * (1 - old.missing)
    if new.missing == 1 and old.missing < 0.95 and expected_values >= _FEWEST_VALUES:
        text = (
            f"the column {name} is empty, where usually {1 - old.missing:.0%} of rows have a value"
        )
        return Symptom(text, "missing", name, change)
    if change > max(limits.max_missing_change, _noise(day.sampled, baseline.sampled)):
        text = (
            f"{new.missing:.0%} of the column {name} is missing, against the usual "
            f"{old.missing:.0%} (checks.max_missing_change)"
        )
        return Symptom(text, "missing", name, change)
    values = day.sampled * (1 - new.missing), baseline.sampled * (1 - old.missing)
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
