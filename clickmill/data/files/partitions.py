"""Reads Hive partition values, dates and hours from files' paths."""

import datetime
import functools
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from urllib.parse import unquote

_NULL = "__HIVE_DEFAULT_PARTITION__"
_PARTITION = re.compile(r"([\w%][\w%. -]*)=(.*)", re.DOTALL)
_UNITS = {
    "year": re.compile(r"y|(.*_)?(year|yr|yyyy)"),
    "month": re.compile(r"m|(.*_)?(month|mon|mm|ym|yyyymm)"),
    "week": re.compile(r"(.*_)?(week|wk)(_.*)?"),
    "day": re.compile(r"d|.*(date|dt)|(.*_)?(day|ds|dd|ymd|yyyymmdd)|(date|dt)_.*"),
    "hour": re.compile(r"h|(.*_)?(hour|hr|hh)"),
}
#: Where several partition keys hold a date, these keys give the rows' day.
_MAIN_KEY = re.compile(r"_?(day|date|dt|ds|event.*)")
_YEAR_AND_MONTH = r"(?<![0-9])(?:((?:19|20)[0-9]{2})[-_./]([0-9]{1,2})|(20[0-9]{2})([0-9]{2}))"
_DATE = re.compile(
    r"(?<![0-9])(?:((?:19|20)[0-9]{2})[-_./]([0-9]{1,2})[-_./]([0-9]{1,2})"
    r"|(20[0-9]{2})([0-9]{2})/?([0-9]{2}))"
    r"(?:[-_/T ]?([01][0-9]|2[0-3])(?:[0-5][0-9]){0,2})?(?![0-9])"
)
#: UUIDs and hashes in file names. About one in 100,000 holds a date by chance.
_RANDOM = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?=[0-9]*[a-f])[0-9a-f]{20,}")
_YEAR_LAST = re.compile(r"(?<![0-9])[0-3]?[0-9]([-_./])[0-3]?[0-9]\1(19|20)[0-9]{2}(?![0-9])")
_NUMBERED_DAY = re.compile(r"(^|/)day[-_=]?[0-9]{1,4}(?![-_.]?[0-9]{2}[-_.]?[0-9]|[0-9])")
_SPARK_PART = re.compile(r"part[-_.]([mr]-)?[0-9]")


def partition_values(path: str) -> dict[str, str | None]:
    """The ``key=value`` folders above a file, unescaped. Hive's null is None."""
    found = (_PARTITION.fullmatch(folder) for folder in path.split("/")[:-1] if "=" in folder)
    return {unquote(m[1]): None if m[2] in (_NULL, "") else unquote(m[2]) for m in found if m}


def values_named(path: str, columns: Iterable[str]) -> dict[str, str | None]:
    """The partition values whose keys match these columns, ignoring case and separators."""

    def letters(name: str) -> str:
        return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", name).casefold())

    values = partition_values(path)
    wanted = {*map(letters, columns)} if values else set()
    return {key: value for key, value in values.items() if letters(key) in wanted}


def is_time_key(key: str) -> bool:
    """Whether a partition's key names a year, a month, a week, a day or an hour."""
    return _unit(key) is not None


