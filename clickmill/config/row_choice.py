"""The settings of ``[data]`` that choose a run's files and rows, and split them."""

import re
from contextlib import suppress
from datetime import date, datetime
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, Field, field_validator, model_validator

from clickmill.config.file_form import Name
from clickmill.config.section import Section
from clickmill.core.urls import conceal

PATH_KEYS = ("paths", "val_paths", "test_paths")
_SPLIT = (
    *("split", "val_fraction", "test_fraction", "val_days", "test_days"),
    *("max_val_rows", "max_test_rows", "logged_negatives"),
)
#: Without a time column these only choose files, which enter the keys themselves.
_WINDOW = ("last_days", "as_of", "label_delay_hours", "timezone")


def _known_zone(name: str) -> str:
    try:
        if name != "UTC":  # The default needs no database of zones.
            ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError(f"there is no time zone {name!r}; try UTC or Europe/Paris") from None
    return name


def _names_a_day(pattern: str | None) -> str | None:
    if pattern in (None, "s", "ms", "us", "ns", "UTC", "local"):
        return pattern
    with suppress(ValueError, re.error):
        day = datetime(2030, 11, 23, tzinfo=ZoneInfo("UTC"))
        if datetime.strptime(day.strftime(pattern), pattern).date() == day.date():
            return pattern
    raise ValueError(
        f"{pattern!r} is no strptime pattern with a year, month and day, such as "
        "'%Y%m%d%H', and none of s, ms, us, ns, UTC and local"
    )


TimeFormatName = Annotated[Name | None, AfterValidator(_names_a_day)]
TimeZone = Annotated[str, AfterValidator(_known_zone)]
#: Addresses lose their credentials, which must stay out of records.
Paths = Annotated[list[str], AfterValidator(conceal)]


class RowChoice(Section):
    """Which files to read, when their rows happened, and which rows to hold out."""

    paths: Paths = Field(default=[])
    """Files, folders or globs, relative to the recipe, or s3:// and https:// addresses. Taken in
    natural order."""
    val_paths: Paths = Field(default=[])
    """Files that are the validation rows."""
    test_paths: Paths = Field(default=[])
    """Files that are the test rows."""
    exclude: list[Name] = Field(default=[])
    """Names or globs of files and folders in paths to leave out."""
    last_days: int | None = Field(default=None, ge=1)
    """Read only the last days of paths. A day is a file, or the part files of one Hive partition or
    Spark folder."""
    time: Name | None = None
    """The column of event times: timestamps, ISO 8601 text, or Unix seconds, ms, µs or ns. Splits,
    days and data checks then go by it, and not by the files."""
    time_format: TimeFormatName = None
    """For any other spelling of the times: a strptime pattern such as %y%m%d%H, or s, ms, us or ns.
    UTC or local, alone or after a pattern and a space: the zone of times without an offset."""
    timezone: TimeZone = "UTC"
    """Where days begin, and the zone of times without an offset, such as Asia/Shanghai."""
    label_delay_hours: float = Field(default=0, ge=0, le=24 * 366)
    """Rows that are younger than this wait for their labels, and are left out."""
    as_of: str | None = None
    """Run as if it were this date or ISO time: rows from then on are unseen. A date means the start
    of that day. `--as-of` sets it."""
    split: Literal["time", "random", "last_day"] = "time"
    """time: the last rows are validation, then test. random: by a hash of the row. last_day: its
    first half is validation and its second half test, as in MLPerf."""
    val_fraction: float | None = Field(default=None, gt=0, lt=1)
    """Share of rows for validation. Default: 10%; in a time split at most 5 million rows and, given
    several files, at most half of the newest."""
    test_fraction: float | None = Field(default=None, gt=0, lt=1)
    """Share of rows for the test. Default: as for validation."""
    val_days: int | None = Field(default=None, ge=1)
    """Validate on this many whole days, before the test rows."""
    test_days: int | None = Field(default=None, ge=1)
    """Test on this many whole days, the last ones."""
    max_val_rows: int | None = Field(default=None, ge=1)
    """Use only the first so many validation rows."""
    max_test_rows: int | None = Field(default=None, ge=1)
    """Use only the first so many test rows."""
    logged_negatives: float = Field(default=1.0, gt=0, le=1)
    """Share of the non-clicks that the logs hold, if they were downsampled. Probabilities and
    metrics are then those of the whole traffic."""
    dask_address: Name | None = None
    """Parse and count on this Dask scheduler's workers, such as tcp://host:8786."""

    @property
    def as_of_time(self) -> datetime | None:
        """``as_of`` on the clock of ``timezone``."""
        if self.as_of is None:
            return None
        moment, zone = datetime.fromisoformat(self.as_of), ZoneInfo(self.timezone)
        return moment.astimezone(zone) if moment.tzinfo else moment.replace(tzinfo=zone)

    def split_settings(self) -> dict[str, Any]:
        """What decides which rows are held out."""
        keys = {*_SPLIT, *_WINDOW} if self.time else {*_SPLIT}
        return self.model_dump(mode="json", include=keys)

    @field_validator("as_of", mode="before")
    @classmethod
    def _is_a_moment(cls, value: Any) -> str | None:
        if value is None:
            return None
        text = value.isoformat() if isinstance(value, date) else str(value)  # TOML has dates.
        with suppress(ValueError):
            if 1970 < datetime.fromisoformat(text).year < 2200:
                return text
        raise ValueError(f"{text!r} is no date or time; write 2030-02-01 or 2030-02-01T06:00")

    @model_validator(mode="after")
    def _leave_rows_for_training(self) -> Self:
        if (self.val_fraction or 0.1) + (self.test_fraction or 0.1) >= 1:
            raise ValueError("val_fraction and test_fraction leave no training rows; lower them")
        for split in ("val", "test"):
            keys = [f"{split}_{way}" for way in ("paths", "days", "fraction")]
            if len(given := [key for key in keys if getattr(self, key)]) > 1:
                raise ValueError(f"give either {given[0]} or {given[1]}")
            if given and self.split == "last_day":
                raise ValueError(f'give either {given[0]} or split = "last_day"')
        if self.split == "random" and (self.val_days or self.test_days):
            raise ValueError('val_days and test_days need split = "time"')
        if self.split == "random" and (self.max_val_rows or self.max_test_rows):
            raise ValueError("in a random split, lower the fractions instead of limiting the rows")
        if self.last_days and self.last_days <= (self.val_days or 0) + (self.test_days or 0):
            raise ValueError("val_days and test_days leave none of last_days to train on; raise it")
        return self
