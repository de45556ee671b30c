"""Parsing times: Unix numbers, ISO 8601 with the usual offsets, and ``strptime`` patterns.

Each value becomes a reading: its microseconds since 1970 began, and its ``Form``.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone, tzinfo
from enum import IntEnum
from functools import cache
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .spelling import is_rounded
from .values import NO_NUMBER
from .vectors import may_hold

NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
#: Unix seconds from 1990 to 2100. No number is in that range in two units.
PLAUSIBLE_SECONDS = (631_152_000, 4_102_444_800)
YEAR_2200 = 7_258_118_400
_EPOCH = datetime(1970, 1, 1)
#: Spreadsheets, C and R print six or seven digits of a float. Eight place a time within a minute.
_ENOUGH_DIGITS = 8
_NO_TIME = pa.array([*NO_NUMBER, "nat"])
#: Up to so many distinct values are quicker to parse in Python than in Arrow.
_FEW_VALUES = 64

_NUMBER = re.compile(r"[0-9]+(?:[.,][0-9]*)?(?:[eE]\+?[0-9]{1,2})?")
_ISO = re.compile(
    r"([0-9]{4}-[0-9]{2}-[0-9]{2}|[0-9]{8})"
    r"(?:[Tt _]([0-9]{2}(?::?[0-9]{2}(?::?[0-9]{2}(?:[.,][0-9]+)?)?)?) *(.*))?"
)
#: Java adds the zone's name in brackets, and Go its abbreviation.
_OFFSET = re.compile(
    r"(?:[Zz]|UTC|GMT|(?:UTC|GMT)? ?([-+−])([0-9]{1,2}?)(?::?([0-5][0-9]))?(?::00)?)"
    r"(?: ?\[[\w/+-]+\]| [A-Z]{2,5}| [-+][0-9]{2,4})?"
)
_DAY = "[0-9]{4}-[0-9]{2}-[0-9]{2}"
_CLOCK = _DAY + r"[T ][0-9]{2}:[0-9]{2}(?::[0-9]{2}(?:\.[0-9]{1,9})?)?"


class Form(IntEnum):
    """How a time was written. The microseconds of ``LOCAL`` and ``DATE`` are a wall clock's."""

    UTC = 0
    OFFSET = 1
    LOCAL = 2
    DATE = 3
    ABSENT = 4
    UNREADABLE = 5
    IMPLAUSIBLE = 6
    ROUNDED = 7


#: Microseconds as int64, and forms as int8.
Readings = tuple[np.ndarray, np.ndarray]
#: The spellings that Arrow parses, each with its form. Numbers have none until they are read.
_ARROW_SPELLINGS = (
    (r"[0-9]{1,18}|[1-8][0-9]{18}", pa.int64(), None),
    (_CLOCK, pa.timestamp("ns"), Form.LOCAL),
    (_CLOCK + r"(?:Z| UTC| ?[-+]00(?::?00)?)", pa.timestamp("ns", "UTC"), Form.UTC),
    (_CLOCK + r" ?[-+](?:0[1-9]|1[0-9])(?::?[0-5][0-9])?", pa.timestamp("ns", "UTC"), Form.OFFSET),
    (r"[0-9]+\.[0-9]+(?:E[0-9]{1,2})?|[0-9]\.[0-9]{7,}[eE]\+[0-9]{2}", pa.float64(), None),
    (_DAY, pa.timestamp("ns"), Form.DATE),
)
#: Arrow reads no space before an offset.
_UNSPACED = ((" UTC", "Z"), (" +", "+"), (" -", "-"))


@dataclass(frozen=True)
class TimeFormat:
    """The parts of ``data.time_format``."""

    pattern: str | None = None
    unit: str | None = None
    #: "UTC" or "local", if it says where a time without an offset is.
    zone: str | None = None

    @staticmethod
    @cache
    def of(setting: str | None) -> "TimeFormat":
        if setting is None or setting in NANOSECONDS:
            return TimeFormat(unit=setting)
        if found := re.fullmatch("(?:(.*) )?(UTC|local)", setting):
            return TimeFormat(found[1], zone=found[2])
        is_utc = re.search("(Z|UTC|GMT)$", setting) and "%z" not in setting
        return TimeFormat(setting, zone="UTC" if is_utc else None)

    @property
    def has_hours(self) -> bool:
        return not self.pattern or re.search("%[HIcX]", self.pattern) is not None

    @property
    def has_offsets(self) -> bool:
        """Whether text in this format can say what instant it means."""
        return not self.pattern or "%z" in self.pattern or self.zone == "UTC"


def read_numbers(column: pa.Array, unit: str | None) -> Readings:
    """Unix times. Without a unit, each is in the one that puts it between 1990 and 2100."""
    rough = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    exact = column.fill_null(0).to_numpy() if pa.types.is_integer(column.type) else None
    times = np.zeros(len(column), np.int64)
    forms = np.where(np.isnan(rough), Form.ABSENT, Form.UNREADABLE).astype(np.int8)
    low, high = (0, YEAR_2200) if unit else PLAUSIBLE_SECONDS
    for name in [unit] if unit else NANOSECONDS:
        size = NANOSECONDS[name]
        own = (rough >= low * (1e9 / size)) & (rough < high * (1e9 / size))
        forms[own] = Form.UTC
        if exact is None:
            # The fraction goes by itself, so that a whole float gives what the integer gives.
            fraction, whole = np.modf(rough[own])
            times[own] = whole.astype(np.int64) * size // 1000
            times[own] += np.round(fraction * size / 1000).astype(np.int64)
        else:
            times[own] = exact[own].astype(np.int64) * size // 1000
    return times, forms


