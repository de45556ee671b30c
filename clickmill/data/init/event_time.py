"""Finding the column that holds each row's own time, among all those that hold times."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickmill.config.data import DataConfig
from clickmill.core.errors import UserError
from clickmill.data.init import names
from clickmill.data.init.roles import Sampled
from clickmill.scorer.times import formats_of, to_times

DAY = 86_400 * 10**6
_YEAR = 365 * DAY


@dataclass(frozen=True)
class Times:
    """A column of times."""

    name: str
    #: Each ``time_format`` that reads it, and its instants under the first; -1 where missing.
    formats: list[str | None]
    instants: np.ndarray

    @property
    def span(self) -> int:
        return int(np.ptp(self.instants[self.instants >= 0]))

    @property
    def has_hours(self) -> bool:
        """Whether it is finer than whole days. Midnight moves by an hour in summer."""
        return len(np.unique(self.instants[self.instants >= 0] % DAY)) > 2

    @property
    def distinct(self) -> int:
        return len(np.unique(self.instants))

    @property
    def missing(self) -> float:
        return float(np.mean(self.instants < 0))


def find_times(sample: Sequence[Sampled], config: DataConfig) -> Iterator[Times]:
    """Every column of times."""
    for column in sample:
        if column.name == config.time:
            yield _as_given(column, config)
            continue
        if not len(column.text) or names.is_id(column.name):
            continue
        typed = pa.types.is_temporal(column.values.type)
        if not (formats := formats_of(column.values if typed else column.some)):
            continue
        read = [found for each in formats if (found := _read(column, each, config.timezone))]
        if read and (typed or names.is_time(column.name) or _needs_no_name(column, read[0])):
            yield Times(column.name, [each.formats[0] for each in read], read[0].instants)


def choose_event_time(found: Sequence[Times]) -> Times | None:
    """The likeliest to be the time of the impression, and not that of an upload or a purchase."""

    def is_likely(times: Times) -> bool:
        rank, is_sorted = names.event_time_rank(times.name), np.all(np.diff(times.instants) >= 0)
        if not rank or times.missing > 0.1 or not times.span:
            return False
        return bool(
            rank == 3 or is_sorted or (times.span < _YEAR and (rank > 1 or times.has_hours))
        )

    likely = sorted(
        filter(is_likely, found),
        key=lambda times: (not times.missing, names.event_time_rank(times.name), times.distinct),
        reverse=True,
    )
    if not likely or likely[0].has_hours:
        return next(iter(likely), None)
    # Where one column has only the date, another may have the same moment in full.
    date = likely[0]
    finer = (
        times
        for times in likely
        if times.has_hours
        and not times.missing
        and np.mean(np.abs(times.instants - date.instants) < 2 * DAY) > 0.95
    )
    return next(finer, date)


def _as_given(column: Sampled, config: DataConfig) -> Times:
    try:
        instants = to_times(column.values, config.time_format, config.timezone)
    except (ValueError, pa.ArrowException) as error:
        raise UserError(f"data.time, column {column.name}: {error}.") from None
    return Times(column.name, [config.time_format], instants)


def _read(column: Sampled, time_format: str | None, timezone: str) -> Times | None:
    with suppress(ValueError, pa.ArrowException):
        return Times(
            column.name, [time_format], to_times(column.values, time_format, timezone, False)
        )
    return None


def _needs_no_name(column: Sampled, times: Times) -> bool:
    """Ids and amounts can be read as Unix times too, but seldom as those of one log."""
    if not pc.all(pc.match_substring_regex(column.some, r"^[\d.eE+]+$")).as_py():
        return True
    counts_up = np.ptp(np.diff(times.instants)) == 0 if len(times.instants) > 1 else True
    has_a_name = names.is_code(column.name) or names.is_quantity(column.name)
    return not (has_a_name or counts_up) and DAY // 24 <= times.span < _YEAR and times.distinct > 2
