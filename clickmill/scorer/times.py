"""Event times of any type as instants, and the calendar features that follow from them.

An instant is a number of microseconds since 1970 began in UTC.
"""

from collections.abc import Collection, Mapping
from enum import StrEnum
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .time_text import (
    PLAUSIBLE_SECONDS,
    YEAR_2200,
    Form,
    Readings,
    TimeFormat,
    read_numbers,
    read_text,
)
from .values import BadValues, LazyReasons, decoded, with_setting

#: Dates written in these ways are also plausible as Unix seconds.
_TEN_DIGITS = ("%Y%m%d%H", "%y%m%d%H%M")
_USUAL_FORMATS = (
    *(*_TEN_DIGITS, "%y%m%d%H", "%Y%m%d", "%Y%m%d%H%M", "%Y%m%d%H%M%S", "%y%m%d%H%M%S"),
    *(
        day + clock
        for day in ("%Y/%m/%d", "%m/%d/%Y", "%d/%m/%Y", "%d.%m.%Y")
        for clock in ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
    ),
    "%d/%b/%Y:%H:%M:%S %z",
)
_SECOND = 10**6
_HOUR = 3600 * _SECOND
#: A spreadsheet keeps six digits of a Unix time, and so rounds it to this.
_SIX_DIGITS = 10**4 * _SECOND
#: So many rows that all lack a time of day are no accident, in a log that has minutes.
MANY_ROWS = 20
QUARTER_HOUR = _HOUR // 4
#: R writes midnight as a date, so up to this share of dates among whole times has lost nothing.
_FEW_DATES = 0.1
_WRITTEN_MIDNIGHT = r"[0-9][T ]0?0:00(:00(\.0+)?)?($|[^:.0-9])"


class Trait(StrEnum):
    """Something that some of a log's times have. A model refuses times that have lost it."""

    #: An offset or a Unix time, in a log whose clock is not simply UTC.
    OFFSET = "offset"
    #: No offset, and no word in ``data.time_format`` on what is meant.
    NO_OFFSET = "no offset"
    DATE = "date"
    HOUR = "hour"
    #: A time that is on no quarter of an hour, as every midnight is.
    MINUTE = "minute"
    #: A year from 1990 on, or one before it, as on a clock that begins with the log.
    MODERN = "modern"
    EARLY = "early"


def to_times(
    column: pa.Array,
    time_format: str | None = None,
    timezone: str = "UTC",
    required: bool = True,
    traits: Collection[str] = (),
) -> np.ndarray:
    """A column as int64 instants, -1 where missing. The arguments are those of ``read_times``."""
    return read_times(column, time_format, timezone, required, traits)[0]


def read_times(
    column: pa.Array,
    time_format: str | None,
    timezone: str,
    required: bool,
    traits: Collection[str],
) -> Readings:
    """A column's instants, -1 where missing, and the form that each was written in.

    A time without an offset is in ``timezone``, unless ``time_format`` says "UTC". ``traits`` are
    those of a model's training rows.
    """
    column, spelling = decoded(column), TimeFormat.of(time_format)
    times, forms = _read(column, spelling)
    # Only a unit says that the log's clock may have begun in 1970.
    may_be_early = spelling.unit and (Trait.EARLY in traits or Trait.MODERN not in traits)
    low, high = (0, YEAR_2200) if may_be_early else PLAUSIBLE_SECONDS
    on_wall = (forms == Form.LOCAL) | (forms == Form.DATE)
    if spelling.zone != "UTC" and timezone != "UTC" and on_wall.any():
        times[on_wall] = from_wall_clock(times[on_wall].clip(0, YEAR_2200 * _SECOND), timezone)
    outside = (times < low * _SECOND) | (times >= high * _SECOND)
    forms[outside & (forms < Form.ABSENT)] = Form.IMPLAUSIBLE
    wrong = forms >= (Form.ABSENT if required else Form.UNREADABLE)
    if Trait.OFFSET in traits and not spelling.zone:
        wrong |= on_wall
    if Trait.HOUR in traits:
        wrong |= forms == Form.DATE
    if wrong.any():

        def reason(row: int) -> str:
            value = column[row : row + 1].cast(pa.large_string())[0].as_py()
            return _why(repr((value or "")[:40]), Form(forms[row]), spelling, traits)

        raise BadValues(LazyReasons(np.flatnonzero(wrong), reason))
    times[forms == Form.ABSENT] = -1
    return times, forms


