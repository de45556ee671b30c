"""The recipe's ``[data]`` section."""

import codecs
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import date, datetime
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import Field, field_validator, model_validator

from clickmill.config.section import Section
from clickmill.core.urls import conceal
from clickmill.schema.columns import CRITEO, Clock, Column, Role, Schema

PATH_KEYS = ("paths", "val_paths", "test_paths")
#: Besides the columns, these decide what a file's rows are.
FORM_KEYS = ("separator", "quoted", "decimal", "encoding", "skip_lines", "column_names", "member")
#: What the files to score are taken to share with those of training, besides the columns.
INHERITED_KEYS = (
    *("label", "id_column", "column_names", "list_separator", "quoted", "decimal"),
    *("positive", "optional_columns"),
)
#: These leave a file's shards as they are. So do those in ``_SPLIT`` and ``unkeyed``; any other
#: setting is taken to change them.
_NOT_PARSED = ("exclude", "last_days", "id_column", "max_bad_rows")
_SPLIT = (
    *("split", "val_fraction", "test_fraction", "val_days", "test_days"),
    *("max_val_rows", "max_test_rows", "logged_negatives"),
)
#: Without a time column these only choose files, which enter the keys themselves.
_WINDOW = ("last_days", "as_of", "label_delay_hours", "timezone")
_THRESHOLD = re.compile(r"([<>]=?)\s*([+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)")
Name = Annotated[str, Field(min_length=1)]


def label_meaning(positive: str | Sequence[str] | None) -> list[str] | None:
    """``data.positive`` in one spelling, so that two settings which mean the same are equal."""

    def spelt(value: str) -> str:
        word = value.strip().casefold()
        try:
            return repr(float({"true": "1", "false": "0"}.get(word, word)))
        except ValueError:
            return word

    if isinstance(positive, str):
        return [" ".join(map(spelt, positive.split()))]
    return None if positive is None else sorted({*map(spelt, positive)})


