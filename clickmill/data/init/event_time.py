"""Finding the columns that hold times, and choosing the one that is the event time."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickmill.config.data import DataConfig
from clickmill.core.errors import UserError
from clickmill.data.init import names
from clickmill.data.init.column import SampledColumn
from clickmill.scorer.times import formats_of, to_times

DAY = 86_400 * 10**6
_YEAR = 365 * DAY
_MOST_YEARS = 25
_YEAR_1990 = 20 * _YEAR


@dataclass(frozen=True)
class TimeColumn:
    """A sampled column that holds times."""

    name: str
    #: Every ``time_format`` that parses it, and its microseconds under the first; -1 where missing.
    formats: list[str | None]
    instants: np.ndarray

    @property
    def span(self) -> int:
        return int(np.ptp(self.instants[self.instants >= 0]))

    @property
    def has_hours(self) -> bool:
        """Whether it is finer than days. Daylight saving gives midnight two values in UTC."""
        return len(np.unique(self.instants[self.instants >= 0] % DAY)) > 2

    @property
    def is_relative(self) -> bool:
        """Whether it counts from a start of its own, so that it tells no hour or weekday."""
        return bool(self.instants.max() < _YEAR_1990)

    @property
    def distinct(self) -> int:
        return len(np.unique(self.instants))

    @property
    def missing(self) -> float:
        return float(np.mean(self.instants < 0))


def find_times(sample: Sequence[SampledColumn], config: DataConfig) -> Iterator[TimeColumn]:
    """Yield every column of the sample that holds times."""
    for column in sample:
        if column.name == config.time:
            yield _parse_configured(column, config)
            continue
        is_named = names.is_time(column.name)
        if not len(column.text) or (names.is_id(column.name) and not is_named):
            continue
        typed, parsed = pa.types.is_temporal(column.values.type), {}
        formats = formats_of(column.values if typed else column.examples)
        for time_format in [config.time_format, *formats] if config.time_format else formats:
            with suppress(ValueError, pa.ArrowException):
                parsed[time_format] = to_times(column.values, time_format, config.timezone, False)
        if config.time_format and config.time_format in parsed:
            if is_named or formats:
                parsed = {config.time_format: parsed[config.time_format]}
            else:  # Under a unit, any count would pass for a time.
                continue
        if not parsed and names.is_timestamp(column.name) and column.distinct > 2:
            with suppress(ValueError, pa.ArrowException):
                if (seconds := to_times(column.values, "s", "UTC", False)).max() < _YEAR_1990:
                    parsed["s"] = seconds
        if parsed:
            times = TimeColumn(column.name, [*parsed], next(iter(parsed.values())))
            if typed or is_named or _looks_like_times(column, times):
                yield times


def choose_event_time(
    found: Sequence[TimeColumn], sample: Sequence[SampledColumn]
) -> TimeColumn | None:
    """Pick the column likeliest to be the impression's time, not an upload's or a purchase's.

    A log's only time is taken whatever its span and order, unless it is a user's or an item's date.
    """
    own = [t for t in found if t.missing <= 0.1 and t.span and not _is_attribute(t, sample)]
    if len(own) == 1:
        return own[0]

    def is_likely(times: TimeColumn) -> bool:
        rank, is_sorted = names.event_time_rank(times.name), np.all(np.diff(times.instants) >= 0)
        return bool(rank > 1 or (rank and (is_sorted or times.has_hours)))

    likely = [*filter(is_likely, own)]
    likely.sort(key=lambda t: (t.missing > 0, -names.event_time_rank(t.name), -t.distinct))
    if not likely or likely[0].has_hours:
        return next(iter(likely), None)
    # Where one column has only the date, another may have the same moment in full.
    for times in likely:
        is_near = np.mean(np.abs(times.instants - likely[0].instants) < 2 * DAY) > 0.95
        if times.has_hours and not times.missing and is_near:
            return times
    return likely[0]


def _is_attribute(times: TimeColumn, sample: Sequence[SampledColumn]) -> bool:
    """Whether it is a date of the user or the item: by its name, or as each of them has one."""
    if names.is_attribute_time(times.name):
        return True
    rank = names.event_time_rank(times.name)
    # A user who comes once has one date too, but seldom in a log of years.
    of_users = rank < 2 and times.span > _YEAR
    owners = (c for c in sample if names.is_item(c.name) or (of_users and names.is_person(c.name)))
    return rank < 3 and any(owner.determines(times.instants) for owner in owners)


def _parse_configured(column: SampledColumn, config: DataConfig) -> TimeColumn:
    try:
        instants = to_times(column.values, config.time_format, config.timezone, False)
    except (ValueError, pa.ArrowException) as error:
        raise UserError(f"data.time, column {column.name}: {error}.") from None
    if np.all(instants < 0):
        raise UserError(f"data.time: the column {column.name} is empty. Choose another.")
    return TimeColumn(column.name, [config.time_format], instants)


def _looks_like_times(column: SampledColumn, times: TimeColumn) -> bool:
    """Whether the values alone show times. Ids and amounts can also parse as Unix times."""
    if not pc.all(pc.match_substring_regex(column.examples, r"^[\d.eE+]+$")).as_py():
        return True
    counts_up = np.ptp(np.diff(times.instants)) == 0 if len(times.instants) > 1 else True
    named_otherwise = names.is_code(column.name) or names.is_quantity(column.name)
    # Over years, only values that seldom repeat are times. A user's or an item's id repeats.
    longest = _MOST_YEARS * _YEAR if times.distinct > len(times.instants) / 4 else _YEAR
    spans_a_log = DAY // 24 <= times.span < longest
    return not (named_otherwise or counts_up) and spans_a_log and times.distinct > 2