def traits_of(
    times: np.ndarray, forms: np.ndarray, time_format: str | None, timezone: str
) -> set[Trait]:
    """What any of these times have. None of them is missing."""
    spelling, seen = TimeFormat.of(time_format), {*np.flatnonzero(np.bincount(forms)).tolist()}
    on_wall = bool(seen & {Form.LOCAL, Form.DATE})
    in_utc = Form.UTC in seen or (on_wall and spelling.zone == "UTC")
    has_hours = spelling.has_hours and _has_times_of_day(times, timezone)
    is_modern = times >= PLAUSIBLE_SECONDS[0] * _SECOND
    found = {
        Trait.OFFSET: spelling.has_offsets
        and (Form.OFFSET in seen or (in_utc and timezone != "UTC")),
        Trait.NO_OFFSET: on_wall and not spelling.zone,
        Trait.DATE: np.count_nonzero(forms == Form.DATE) > _FEW_DATES * len(forms),
        Trait.HOUR: has_hours,
        Trait.MINUTE: has_hours and (times % QUARTER_HOUR).any(),
        Trait.MODERN: is_modern.any(),
        Trait.EARLY: not is_modern.all(),
    }
    return {trait for trait, is_there in found.items() if is_there}


def refuse_midnights(
    column: pa.Array, times: np.ndarray, timezone: str, traits: Collection[str]
) -> None:
    """Raise if a column's many times were all cut to their day, or rounded, unlike training's."""
    times = times[times >= 0]
    if Trait.MINUTE not in traits or len(times) < MANY_ROWS:
        return
    is_cut = not _has_times_of_day(times, timezone)
    if not (is_cut or (times % QUARTER_HOUR).any()):  # At their own offset, they may be midnights.
        written = pc.match_substring_regex(decoded(column).cast(pa.string()), _WRITTEN_MIDNIGHT)
        is_cut = written.true_count == len(times)
    if is_cut:
        raise ValueError(
            "every time is at midnight or is rounded, where training's had hours and minutes. Give "
            "each row its whole time; if midnight is meant, write 00:01"
        )


def needed_traits(traits: Collection[str], calendar: Collection[str]) -> set[str]:
    """The traits that a model's scores depend on. A weekday needs no time of day."""
    return {*traits} - (set() if "hour" in calendar else {Trait.HOUR, Trait.MINUTE})


def stored_format(clock: Mapping[str, Any]) -> str | None:
    """A stored clock's ``time_format``. Without traits, its model took a pattern's Z for text."""
    setting = clock["format"]
    is_plain_text = "traits" not in clock and clock["timezone"] != "UTC" and setting != "UTC"
    return f"{setting} local" if is_plain_text and TimeFormat.of(setting).zone else setting