def read_text(column: pa.Array, spelling: TimeFormat) -> Readings:
    """Times as text. Each distinct value is parsed once."""
    encoded = column.cast(pa.large_string()).fill_null("").dictionary_encode()
    text = pc.ascii_trim_whitespace(encoded.dictionary)
    times, forms = np.zeros(len(text), np.int64), np.full(len(text), Form.ABSENT, np.int8)
    left = ~pc.is_in(pc.ascii_lower(text), _NO_TIME).to_numpy(zero_copy_only=False)
    untried = [] if spelling.pattern else [*_ARROW_SPELLINGS]
    while untried and np.count_nonzero(left) > _FEW_VALUES:
        first = text[int(left.argmax())].as_py()
        untried.sort(key=lambda each: not re.fullmatch(each[0], first))
        written, kind, form = untried.pop(0)
        own = left & pc.match_substring_regex(text, f"^(?:{written})$").to_numpy(False)
        with suppress(pa.ArrowInvalid):  # Such as 30 February, which is refused below.
            times[own], forms[own] = _read_alike(text.filter(own), kind, form, spelling.unit)
            left &= ~own
    numbers: dict[type, dict[int, float]] = {int: {}, float: {}}
    for place, value in zip(
        np.flatnonzero(left).tolist(), text.filter(left).to_pylist(), strict=True
    ):
        if spelling.pattern or not _NUMBER.fullmatch(value):
            times[place], forms[place] = _read_one(value, spelling)
        elif value.isdigit() and len(value) < 20 and int(value) < 2**63:
            numbers[int][place] = int(value)
        elif is_rounded(value, _ENOUGH_DIGITS):
            forms[place] = Form.ROUNDED
        else:
            numbers[float][place] = float(value.replace(",", "."))
    for found in filter(None, numbers.values()):
        times[[*found]], forms[[*found]] = read_numbers(pa.array(found.values()), spelling.unit)
    indices = encoded.indices.to_numpy()
    return times[indices], forms[indices]


def _read_alike(text: pa.Array, kind: pa.DataType, form: Form | None, unit: str | None) -> Readings:
    if form is None:
        return read_numbers(text.cast(kind), unit)
    for spelt, usual in _UNSPACED:
        text = pc.replace_substring(text, spelt, usual) if may_hold(text, spelt) else text
    return text.cast(kind).cast(pa.int64()).to_numpy() // 1000, np.full(len(text), form, np.int8)


def _read_one(text: str, spelling: TimeFormat) -> tuple[int, Form]:
    try:
        if spelling.pattern:
            moment, has_hours = _by_pattern(text, spelling), spelling.has_hours
        elif found := _ISO.fullmatch(text):
            day, clock, offset = found.groups()
            moment, has_hours = datetime.fromisoformat(f"{day}T{clock or '00'}"), bool(clock)
            moment = moment.replace(tzinfo=_zone(offset)) if offset else moment
        else:
            return 0, Form.UNREADABLE
        shift = moment.utcoffset()
    except (ValueError, OverflowError, LookupError, OSError):
        return 0, Form.UNREADABLE
    since_1970 = moment.replace(tzinfo=None) - _EPOCH - (shift or timedelta())
    if shift is None:
        form = Form.LOCAL if has_hours else Form.DATE
    else:
        form = Form.OFFSET if shift else Form.UTC
    return since_1970 // timedelta(microseconds=1), form


def _zone(text: str) -> tzinfo:
    """An offset, or a zone's full name. An abbreviation such as CST has several meanings."""
    if found := _OFFSET.fullmatch(text):
        sign, hours, minutes = found.groups("0")
        shift = timedelta(hours=int(hours), minutes=int(minutes))
        return timezone(shift if sign == "+" else -shift)
    if not re.fullmatch(r"[A-Z]\w+(/[A-Z][\w+-]+){1,2}", text, re.ASCII):
        raise ValueError(text)
    return ZoneInfo(text)


def _by_pattern(text: str, spelling: TimeFormat) -> datetime:
    pattern = spelling.pattern or ""
    if spelling.zone and text.endswith(" UTC") and not pattern.endswith(("UTC", "%Z")):
        pattern += " UTC"
    if re.fullmatch(r"(%[YymdjHMS])+", pattern):
        # As a number, it may have gained a ".0" or lost a leading zero. strptime would take
        # fewer digits for a field, and so read other fields than were meant.
        text, width = re.sub(r"\.0+$", "", text), len(_EPOCH.strftime(pattern))
        if len(text) not in (width - 1, width):
            raise ValueError(text)
        text = text.zfill(width)
    return datetime.strptime(text, pattern)