class DataConfig(Section):
    """Which rows to read, and how to split them."""

    # The files that the paths choose enter the keys themselves. With a time column,
    # ``parse_settings`` and ``split_settings`` add the settings on time.
    unkeyed = frozenset({*PATH_KEYS, "dask_address", "as_of", "label_delay_hours", "timezone"})

    paths: list[str] = Field(
        default=[],
        description="Files, folders or globs, relative to the recipe, or s3:// and https:// "
        "addresses. Taken in natural order.",
    )
    val_paths: list[str] = Field(default=[], description="Files that are the validation rows.")
    test_paths: list[str] = Field(default=[], description="Files that are the test rows.")
    exclude: list[Name] = Field(
        default=[], description="Names or globs of files and folders in paths to leave out."
    )
    last_days: int | None = Field(
        default=None,
        ge=1,
        description="Read only the last days of paths. A day is a file, or the part files of "
        "one Hive partition or Spark folder.",
    )
    format: Literal["logs", "torchrec"] = Field(
        default="logs",
        description="torchrec: the NumPy files of TorchRec's converters, whose values the model "
        "then takes in place of raw ones. Default: as the names of the files say.",
    )

    label: Name = Field(
        default="label",
        description="The column that is 1 for a click, else 0. Also read: -1/1, true/false, t/f "
        "and yes/no.",
    )
    positive: str | list[str] | None = Field(
        default=None,
        description='Which values of the label count as 1: a threshold such as ">= 4", or a list '
        "of them. All others count as 0.",
    )
    other_labels: list[Name] = Field(
        default=[],
        description="More columns of 0 and 1 to predict, each with an output of its own. A "
        "missing value leaves the row out of that label's loss and metrics.",
    )
    weight: Name | None = Field(
        default=None, description="The column of each row's weight, in the loss and all metrics."
    )
    group: Name | None = Field(
        default=None, description="The column, such as the user, for the AUC within groups."
    )
    segments: list[Name] = Field(
        default=[], description="Columns whose frequent values each get metrics of their own."
    )
    numbers: list[Name] = Field(
        default=[],
        description="Dense features: numeric columns. With no numbers, categories or lists: "
        "Criteo's columns.",
    )
    categories: list[Name] = Field(default=[], description="Sparse features: one id to a row.")
    lists: dict[Name, Annotated[int, Field(ge=1, le=1024)]] = Field(
        default={}, description="Multi-hot features, each with how many ids of its list to use."
    )
    keep_last: list[Name] = Field(
        default=[],
        description="Lists whose last ids are used and not their first, such as a history that "
        "ends with the newest.",
    )
    optional_columns: list[Name] = Field(
        default=[],
        description="Columns that a file may lack. They are then read as missing, and a weight "
        "as 1.",
    )
    id_rule: Literal["criteo", "fnv1a-63", "fnv1a-63-v2"] | None = Field(
        default=None,
        description="How a value becomes an id, for callers that hash ids themselves. Default: "
        "that of the model to start from; else criteo for Criteo's columns, else fnv1a-63-v2.",
    )
    id_column: Name | None = Field(
        default=None, description="A column that `clickmill predict` copies beside the scores."
    )

    time: Name | None = Field(
        default=None,
        description="The column of event times: timestamps, ISO 8601 text, or Unix seconds, ms, "
        "µs or ns. Splits, days and data checks then go by it, and not by the files.",
    )
    time_format: Name | None = Field(
        default=None,
        description="For any other spelling of the times: a strptime pattern such as %y%m%d%H, or "
        "s, ms, us or ns. UTC: times without an offset are in UTC, and not in the timezone.",
    )
    timezone: str = Field(
        default="UTC",
        description="Where days begin, and the zone of times without an offset, such as "
        "Asia/Shanghai.",
    )
    label_delay_hours: float = Field(
        default=0,
        ge=0,
        le=24 * 366,
        description="Rows that are younger than this wait for their labels, and are left out.",
    )
    as_of: str | None = Field(
        default=None,
        description="Run as if it were this date or ISO time: rows from then on are unseen. A "
        "date means the start of that day. `--as-of` sets it.",
    )

    split: Literal["time", "random", "last_day"] = Field(
        default="time",
        description="time: the last rows are validation, then test. random: by a hash of the row. "
        "last_day: its first half is validation and its second half test, as in MLPerf.",
    )
    val_fraction: float | None = Field(
        default=None,
        gt=0,
        lt=1,
        description="Share of rows for validation. Default: 10%; in a time split at most "
        "5 million rows and, given several files, at most half of the newest.",
    )
    test_fraction: float | None = Field(
        default=None,
        gt=0,
        lt=1,
        description="Share of rows for the test. Default: as for validation.",
    )
    val_days: int | None = Field(
        default=None, ge=1, description="Validate on this many whole days, before the test rows."
    )
    test_days: int | None = Field(
        default=None, ge=1, description="Test on this many whole days, the last ones."
    )
    max_val_rows: int | None = Field(
        default=None, ge=1, description="Use only the first so many validation rows."
    )
    max_test_rows: int | None = Field(
        default=None, ge=1, description="Use only the first so many test rows."
    )
    logged_negatives: float = Field(
        default=1.0,
        gt=0,
        le=1,
        description="Share of the non-clicks that the logs hold, if they were downsampled. "
        "Probabilities and metrics are then those of the whole traffic.",
    )

    max_bad_rows: int = Field(
        default=0, ge=0, description="So many bad rows go to rejects.csv before the run stops."
    )
    separator: str | None = Field(
        default=None, description="Between fields. Default: a tab, ',', ';' or '|', as found."
    )
    list_separator: Name | None = Field(
        default=None, description="Between the items of a list written as text. Default: '|'."
    )
    quoted: bool = Field(default=True, description="false: a double quote is ordinary text.")
    decimal: Literal[".", ","] = Field(default=".", description="The decimal mark of numbers.")
    encoding: str | None = Field(
        default=None, description="Of text files, such as cp1252. Default: UTF-8 or UTF-16."
    )
    skip_lines: int = Field(
        default=0, ge=0, le=1000, description="Lines to pass over at the top of each text file."
    )
    column_names: list[str] = Field(
        default=[], description="The names of all the columns in files without a header."
    )
    member: Name | None = Field(
        default=None, description="Which file to read in a zip or tar archive of several."
    )
    dask_address: Name | None = Field(
        default=None,
        description="Parse and count on this Dask scheduler's workers, such as tcp://host:8786.",
    )

    @property
    def columns(self) -> Schema:
        """The schema of these settings alone. ``Recipe.columns`` adds the calendar features."""
        if self.format == "torchrec":
            singles = () if self.lists else CRITEO.sparse
            schema = Schema.of("label", CRITEO.dense, singles, self.lists.items(), "torchrec")
            return schema.keeping_last(self.keep_last)
        clock = Clock(self.time, self.time_format, self.timezone) if self.time else None
        if not (self.numbers or self.categories or self.lists):
            schema = replace(CRITEO, id_rule=self.id_rule or CRITEO.id_rule)
        else:
            features = self.numbers, self.categories, self.lists.items()
            schema = Schema.of(self.label, *features, self.id_rule)
        return schema.with_extras(self._for_metrics).with_clock(clock).keeping_last(self.keep_last)

    @property
    def _for_metrics(self) -> list[Column]:
        named: dict[Role, Sequence[str | None]] = {
            Role.OTHER_LABEL: self.other_labels,
            Role.WEIGHT: [self.weight],
            Role.GROUP: [self.group],
            Role.SEGMENT: self.segments,
        }
        return [Column(name, role) for role, names in named.items() for name in names if name]

    @property
    def as_of_time(self) -> datetime | None:
        """``as_of`` on the clock of ``timezone``."""
        if self.as_of is None:
            return None
        moment, zone = datetime.fromisoformat(self.as_of), ZoneInfo(self.timezone)
        return moment.astimezone(zone) if moment.tzinfo else moment.replace(tzinfo=zone)

    def address_of(self, path: str) -> str:
        """A source's path with the credentials that the recipe gave it, which records lack."""
        return {each: each for key in PATH_KEYS for each in getattr(self, key)}.get(path, path)

    def parse_settings(self) -> dict[str, Any]:
        """What a file's shards depend on. They hold whole lists, so the slots are not here."""
        schema = self.columns
        settings = self.model_dump(mode="json", exclude={*self.unkeyed, *_SPLIT, *_NOT_PARSED})
        return settings | {
            "numbers": schema.dense,
            "categories": schema.sparse,
            "lists": [*self.lists],
            "id_rule": schema.id_rule,
            "timezone": self.timezone if self.time else None,
        }

    def split_settings(self) -> dict[str, Any]:
        """What decides which rows are held out."""
        keys = {*_SPLIT, *_WINDOW} if self.time else {*_SPLIT}
        return self.model_dump(mode="json", include=keys)

    @field_validator("timezone")
    @classmethod
    def _is_a_zone(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except (KeyError, ValueError, OSError):
            raise ValueError(f"unknown time zone {name!r}; try UTC or Asia/Shanghai") from None
        return name

    @field_validator("time_format")
    @classmethod
    def _names_a_day(cls, pattern: str | None) -> str | None:
        if pattern in (None, "s", "ms", "us", "ns", "UTC"):
            return pattern
        try:
            day = datetime(2030, 11, 23, tzinfo=ZoneInfo("UTC"))
            if datetime.strptime(day.strftime(pattern), pattern).date() == day.date():
                return pattern
        except (ValueError, re.error):
            pass
        raise ValueError(
            f"{pattern!r} is no strptime pattern with a year, month and day, such as "
            "'%Y%m%d%H', and none of s, ms, us, ns and UTC"
        )

    @field_validator("as_of", mode="before")
    @classmethod
    def _is_a_moment(cls, value: Any) -> str | None:
        if value is None:
            return None
        text = value.isoformat() if isinstance(value, date) else str(value)  # TOML has dates.
        try:
            if 1970 < datetime.fromisoformat(text).year < 2200:
                return text
        except ValueError:
            pass
        raise ValueError(f"{text!r} is no date or time; write 2030-02-01 or 2030-02-01T06:00")

    @field_validator(*PATH_KEYS)
    @classmethod
    def _hold_no_secret(cls, paths: list[str]) -> list[str]:
        return conceal(paths)

    @field_validator("positive", mode="before")
    @classmethod
    def _is_a_threshold_or_values(cls, given: Any) -> Any:
        if isinstance(given, str) and given.strip().startswith((*"<>=!≥≤",)):
            if not (found := _THRESHOLD.fullmatch(given.strip())):
                raise ValueError(
                    f'{given!r} is no threshold; write >=, >, <= or < and a number, as in ">= 4", '
                    "or list the values"
                )
            return " ".join(found.groups())
        if given is None:
            return None
        values = given if isinstance(given, list) else [given]
        if not values or not all(isinstance(v, str | int | float) and v != "" for v in values):
            raise ValueError('list the values that count as 1, as in ["click", "purchase"]')
        return [*map(str, values)]

    @field_validator("separator")
    @classmethod
    def _is_one_mark(cls, mark: str | None) -> str | None:
        mark = "\t" if mark in ("\\t", "tab") else mark
        if mark is None or (
            len(mark) == 1 and mark.isascii() and not mark.isalnum() and mark not in '\0\r\n".-'
        ):
            return mark
        raise ValueError(f"{mark!r} cannot separate fields; give one mark, such as ';'")

    @field_validator("encoding")
    @classmethod
    def _is_known(cls, encoding: str | None) -> str | None:
        try:
            "a".encode(encoding or "utf-8")
        except LookupError:
            raise ValueError(f"unknown encoding {encoding!r}; try cp1252 or shift_jis") from None
        return encoding and codecs.lookup(encoding).name

    @model_validator(mode="after")
    def _name_each_column_once(self) -> Self:
        labels = [self.label, *self.other_labels]
        names = Counter([*labels, *self.numbers, *self.categories, *self.lists])
        twice = [name for name, count in (names | Counter(self.segments)).items() if count > 1]
        twice += [name for name in (self.weight, self.group, *self.segments) if name in labels]
        twice += [name for name in self.other_labels if name in self.columns.features]
        if twice:
            raise ValueError(f"the column {twice[0]!r} is named twice; give it one role")
        if self.time in names:
            raise ValueError(
                f"the column {self.time!r} is data.time, so it cannot be a feature or the label; "
                "features.calendar derives the hour and the weekday from it"
            )
        if self.time_format and not self.time:
            raise ValueError("time_format needs data.time, the column that it describes")
        if self.id_column in ("probability", *(f"probability_{n}" for n in self.other_labels)):
            raise ValueError(f"id_column cannot be {self.id_column!r}, which is the scores' column")
        if listed := [name for name in (self.group, *self.segments) if name in self.lists]:
            raise ValueError(f"{listed[0]!r} is a list; a group or segment has one value to a row")
        return self

    @model_validator(mode="after")
    def _make_only_features_optional(self) -> Self:
        known = {*self.columns.features, *(column.name for column in self._for_metrics)}
        if others := [name for name in self.optional_columns if name not in known]:
            raise ValueError(
                f"optional_columns has {others[0]!r}, which is not in numbers, categories or "
                "lists; add it there, or remove it"
            )
        return self

    @model_validator(mode="after")
    def _keep_the_end_of_lists_only(self) -> Self:
        if others := [name for name in self.keep_last if name not in self.lists]:
            raise ValueError(
                f"keep_last has {others[0]!r}, which is not in lists; add it there, or remove it"
            )
        return self

    @model_validator(mode="after")
    def _leave_converted_columns_alone(self) -> Self:
        fixed = self.columns
        if self.format == "torchrec" and (
            (self.label, (*fixed.slots,)) != (CRITEO.label, CRITEO.sparse)
            or self.time
            or self._for_metrics
            or self.numbers not in ([], [*fixed.dense])
            or self.categories not in ([], [*fixed.sparse])
        ):
            raise ValueError("TorchRec's files have Criteo's columns; name none in the recipe")
        return self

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
