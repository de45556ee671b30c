"""The settings of ``[data]`` that say how a file is written, whatever its columns."""

import codecs
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from clickmill.config.conditions import threshold_or_values
from clickmill.config.section import Section
from clickmill.core.hashing import fingerprint
from clickmill.labels.binary import label_value
from clickmill.schema.columns import Schema
from clickmill.scorer.id_rules import ID_RULES
from clickmill.scorer.kinds.kind import ValueForm

#: The settings that divide a file into rows and fields.
FORM_KEYS = (
    *("separator", "quoted", "escapes", "decimal", "thousands", "encoding", "skip_lines"),
    *("column_names", "member"),
)
#: The settings of training that also apply to the files to score, unless others are given.
INHERITED_KEYS = (
    *("label", "id_column", "column_names", "list_separator", "quoted", "decimal"),
    *("thousands", "positive", "optional_columns"),
)
#: How users write the separators that they cannot type.
_SPELT_MARKS = {"tab": "\t", r"\t": "\t"} | dict.fromkeys((r"\x01", r"\001", r"\u0001"), "\x01")
Name = Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]


def label_meaning(positive: str | Sequence[str] | None) -> list[str] | None:
    """``data.positive`` in one spelling, so that two settings which mean the same are equal."""
    if isinstance(positive, str):
        return [" ".join(str(label_value(word)) for word in positive.split())]
    return None if positive is None else sorted({str(label_value(value)) for value in positive})


def with_written_decimal(data: dict[str, Any]) -> dict[str, Any]:
    """``[data]`` as a user wrote it, where a ``decimal`` also settles what 1.234 is.

    A stored recipe holds ``decimal`` whether it was set or not, so ``thousands`` keeps the choice.
    """
    if "decimal" not in data:
        return data
    return {"thousands": "none" if data["decimal"] == "." else "auto"} | data


def confirmations(data: Mapping[str, Any]) -> dict[str, Any]:
    """The settings in ``[data]`` that only let ambiguous text pass, each with its default.

    Where the default reads a file at all, it gives the same rows.
    """
    found: dict[str, Any] = {"escapes": None} if data["escapes"] is False else {}
    if (data["decimal"], data["thousands"]) == (".", "none"):
        found["thousands"] = "auto"
    return found


def _is_one_mark(mark: str | None) -> str | None:
    mark = mark and _SPELT_MARKS.get(mark, mark)
    if mark is None or (
        len(mark) == 1 and mark.isascii() and not mark.isalnum() and mark not in '\0\r\n".-'
    ):
        return mark
    raise ValueError(f"{mark!r} cannot separate fields; give one mark, such as ';'")


def _is_known(encoding: str | None) -> str | None:
    try:
        "a".encode(encoding or "utf-8")
    except LookupError:
        raise ValueError(f"unknown encoding {encoding!r}; try cp1252 or shift_jis") from None
    return encoding and codecs.lookup(encoding).name


Separator = Annotated[str | None, AfterValidator(_is_one_mark)]
Encoding = Annotated[str | None, AfterValidator(_is_known)]


class FileForm(Section):
    """All that the readers need besides a ``Schema``."""

    label: Name = "label"
    """The column that is 1 for a click, else 0. Also read: -1/1, true/false, t/f and yes/no."""
    positive: str | list[str] | None = None
    """Which values of the label count as 1: a threshold such as ">= 4", or a list of them. All
    others count as 0."""
    optional_columns: list[Name] = Field(default=[])
    """Columns that a file may lack. They are then read as missing, and a weight as 1."""
    id_column: Name | None = None
    """A column that `clickmill predict` copies beside the scores."""
    max_bad_rows: int = Field(default=0, ge=0)
    """So many bad rows go to rejects.csv before the run stops."""
    separator: Separator = None
    """Between fields. Default: a tab, ',', ';', '|' or Hive's Ctrl-A, as found."""
    list_separator: Name | None = None
    """Between the items of a list written as text. Default: '|'."""
    quoted: bool = True
    """false: a double quote is ordinary text."""
    escapes: bool | None = None
    """true: a backslash escapes the next character, as in the text of ClickHouse or PostgreSQL.
    false: it is ordinary text. Default: a value that seems escaped is refused."""
    decimal: Literal[".", ","] = "."
    """The decimal mark of numbers."""
    thousands: Literal["auto", "none", ".", ","] = "auto"
    """The mark between thousands. auto: a point in a file with semicolons and decimal commas, and
    elsewhere an ambiguous number is refused. Writing decimal = "." in a recipe file means none."""
    encoding: Encoding = None
    """Of text files, such as cp1252. Default: UTF-8 or UTF-16."""
    skip_lines: int = Field(default=0, ge=0, le=1000)
    """Lines to pass over at the top of each text file."""
    column_names: list[Annotated[str, Field(coerce_numbers_to_str=True)]] = Field(default=[])
    """The names of all the columns in files without a header."""
    member: Name | None = None
    """Which file to read in a zip or tar archive of several."""

    def value_form(self, schema: Schema) -> ValueForm:
        """What the kinds of feature need to convert a column."""
        return ValueForm(ID_RULES[schema.id_rule], self.decimal, self.list_separator)

    def parse_key(self, schema: Schema) -> str:
        """A hash of all that a file's shards depend on, besides the file."""
        keys = FileForm.model_fields.keys() - {"id_column", "max_bad_rows"}
        columns = schema.as_parsed().to_json() | {"order": schema.features, "segment_values": None}
        if schema.filters:
            columns["filters"] = [*map(str, schema.filters)]
        return fingerprint([columns, self.model_dump(mode="json", include=keys)])

    def non_defaults(self) -> dict[str, Any]:
        changed = super().non_defaults()
        return {key: changed[key] for key in changed if key not in confirmations(self.keyed())}

    @model_validator(mode="after")
    def _marks_differ(self) -> Self:
        if self.thousands == self.decimal:
            other = "," if self.decimal == "." else "."
            raise ValueError(f'thousands = "{self.thousands}" needs decimal = "{other}"')
        return self

    @field_validator("positive", mode="before")
    @classmethod
    def _is_a_threshold_or_values(cls, given: Any) -> Any:
        return None if given is None else threshold_or_values(given)
