"""Checks of event times that take all of a run's files: outliers, and spellings that differ."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date, timedelta
from itertools import dropwhile
from typing import Any

import numpy as np

from clickmill.core.errors import UserError
from clickmill.data.shards.days import YEAR_AHEAD
from clickmill.data.shards.file_shards import days_in, shared_rivals
from clickmill.data.shards.timeline import add_up, typical_day
from clickmill.formats.manifests import Source
from clickmill.schema.columns import Clock
from clickmill.schema.rules import END, DayRows
from clickmill.scorer.times import MANY_ROWS, QUARTER_HOUR, Trait

#: For outliers in time: a gap before a log, in days, that is too long to be an outage.
_YEARS_BEFORE = 1000
#: Rows beyond a gap are few if they are at most this share of a day's, or of all rows.
_FEW = 0.01
#: Times that were read in too fine a unit lie in 1970.
_FIRST_YEAR = 1971
_USUAL_OF_DAYS = 7
#: So much of a usual day is more than the rows of one instant.
_PART_OF_DAY = 0.1
#: After a pause of a weekend, this many rows are the start of a real day.
_PAUSE_DAYS, _FIRST_ROWS = 3, 4


def refuse_ambiguous_times(clock: Clock | None, manifests: Sequence[dict[str, Any]]) -> None:
    """Raise if every time reads both as Unix seconds and as a date. A few may do so by chance."""
    if clock and (rivals := shared_rivals([each for each in manifests if each["rows"]])):
        raise UserError(
            f"Every value in the column {clock.column} reads both as Unix seconds and as a "
            f'date in the form {rivals[0]}. Set data.time_format to "{rivals[0]}", or to "s".'
        )


def with_traits(clock: Clock, files: Mapping[str, dict[str, Any]]) -> Clock:
    """The clock with the traits of these parsed files, by path. Raises if one has lost a trait."""
    days = {path: days_in(manifest) for path, manifest in files.items()}
    totals = add_up(days.values())
    # A log that was cut just after midnight has a few rows of that instant alone.
    many = max(MANY_ROWS, _PART_OF_DAY * typical_day([day.rows for day in totals.values()]))
    cut_days = _days_of_one_instant(totals, many)
    first_with: dict[str, str] = {}
    for path in sorted(files, key=lambda path: [day.first for day in days[path].values()]):
        own = files[path]["traits"]
        first_with = dict.fromkeys(own, path) | first_with
        is_cut = (Trait.HOUR not in own and files[path]["rows"] >= many) or cut_days & {*days[path]}
        has_lost = Trait.DATE in own or (is_cut and Trait.MINUTE in first_with)
        if has_lost and Trait.HOUR in first_with:
            raise UserError(
                f"{path}, column {clock.column}: its times have lost their hours, which "
                f"{_whose(first_with[Trait.HOUR], path)} have. Write it again with the whole "
                "times, or leave it out."
            )
    if Trait.OFFSET in first_with and (path := first_with.get(Trait.NO_OFFSET, "")):
        raise UserError(
            f"{path}, column {clock.column}: it has times without an offset, and "
            f"{_whose(first_with[Trait.OFFSET], path)} have one. Add the offsets; otherwise set "
            f'data.time_format to "UTC", or to "local" if those times are in {clock.timezone}.'
        )
    return replace(clock, traits=(*sorted(first_with),))


def _days_of_one_instant(days: Mapping[str, DayRows], many: float) -> set[str]:
    """The days whose many rows all have one time that may be a midnight, after a day of several."""
    later = dropwhile(lambda name: days[name].first == days[name].last, days)
    single = (name for name in later if days[name].first == days[name].last)
    return {n for n in single if days[n].rows >= many and days[n].first % QUARTER_HOUR == 0}


def _whose(other: str, path: str) -> str:
    return "others in it" if other == path else f"those of {other}"


def outlier_limits(files: Mapping[Source, Mapping[str, DayRows]]) -> dict[Source, tuple[int, int]]:
    """For each file that has outliers, the half-open range of times that leaves them out."""
    early, late = _outlier_days(add_up(files.values()))
    limits = _misdated(files)
    for source, days in files.items():
        if days.keys() & (early | late):
            since = max((days[name].last + 1 for name in early & days.keys()), default=0)
            until = min((days[name].first for name in late & days.keys()), default=END)
            limits[source] = since, until
    return limits


def _misdated(files: Mapping[Source, Mapping[str, DayRows]]) -> dict[Source, tuple[int, int]]:
    """The files whose rows are years older than their path's date, if most others' are not."""
    ends = {source: max(days) for source, days in files.items() if days and source.date}
    lags = {s: date.fromisoformat(s.date or "") - date.fromisoformat(ends[s]) for s in ends}
    stale = [source for source, lag in lags.items() if lag.days > _YEARS_BEFORE]
    if 2 * len(stale) > len(lags) or len({source.date for source in lags}) < 2:
        return {}
    return {source: (files[source][ends[source]].last + 1, END) for source in stale}


def _outlier_days(days: Mapping[str, DayRows]) -> tuple[set[str], set[str]]:
    """The dates far before the rest of a log, and far after it, as a wrong clock or unit gives.

    The log's own days decide, because logs may be of any year.
    """
    if len(days) < 2:
        return set(), set()
    names, rows = [*days], np.array([day.rows for day in days.values()])
    dates = [*map(date.fromisoformat, names)]
    # The search goes outwards from the day of the median row, ignoring rows of 1970.
    dated = np.where([day.year >= _FIRST_YEAR for day in dates], rows, 0)
    counted = dated if dated.sum() > _FEW * rows.sum() else rows
    middle = int(np.searchsorted(np.cumsum(counted), counted.sum() / 2))
    start = _first_real_day(dates, rows, middle)
    end = start + _after_last_real_day(dates[start:], rows[start:], middle - start)
    return {*names[:start]}, {*names[end:]}


def _first_real_day(dates: Sequence[date], rows: np.ndarray, middle: int) -> int:
    for first in range(middle, 0, -1):
        is_few = rows[:first].sum() <= max(_FEW * rows.sum(), 1)
        is_far = (dates[first] - dates[first - 1]).days > _YEARS_BEFORE
        if is_far and (is_few or dates[first - 1].year < _FIRST_YEAR):
            return first
    return 0


def _after_last_real_day(dates: Sequence[date], rows: np.ndarray, middle: int) -> int:
    gaps = np.diff([day.toordinal() for day in dates])
    after = np.cumsum(rows[::-1])[::-1]
    tomorrow = date.today() + timedelta(days=1)
    for end in range(middle + 1, len(dates)):
        gap, to_come = gaps[end - 1], dates[end] > tomorrow
        if gap > 1 and to_come and dates[end - 1] <= tomorrow:
            return end
        if gap > YEAR_AHEAD and (to_come or after[end] <= _FEW * after[0]):
            return end
        # A log that thins out has ever longer gaps, and one that has paused begins a new day.
        is_longest = gap > gaps[middle : end - 1].max(initial=1)
        has_resumed = gap <= _PAUSE_DAYS and rows[end] >= _FIRST_ROWS
        usual = np.median(rows[max(end - _USUAL_OF_DAYS, 0) : end])
        if is_longest and not has_resumed and after[end] <= _FEW * usual:
            return end
    return len(dates)
