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
from clickmill.scorer.values import BadValues

DAY = 86_400 * 10**6
_YEAR = 365 * DAY
_MOST_YEARS = 25
#: The event time may be missing or bad in this share of the rows, which are then left out.
MOST_UNREAD = 0.005
_YEAR_1990 = 20 * _YEAR
#: A column that more rows lack is the time of something else, such as a purchase.
_MOST_MISSING = 0.1
#: The dates of users and items seldom all lie within so short a time. A log's days often do.
_SHORT_LOG = 62 * DAY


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
        typed = pa.types.is_temporal(column.values.type)
        parsed = _readings(column, typed or is_named, config)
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
    usable = [times for times in found if not objection_to(times, sample)]
    own = [times for times in usable if not names.is_attribute_time(times.name)] or usable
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


def objection_to(times: TimeColumn, sample: Sequence[SampledColumn]) -> str | None:
    """Why a column cannot be the event time, if it cannot."""
    if times.missing > _MOST_MISSING:
        return f"is missing in {times.missing:.0%} of the rows"
    if not times.span:
        return "never changes"
    rank, is_short = names.event_time_rank(times.name), times.span < _SHORT_LOG
    is_named = names.is_attribute_time(times.name)
    if owner := owner_of(times, sample):
        # Users may each come once, for a page of items, and news may be shown for only a day.
        is_plain = rank == 3 and "created" not in names.words(times.name)
        is_daily = rank >= 2 and names.is_item(owner) and is_short and not times.has_hours
        if is_named or not (is_plain or is_daily):
            return f"has one value for each {owner}"
    # The values overrule a name if they show that one user has several times.
    users_return = any(names.is_person(c.name) and c.repeats for c in sample)
    is_varied = is_short or times.distinct > len(times.instants) / 2
    if is_named and not (users_return and is_varied):
        return "is named like a date of the user or the item"
    return None


def owner_of(times: TimeColumn, sample: Sequence[SampledColumn]) -> str | None:
    """The column of users or items that each have only one of these times, if there is one."""
    kinds = [names.is_person, names.is_item]
    if names.is_attribute_time(times.name):  # A campaign or a shop may own it too.
        kinds.append(names.is_code)
    owners = (c for c in sample if c.name != times.name and any(kind(c.name) for kind in kinds))
    return next((owner.name for owner in owners if owner.determines(times.instants)), None)


def _readings(
    column: SampledColumn, is_likely: bool, config: DataConfig
) -> dict[str | None, np.ndarray]:
    """The column's instants under each ``time_format`` that reads it best."""
    examples = column.values if pa.types.is_temporal(column.values.type) else column.examples
    formats = formats_of(examples)
    if is_likely and not formats:  # A few values may be bad.
        formats = formats_of(examples[1::37]) or formats_of(examples[2::37])
    # Under a unit, any count would pass for a time.
    given = config.time_format if formats or is_likely else None
    if given and (instants := _read(column, given, config)) is not None:
        return {given: instants}
    if not formats and names.is_timestamp(column.name) and column.distinct > 2:
        seconds = _read(column, "s", config)
        return {"s": seconds} if seconds is not None and seconds.max() < _YEAR_1990 else {}
    read = {each: own for each in formats if (own := _read(column, each, config)) is not None}
    fewest = min((np.sum(own < 0) for own in read.values()), default=0)
    return {each: own for each, own in read.items() if np.sum(own < 0) == fewest}


def _read(column: SampledColumn, time_format: str | None, config: DataConfig) -> np.ndarray | None:
    """The instants, with -1 for a few bad values. None if the format does not fit."""
    values = column.values
    with suppress(ValueError, pa.ArrowException):
        try:
            return to_times(values, time_format, config.timezone, False)
        except BadValues as bad:
            if len(bad.reasons) > MOST_UNREAD * len(values):
                return None
            values = pc.if_else(np.isin(np.arange(len(values)), [*bad.reasons]), None, values)
            return to_times(values, time_format, config.timezone, False)
    return None


def _parse_configured(column: SampledColumn, config: DataConfig) -> TimeColumn:
    try:
        if (instants := _read(column, config.time_format, config)) is None:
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