def to_calendar(times: np.ndarray, part: str, timezone: str) -> np.ndarray:
    """int64: the local "hour", 0 to 23, or "weekday", 0 for Monday to 6. -1 where missing."""
    hours = _wall_clock(times, timezone) // _HOUR
    # 1970 began on a Thursday.
    return np.where(times < 0, -1, hours % 24 if part == "hour" else (hours // 24 + 3) % 7)


def to_days(times: np.ndarray, timezone: str) -> np.ndarray:
    """int64: the local day of each instant, counted from the start of 1970."""
    return _wall_clock(times, timezone) // (24 * _HOUR)


def formats_of(sample: pa.Array) -> list[str | None]:
    """Each ``time_format`` that reads all of the sample's values, with None for the default.

    The list is empty if the values are not times. If it has several, the user must choose.
    """
    try:
        times = to_times(sample, required=False)
        if (times < 0).all():
            return []
        return [*rival_formats(times)] or [None]
    except BadValues:
        return [each for each in _USUAL_FORMATS if _reads(sample[:1000], each)]
    except (ValueError, pa.ArrowException):
        return []


def rival_formats(times: np.ndarray) -> list[str]:
    """The patterns under which all these instants, written as Unix seconds, are dates too."""
    times = times[times >= 0]
    if (times % _SECOND).any():
        return []
    seconds = pa.array(np.unique(times) // _SECOND)
    return [each for each in _TEN_DIGITS if _reads(seconds, each)]


def _read(column: pa.Array, spelling: TimeFormat) -> Readings:
    kind = column.type
    if kind in (pa.float16(), pa.float32()):
        raise ValueError(f"{kind} has too few digits for a time; give a wider type")
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return _read_timestamps(column)
    if pa.types.is_nested(kind) or pa.types.is_temporal(kind):
        raise ValueError(f"it holds {kind}, where a date and time are expected")
    if not spelling.pattern and (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
        return read_numbers(column, spelling.unit)
    if pa.types.is_floating(kind):  # Arrow would print 203002051600.0 with an exponent.
        column = pa.array([each and f"{each:.1f}" for each in column.to_pylist()], pa.string())
    return read_text(column, spelling)


def _read_timestamps(column: pa.Array) -> Readings:
    if pa.types.is_date(column.type):
        column, form = column.cast(pa.timestamp("ms")), Form.DATE
    elif column.type.tz is None:
        form = Form.LOCAL
    else:
        form = Form.UTC if column.type.tz in ("UTC", "Etc/UTC", "+00:00", "Z") else Form.OFFSET
    times, forms = read_numbers(column.cast(pa.int64()), column.type.unit)
    forms[forms == Form.UNREADABLE] = Form.IMPLAUSIBLE
    forms[forms == Form.UTC] = form
    return times, forms


def _has_times_of_day(times: np.ndarray, timezone: str) -> bool:
    """Whether these instants are more than midnights, here or in UTC, or than rounded numbers."""
    if not (times % _SIX_DIGITS).any() or not (times % (24 * _HOUR)).any():
        return False
    return bool((times % QUARTER_HOUR).any() or (_wall_clock(times, timezone) % (24 * _HOUR)).any())


def _wall_clock(times: np.ndarray, timezone: str) -> np.ndarray:
    if timezone == "UTC":
        return times
    return (
        pc.local_timestamp(pa.array(times, pa.timestamp("us", timezone))).cast("int64").to_numpy()
    )


def from_wall_clock(times: np.ndarray, timezone: str) -> np.ndarray:
    """An hour that the clock repeats is its first one, and one that it skips is the jump's end."""
    wall = pa.array(times, pa.timestamp("us"))
    zoned = pc.assume_timezone(wall, timezone, ambiguous="earliest", nonexistent="latest")
    return zoned.cast(pa.int64()).to_numpy()


def _reads(values: pa.Array, pattern: str) -> bool:
    try:
        # The first few values settle it for nearly every wrong pattern.
        for part in (values[:20], values):
            to_times(part, pattern, required=False)
    except (ValueError, pa.ArrowException):
        return False
    return True


def _why(value: str, form: Form, spelling: TimeFormat, traits: Collection[str]) -> str:
    if form == Form.ABSENT:
        return "the time is missing"
    if form == Form.ROUNDED:
        return f"{value} has lost digits, as in a spreadsheet; export times as integers or ISO 8601"
    if form == Form.DATE and Trait.HOUR in traits:
        return f"{value} is only a date, and training's times had hours. Give the whole time"
    if form in (Form.LOCAL, Form.DATE):
        before = f"{spelling.pattern} " if spelling.pattern else ""
        return with_setting(
            f"{value} has no offset, and training's times had one. Add it, as in Z or +08:00",
            f'data.time_format to "{before}UTC", or to "{before}local" for the model\'s timezone',
        )
    if form == Form.IMPLAUSIBLE:
        problem = f"the time {value} is not from 1990 to 2100. Check its unit where it is written"
        if spelling.unit or spelling.pattern or Trait.MODERN in traits:
            return problem
        return with_setting(problem, 'data.time_format = "s", if the log\'s clock begins in 1970')
    if given := spelling.pattern or spelling.unit:
        problem = f"{value} is no time in the format {given!r}. Write it in that"
        return with_setting(problem, "data.time_format to its own")
    return with_setting(
        f"{value} is neither ISO 8601 nor a Unix time from 1990 to 2100. Write it as one of those",
        'data.time_format to its pattern or unit, such as "%y%m%d%H", "%d/%m/%Y %H:%M" or "ms"',
    )
