"""How one profile differs from another by more than chance and the recipe's limits."""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np

from clickmill.config.checks import ChecksConfig
from clickmill.dataset.profiles import (
    ColumnProfile,
    Profile,
    median_of,
)

#: A difference must also be this many standard errors, so that a small day raises no false alarm.
_SIGMAS = 5
#: Columns that are closer than this to their baseline are not suspected of a swap.
_SWAP_DISTANCE = 0.1
#: Ids that are frequent for less than this share of a column say too little about it.
_LEAST_FREQUENT_SHARE = 0.05
_FEWEST_VALUES = 100


def coming_or_going(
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


def problems_of(
    day: Profile,
    baseline: Profile,
    limits: ChecksConfig,
    whole_day: bool,
    optional: Sequence[str] = (),
) -> list[str]:
    """``whole_day`` is False for held-out files and unfinished days, which may be of any size."""
    problems = []
    if whole_day and day.rows < limits.min_rows_share * baseline.rows:
        problems.append(
            f"it has {day.rows:,} rows, against the usual {baseline.rows:,} (checks.min_rows_share)"
        )
    rate, expected = day.clicks / day.rows, baseline.clicks / baseline.rows
    factor = limits.max_click_rate_factor
    error = math.sqrt(max(rate, expected) * (1 / day.rows + 1 / baseline.rows))
    beyond_chance = abs(rate - expected) > _SIGMAS * error
    if beyond_chance and not expected / factor <= rate <= expected * factor:
        problems.append(
            f"its click rate is {rate:.2%}, against the usual {expected:.2%} "
            "(checks.max_click_rate_factor)"
        )
    excused = {*limits.ignore_columns, *coming_or_going(day, baseline, limits, optional)}
    names = [name for name in day.columns if name in baseline.columns and name not in excused]
    swapped = set()
    for first, second in _swaps(day, baseline, names):
        problems.append(f"the columns {first} and {second} look swapped")
        swapped |= {first, second}
    for name in names:
        if name not in swapped and (problem := column_problem(name, day, baseline, limits)):
            problems.append(problem)
    return problems


def shift(new: ColumnProfile, old: ColumnProfile) -> float | None:
    """From 0, the same distribution, to 1, nothing in common. None with too little to go on."""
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


def column_problem(name: str, day: Profile, baseline: Profile, limits: ChecksConfig) -> str | None:
    new, old = day.columns[name], baseline.columns[name]
    noise = _noise(day.sampled, baseline.sampled)
    expected_values = day.sampled * (1 - old.missing)
    if new.missing == 1 and old.missing < 0.95 and expected_values >= _FEWEST_VALUES:
        return (
            f"the column {name} is empty, where usually {1 - old.missing:.0%} of rows have a value"
        )
    if abs(new.missing - old.missing) > max(limits.max_missing_change, noise):
        return (
            f"{new.missing:.0%} of the column {name} is missing, against the usual "
            f"{old.missing:.0%} (checks.max_missing_change)"
        )
    values = day.sampled * (1 - new.missing), baseline.sampled * (1 - old.missing)
    if min(values) < _FEWEST_VALUES:
        return None
    if new.constant and not old.constant and max(old.shares.values(), default=0) < 0.9:
        return f"the column {name} has one value in every row, where usually it varies"
    moved = shift(new, old) or 0
    if new.is_number and moved > max(limits.max_number_shift, _noise(*values)):
        return (
            f"the column {name} has shifted by {moved:.2f}; its median is about "
            f"{median_of(new):.3g}, against the usual {median_of(old):.3g} "
            "(checks.max_number_shift)"
        )
    # A small sample misses frequent ids by chance, and a small baseline takes rare ones for them.
    sure = sum(share for share in old.shares.values() if share * min(values) >= 10)
    if not new.is_number and moved > limits.max_id_shift and sure >= sum(old.shares.values()) / 5:
        return (
            f"the frequent ids of the column {name} have lost {moved:.0%} of their rows to other "
            "ids (checks.max_id_shift)"
        )
    return None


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
    """What two samples' shares can differ by through chance."""
    return _SIGMAS * 0.5 * math.sqrt(1 / first + 1 / second)