def is_hidden(name: str) -> bool:
    """Whether a name marks metadata, like _SUCCESS. A partition such as _day=1 is not hidden."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def natural(path: str) -> tuple[list[str | int], str]:
    """A key for natural sorting, in which day_2 comes before day_10."""
    parts = re.split(r"([0-9]+)", path)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], path


def table_root(folder: str) -> str:
    """The folder without the partitions and the bare dates at its end."""
    while (parent := folder.rpartition("/")[0]) not in ("", "s3:/"):
        name = folder[len(parent) + 1 :]
        if not (_PARTITION.fullmatch(name) or re.fullmatch(r"[0-9][-_.0-9T]*", name)):
            break
        folder = parent
    return folder


def date_of(path: str) -> str | None:
    """The day that a path below its table's root names, as YYYY-MM-DD.

    A key such as ``dt`` decides, then any other partition. Of the dates in plain names the earliest
    is taken, because the others tell when the rows were written or copied.
    """
    # `2030-02-01/day_0` is the first day of a data set that was saved on that date.
    if (numbered := _NUMBERED_DAY.search(path)) and date_of(path[: numbered.start() + 1]):
        return date_of(path[numbered.start() :])
    values = {key.lower(): value for key, value in partition_values(path).items()}
    units = {_unit(key): value for key, value in values.items()}
    days = [key for key in reversed(values) if _unit(key) == "day"]
    for key in sorted(days, key=lambda key: not _MAIN_KEY.fullmatch(key)):
        if (value := values[key]) is None:
            return None
        spelt = f"{units.get('year')}-{units.get('month')}-{value}"
        if date := next(_dates(value), None) or next(_dates(spelt), None):
            return date
    # An id that looks like a date is ignored. A week's or a month's date is the last resort.
    coarse = [key for key in values if _unit(key) in ("year", "month", "week")]
    others = [key for key in reversed(values) if key not in coarse and not key.endswith("id")]
    date = next((date for key in others for date in _dates(values[key] or "")), None)
    date = date or min(_dates(_plain_text(path)), default=None)
    return date or next((date for key in coarse for date in _dates(values[key] or "")), None)


def period_of(folder: str) -> str | None:
    """The day, or else the month (YYYY-MM), that a folder below its table's root is named for."""
    if date := date_of(f"{folder}/"):
        return date
    match = re.search(f"{_YEAR_AND_MONTH}/$", _plain_text(f"{folder}/"))
    year, month = map(int, filter(None, match.groups())) if match else (0, 0)
    return f"{year}-{month:02d}" if 1 <= month <= 12 else None


def hour_of(path: str) -> int | None:
    """The hour in a partition of its own, or right after the date."""
    for key, value in partition_values(path).items():
        if _unit(key) == "hour" and re.fullmatch("[0-9]{1,2}", value or ""):
            return int(value or 0)
    hours = (match[7] for match in _DATE.finditer(_plain_text(path)) if match[7])
    return next(map(int, hours), None)


def has_null_day(path: str) -> bool:
    """Whether the file lies in the partition of the rows that have no date."""
    values = partition_values(path).items()
    return any(value is None and _unit(key) not in (None, "hour") for key, value in values)


def ambiguous_date(path: str) -> str | None:
    """A date in the path whose year is last, so that day and month cannot be told apart."""
    match = _YEAR_LAST.search(unquote(path))
    return match[0] if match else None


def day_of(path: str) -> str:
    """The name of an undated file's day: its Hive partition, its Spark folder, or the file."""
    *folders, name = path.split("/")
    partitions = []
    while folders and re.match(r"\w+=", folders[-1]):
        partitions.append("/".join(folders))
        if (last := folders.pop()).partition("=")[0].lower() in ("day", "date", "dt", "ds"):
            # The regions above a numbered day are parts of it.
            return "/".join([*(f for f in folders if not re.match(r"\w+=\D", f)), last])
    if partitions:
        return partitions[0]
    return "/".join(folders) if _SPARK_PART.match(name) else path


@functools.cache
def _unit(key: str) -> str | None:
    return next((unit for unit, keys in _UNITS.items() if keys.fullmatch(key.lower())), None)


def _plain_text(path: str) -> str:
    """The path with numbers in place of their partitions, so that a date can span folders."""
    *folders, name = path.split("/")
    parts = []
    for folder in folders:
        if not (match := _PARTITION.fullmatch(folder)):
            parts.append(folder)
        elif match[2][:1].isdigit() and not match[1].lower().endswith("id"):
            coarse = _unit(match[1]) in ("year", "month", "week")
            parts += [] if coarse and any(_dates(unquote(match[2]))) else [match[2]]
    # In a month's partition, `1.parquet` is a part and not a day.
    gap = "/ " if name and folders and "=" in folders[-1] else "/"
    return _RANDOM.sub("x", unquote("/".join(parts) + gap + name))


def _dates(text: str) -> Iterator[str]:
    for match in _DATE.finditer(text):
        with suppress(ValueError):
            yield datetime.date(*map(int, filter(None, match.groups()[:6]))).isoformat()
