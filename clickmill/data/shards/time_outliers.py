"""Finding event times far outside a log's days, which come from a wrong clock or unit.

The log's own days decide, because logs may be of any year.
"""

from collections.abc import Mapping, Sequence
from datetime import date, timedelta

import numpy as np

from clickmill.data.shards.timeline import add_up
from clickmill.formats.manifests import Source
from clickmill.schema.rules import END, DayRows

#: Gaps, in days, too long to be an outage: after a log, and before it, where rows may be sparse.
YEAR_AHEAD, _YEARS_BEFORE = 300, 1000
#: Rows beyond a gap are few if they are at most this share of a day's, or of all rows.
_FEW = 0.01
#: Times that were read in too fine a unit lie in 1970.
_FIRST_YEAR = 1971
_USUAL_OF_DAYS = 7
#: After a pause of a weekend, this many rows are the start of a real day.
_PAUSE_DAYS, _FIRST_ROWS = 3, 4


def time_limits(files: Mapping[Source, Mapping[str, DayRows]]) -> dict[Source, tuple[int, int]]:
    """For each file that has outliers, the half-open range of times that leaves them out."""
    early, late = _outlier_days(add_up(files.values()))
    limits = {}
    for source, days in files.items():
        if days.keys() & (early | late):
            since = max((days[name].last + 1 for name in early & days.keys()), default=0)
            until = min((days[name].first for name in late & days.keys()), default=END)
            limits[source] = since, until
    return limits


def _outlier_days(days: Mapping[str, DayRows]) -> tuple[set[str], set[str]]:
    """The dates that lie far before the rest of a log, and those far after it."""
    if len(days) < 2:
        return set(), set()
    names, rows = [*days], np.array([day.rows for day in days.values()])
    dates = [*map(date.fromisoformat, names)]
    # The search goes outwards from the day of the median row, ignoring rows of 1970.
    dated = np.where([day.year >= _FIRST_YEAR for day in dates], rows, 0)
    counted = dated if dated.sum() > _FEW * rows.sum() else rows
    middle = int(np.searchsorted(np.cumsum(counted), counted.sum() / 2))
    start = _start(dates, rows, middle)
    end = start + _end(dates[start:], rows[start:], middle - start)
    return {*names[:start]}, {*names[end:]}


def _start(dates: Sequence[date], rows: np.ndarray, middle: int) -> int:
    """The index of the log's first real day."""
    for first in range(middle, 0, -1):
        is_few = rows[:first].sum() <= max(_FEW * rows.sum(), 1)
        is_far = (dates[first] - dates[first - 1]).days > _YEARS_BEFORE
        if is_far and (is_few or dates[first - 1].year < _FIRST_YEAR):
            return first
    return 0


def _end(dates: Sequence[date], rows: np.ndarray, middle: int) -> int:
    """The index after the log's last real day."""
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
