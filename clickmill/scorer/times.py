"""Event times of any spelling as instants, and the calendar features that follow from them.

An instant is a number of microseconds since 1970 began in UTC.
"""

import re
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .values import MISSING, BadValues, decoded

_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
#: Unix seconds from 1990 to 2100. No number is in that range in two units.
_PLAUSIBLE_SECONDS = (631_152_000, 4_102_444_800)
_YEAR_2200 = 7_258_118_400 * 10**6
#: Dates written in these ways are also plausible as Unix seconds.
_TEN_DIGITS = ("%Y%m%d%H", "%y%m%d%H%M")
_USUAL_FORMATS = (
    *(*_TEN_DIGITS, "%y%m%d%H", "%Y%m%d", "%Y%m%d%H%M", "%Y%m%d%H%M%S", "%y%m%d%H%M%S"),
    *(
        day + clock
        for day in ("%Y/%m/%d", "%m/%d/%Y", "%d/%m/%Y", "%d.%m.%Y")
        for clock in ("", " %H:%M", " %H:%M:%S")
    ),
    "%d/%b/%Y:%H:%M:%S %z",
)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_HOUR = 3600 * 10**6
_ABSENT, _UNREADABLE = -1, -2


def to_times(
    column: pa.Array, time_format: str | None = None, timezone: str = "UTC", required: bool = True
) -> np.ndarray:
    """A column as int64 instants, -1 where missing. A time without an offset is in ``timezone``.

    ``time_format`` is a pattern of ``strptime``, a unit of Unix time, or "UTC", which says that
    times without an offset are in UTC.
    """
    column = decoded(column)
    zone = "UTC" if time_format == "UTC" else timezone
    pattern = time_format if time_format and "%" in time_format else None
    if column.type in (pa.float16(), pa.float32()) and column.null_count < len(column):
        raise ValueError(f"{column.type} has too few digits for a time; give a wider type")
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        times = _of_timestamps(column, zone)
    elif pa.types.is_nested(column.type) or pa.types.is_temporal(column.type):
        raise ValueError(f"it holds {column.type}, where a date and time are expected")
    elif not pattern and (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
        times = _of_numbers(column, time_format)
    else:
        times = _of_text(column, time_format, pattern, zone)
    wrong = (times < (0 if required else _ABSENT)) | (times >= _YEAR_2200)
    if wrong.any():
        rows = np.flatnonzero(wrong)
        values = column.take(rows).cast(pa.large_string()).to_pylist()
        reasons = (
            "the time is missing" if time == _ABSENT else _why(value, time_format)
            for time, value in zip(times[rows], values, strict=True)
        )
        raise BadValues(dict(zip(rows.tolist(), reasons, strict=True)))
    return times


def to_calendar(times: np.ndarray, part: str, timezone: str) -> np.ndarray:
    """int64: the local "hour", 0 to 23, or "weekday", 0 for Monday to 6. -1 where missing."""
    hours = _local_hours(times, timezone)
    # 1970 began on a Thursday.
    return np.where(times < 0, -1, hours % 24 if part == "hour" else (hours // 24 + 3) % 7)


def to_days(times: np.ndarray, timezone: str) -> np.ndarray:
    """int64: the local day of each instant, counted from the start of 1970."""
    return _local_hours(times, timezone) // 24


def formats_of(sample: pa.Array) -> list[str | None]:
    """Each ``time_format`` that reads all of the sample's values, with None for the default.

    The list is empty if the values are not times. If it has several, the user must choose.
    """
    try:
        times = to_times(sample, required=False)
        if (times == _ABSENT).all():
            return []
        return [*rival_formats(times)] or [None]
    except BadValues:
        return [each for each in _USUAL_FORMATS if _reads(sample[:1000], each)]
    except (ValueError, pa.ArrowException):
        return []


def rival_formats(times: np.ndarray) -> list[str]:
    """The patterns under which all these instants, written as Unix seconds, are dates too."""
    times = times[times >= 0]
    if (times % 10**6).any():
        return []
    seconds = pa.array(np.unique(times) // 10**6)
    return [each for each in _TEN_DIGITS if _reads(seconds, each)]


def _local_hours(times: np.ndarray, timezone: str) -> np.ndarray:
    if timezone == "UTC":
        return times // _HOUR
    local = pc.local_timestamp(pa.array(times, pa.timestamp("us", timezone)))
    return local.cast(pa.int64()).to_numpy() // _HOUR


def _reads(values: pa.Array, pattern: str) -> bool:
    try:
        # The first few values settle it for nearly every wrong pattern.
        times = [to_times(part, pattern, required=False) for part in (values[:20], values)][-1]
    except (ValueError, pa.ArrowException):
        return False
    seconds = times[times >= 0] // 10**6
    return bool(((seconds >= _PLAUSIBLE_SECONDS[0]) & (seconds < _PLAUSIBLE_SECONDS[1])).all())


def _why(value: str, time_format: str | None) -> str:
    if time_format and time_format != "UTC":
        return f"{value[:40]!r} is no time from 1970 on under data.time_format = {time_format!r}"
    return (
        f"{value[:40]!r} is neither ISO 8601 nor a Unix time from 1990 to 2100; say how it is "
        'written with data.time_format, such as "%y%m%d%H", "%d/%m/%Y %H:%M" or "ms"'
    )


def _of_timestamps(column: pa.Array, zone: str) -> np.ndarray:
    is_local = getattr(column.type, "tz", None) is None
    column = column.cast(pa.timestamp("us", None if is_local else "UTC"), safe=False)
    if is_local and zone != "UTC":
        column = pc.assume_timezone(column, zone, ambiguous="earliest", nonexistent="latest")
    return column.cast(pa.int64()).fill_null(_ABSENT).to_numpy()


def _of_numbers(column: pa.Array, unit: str | None) -> np.ndarray:
    rough = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    exact = column.fill_null(0).to_numpy() if pa.types.is_integer(column.type) else None
    times = np.where(np.isnan(rough), _ABSENT, _UNREADABLE)
    given = unit in _NANOSECONDS
    low, high = (0, _YEAR_2200 // 10**6) if given else _PLAUSIBLE_SECONDS
    for name, size in _NANOSECONDS.items():
        if name == unit or not given:
            own = (rough >= low * (1e9 / size)) & (rough < high * (1e9 / size))
            if exact is None:
                times[own] = np.round(rough[own] * (size / 1000))
            else:
                times[own] = exact[own].astype(np.int64) * size // 1000
    return times


def _of_text(column: pa.Array, unit: str | None, pattern: str | None, zone: str) -> np.ndarray:
    encoded = column.cast(pa.large_string()).fill_null("").dictionary_encode()
    text = pc.ascii_trim_whitespace(encoded.dictionary)
    text = pc.if_else(pc.is_in(pc.ascii_lower(text), pa.array([*MISSING, "nat"])), None, text)
    times = None if pattern else _of_uniform_text(text, unit, zone)
    if times is None:
        each = (_of_one(value, unit, pattern, zone) for value in text.to_pylist())
        times = np.fromiter(each, np.int64, len(text))
    return times[encoded.indices.to_numpy()]


def _of_uniform_text(text: pa.Array, unit: str | None, zone: str) -> np.ndarray | None:
    """The instants, if Arrow reads all values as one type."""
    for kind in (pa.int64(), pa.float64(), pa.timestamp("ns"), pa.timestamp("ns", "UTC")):
        is_time = pa.types.is_timestamp(kind)
        # BigQuery writes the zone in this way.
        spelt = pc.replace_substring(text, " UTC", "Z") if is_time else text
        try:
            spelt[:1].cast(kind)  # A cast that fails is slow, so one value goes first.
            typed = spelt.cast(kind)
        except pa.ArrowInvalid:
            continue
        return _of_timestamps(typed, zone) if is_time else _of_numbers(typed, unit)
    return None


def _of_one(text: str | None, unit: str | None, pattern: str | None, zone: str) -> int:
    if text is None:
        return _ABSENT
    try:
        if pattern:
            moment = _by_pattern(text, pattern)
        elif re.fullmatch(r"[0-9.]+([eE]\+?[0-9]+)?", text):
            number = int(text) if text.isdigit() else float(text)
            return int(_of_numbers(pa.array([number]), unit)[0])
        else:
            moment = datetime.fromisoformat(re.sub(r" (UTC|Z)$", "Z", text))
    except (ValueError, OverflowError):
        return _UNREADABLE
    moment = moment if moment.tzinfo else moment.replace(tzinfo=ZoneInfo(zone))
    return max((moment - _EPOCH) // timedelta(microseconds=1), _UNREADABLE)


def _by_pattern(text: str, pattern: str) -> datetime:
    if re.fullmatch(r"(%[YymdjHMS])+", pattern):
        # As a number, it may have gained a ".0" or lost a leading zero. strptime would take
        # fewer digits for a field, and so read other fields than were meant.
        text, width = re.sub(r"\.0+$", "", text), len(_EPOCH.strftime(pattern))
        if len(text) not in (width - 1, width):
            raise ValueError(text)
        text = text.zfill(width)
    return datetime.strptime(text, pattern)
