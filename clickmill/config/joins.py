"""One of the recipe's ``[[data.joins]]``."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import chain, count
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from clickmill.config.file_form import Encoding, Name, Separator, with_written_decimal
from clickmill.config.row_choice import Paths, TimeFormatName
from clickmill.config.section import Section
from clickmill.scorer.time_text import TimeFormat

#: Where a table's name ends in a path: at a wildcard, a year, or the ending of a format.
_NO_NAME = re.compile(
    r"[*?[]|[0-9]{4}|\.([ct]sv|txt|dat|(nd)?jsonl?|parquet|orc|arrow|feather|"
    r"snappy|t?gz|zstd?|bz2|xz|zip|tar)\b",
    re.IGNORECASE,
)
_INHERITED = ("encoding", "decimal", "thousands", "quoted", "escapes")
#: The settings of a join that stand in for those of ``[data]`` with the same names.
OWN_FORM = ("time_format", "separator", "column_names", "skip_lines", "member", *_INHERITED)


class JoinConfig(Section):
    """A side table. Its columns are used by name, like the log's own."""

    # The files enter the keys by their content.
    unkeyed = frozenset({"paths"})

    paths: Annotated[Paths, Field(min_length=1)]
    """Its files, given like data.paths, in any format."""
    on: Annotated[list[Name], Field(min_length=1)]
    """The columns of ids that an event and its row have in common. They may come from an earlier
    join."""
    time: Name | None = None
    """The column that says since when a row holds. Each event then gets the newest row from before
    it. Without it, a key may occur only once."""
    fill: dict[Name, str | int | float | bool] = Field(default={})
    """By column, the value for an event without a match. Default: missing."""
    matched: Name | None = None
    """The name of a new column, which is 1 for an event with a match and else 0, such as the label
    from a table of clicks. If no other column is used, a key may occur several times."""
    rename: dict[Name, Name] = Field(default={})
    """By the table's own name for a column, the name that the recipe uses."""
    time_format: TimeFormatName = None
    """As data.time_format, for its time. Default: ISO 8601 or Unix times, in the log's zone."""
    separator: Separator = None
    """As data.separator, for its files. Default: as found."""
    column_names: list[Annotated[str, Field(coerce_numbers_to_str=True)]] = Field(default=[])
    """The names of all the columns, if its files have no header."""
    skip_lines: int = Field(default=0, ge=0, le=1000)
    """Lines to pass over at the top of each of its text files."""
    member: Name | None = None
    """Which file to read in its zip or tar archive."""
    encoding: Encoding = None
    """Of its text files. Default: data.encoding."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark of its numbers. Default: data.decimal."""
    thousands: Literal["auto", "none", ".", ","] | None = None
    """The mark between thousands in its numbers. Default: data.thousands, or what its own decimal
    implies."""
    quoted: bool | None = None
    """Whether a double quote encloses a field in its files. Default: data.quoted."""
    escapes: bool | None = None
    """Whether a backslash escapes the next character in its files. Default: data.escapes."""

    def own_name(self, column: str) -> str:
        """The table's own name for one of the recipe's columns."""
        return next((own for own, name in self.rename.items() if name == column), column)

    def form(self, log_time_format: str | None) -> dict[str, Any]:
        """The settings of ``[data]`` that differ for this table's files."""
        form = {key: getattr(self, key) for key in OWN_FORM}
        if self.decimal and not self.thousands:
            form["thousands"] = with_written_decimal({"decimal": self.decimal})["thousands"]
        # Read in another zone than the log's, a row could seem older than it is.
        own, zone = TimeFormat.of(self.time_format), TimeFormat.of(log_time_format).zone
        if zone and not (own.zone or own.unit):
            form["time_format"] = f"{own.pattern} {zone}" if own.pattern else zone
        return {k: value for k, value in form.items() if value is not None or k not in _INHERITED}

    @model_validator(mode="after")
    def _name_each_column_once(self) -> Self:
        for names in ([*self.on, *filter(None, [self.time])], [*self.rename.values()]):
            names += filter(None, [self.matched])
            if twice := [name for name, times in Counter(names).items() if times > 1]:
                raise ValueError(f"the column {twice[0]!r} is named twice")
        if keys := [name for name in self.fill if name in (*self.on, self.time, self.matched)]:
            raise ValueError(f"fill has {keys[0]!r}, which needs none; remove it")
        if self.time_format and not self.time:
            raise ValueError("time_format needs time, the column that it describes")
        return self


def table_names(joins: Sequence[JoinConfig]) -> list[str]:
    """A distinct name for each side table, from its first path. Dates in it play no part."""
    names: list[str] = []
    for join in joins:
        parts = (part for part in reversed(join.paths[0].split("/")) if "=" not in part)
        stems = (_NO_NAME.split(part)[0] for part in parts)
        words = (re.sub(r"\W+", "_", stem).strip("_").lstrip("0123456789_") for stem in stems)
        word = next((each for each in words if each not in ("", "part")), "table")[:60]
        numbered = (f"{word}_{number}" for number in count(2))
        names.append(next(name for name in chain([word], numbered) if name not in names))
    return names
