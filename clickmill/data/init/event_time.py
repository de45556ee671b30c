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
from clickmill.data.init.roles import SampledColumn
from clickmill.scorer.times import formats_of, to_times

DAY = 86_400 * 10**6
_YEAR = 365 * DAY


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
        if not len(column.text) or names.is_id(column.name):
            continue
        typed, parsed = pa.types.is_temporal(column.values.type), {}
        for time_format in formats_of(column.values if typed else column.examples):
            with suppress(ValueError, pa.ArrowException):
                parsed[time_format] = to_times(column.values, time_format, config.timezone, False)
        if parsed:
            times = TimeColumn(column.name, [*parsed], next(iter(parsed.values())))
            if typed or names.is_time(column.name) or _looks_like_times(column, times):
                yield times


def choose_event_time(found: Sequence[TimeColumn]) -> TimeColumn | None:
    """Pick the column likeliest to be the impression's time, not an upload's or a purchase's."""

    def is_likely(times: TimeColumn) -> bool:
        rank, is_sorted = names.event_time_rank(times.name), np.all(np.diff(times.instants) >= 0)
        if not rank or times.missing > 0.1 or not times.span:
            return False
        is_plausible = times.span < _YEAR and (rank > 1 or times.has_hours)
        return bool(rank == 3 or is_sorted or is_plausible)

    likely = [*filter(is_likely, found)]
    likely.sort(key=lambda t: (t.missing > 0, -names.event_time_rank(t.name), -t.distinct))
    if not likely or likely[0].has_hours:
        return next(iter(likely), None)
    # Where one column has only the date, another may have the same moment in full.
    for times in likely:
        is_near = np.mean(np.abs(times.instants - likely[0].instants) < 2 * DAY) > 0.95
        if times.has_hours and not times.missing and is_near:
            return times
    return likely[0]


def _parse_configured(column: SampledColumn, config: DataConfig) -> TimeColumn:
    try:
        instants = to_times(column.values, config.time_format, config.timezone)
    except (ValueError, pa.ArrowException) as error:
        raise UserError(f"data.time, column {column.name}: {error}.") from None
    return TimeColumn(column.name, [config.time_format], instants)


def _looks_like_times(column: SampledColumn, times: TimeColumn) -> bool:
    """Whether the values alone show times. Ids and amounts can also parse as Unix times."""
    if not pc.all(pc.match_substring_regex(column.examples, r"^[\d.eE+]+$")).as_py():
        return True
    counts_up = np.ptp(np.diff(times.instants)) == 0 if len(times.instants) > 1 else True
    named_otherwise = names.is_code(column.name) or names.is_quantity(column.name)
    spans_a_log = DAY // 24 <= times.span < _YEAR
    return not (named_otherwise or counts_up) and spans_a_log and times.distinct > 2
