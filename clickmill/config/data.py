"""The recipe's ``[data]`` section: its settings on columns, joined to those on files and rows."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, create_model, model_validator

from clickmill.config.conditions import Test
from clickmill.config.file_form import FileForm, Name
from clickmill.config.joins import JoinConfig
from clickmill.config.row_choice import PATH_KEYS, RowChoice
from clickmill.config.section import Section
from clickmill.schema.columns import CRITEO, Clock, Column, Role, Schema
from clickmill.scorer.kinds import KINDS
from clickmill.scorer.kinds.kind import FeatureKind

FEATURE_KEYS = tuple(kind.setting for kind in KINDS.values())


def _field_of(kind: FeatureKind) -> tuple[Any, Any]:
    if kind.is_list:
        slots: Any = Annotated[int, Field(ge=1, le=kind.most_slots)]
        return dict[Name, slots], Field(default={}, description=kind.description)
    return list[Name], Field(default=[], description=kind.description)


if TYPE_CHECKING:
    _Features = Section
else:  # A setting for each kind of feature. Read them through ``DataConfig.columns``.
    _Features = create_model(
        "_Features", __base__=Section, **{kind.setting: _field_of(kind) for kind in KINDS.values()}
    )


class DataConfig(FileForm, RowChoice, _Features):
    """Which rows to read, and how to split them."""

    most_changed = (
        *(*PATH_KEYS, "exclude", "last_days", "format", "label", "positive"),
        *("other_labels", "weight", "group", "segments", *FEATURE_KEYS, "keep_last"),
        *("optional_columns", "id_rule", "id_column"),
    )
    # The files that the paths choose enter the keys themselves. With a time column, the schema
    # and ``split_settings`` add the settings on time.
    unkeyed = frozenset({*PATH_KEYS, "dask_address", "as_of", "label_delay_hours", "timezone"})

    format: Literal["logs", "torchrec"] = "logs"
    """torchrec: the NumPy files of TorchRec's converters, whose values the model then takes in
    place of raw ones. Default: as the names of the files say."""
    other_labels: list[Name] = Field(default=[])
    """More columns of 0 and 1 to predict, each with an output of its own. A missing value leaves
    the row out of that label's loss and metrics."""
    weight: Name | None = None
    """The column of each row's weight, in the loss and all metrics."""
    group: Name | None = None
    """The column, such as the user, for the AUC within groups."""
    segments: list[Name] = Field(default=[])
    """Columns whose frequent values each get metrics of their own."""
    position: Name | None = None
    """The column of the place at which an item was shown. Its effect is learnt as a bias, which the
    export leaves out."""
    where: dict[Name, Test] = Field(default={})
    """Keep only the rows that meet all these tests, as in { rating = "!= 3", country = ["fr",
    "de"] }. A missing value meets none."""
    joins: list[JoinConfig] = Field(default=[])
    """Side tables, each under [[data.joins]]."""
    keep_last: list[Name] = Field(default=[])
    """Lists whose last ids are used and not their first, such as a history that ends with the
    newest."""
    id_rule: Literal["criteo", "fnv1a-63", "fnv1a-63-v2"] | None = None
    """How a value becomes an id, for callers that hash ids themselves. Default: that of the model
    to start from; else criteo for Criteo's columns, else fnv1a-63-v2."""

    def keyed(self) -> dict[str, Any]:
        return super().keyed() | {"joins": [join.keyed() for join in self.joins]}

    @property
    def all_paths(self) -> dict[str, list[str]]:
        """The paths of the log and of its side tables, by the dotted name of their setting."""
        sides = {f"data.joins.{n}.paths": join.paths for n, join in enumerate(self.joins)}
        return {f"data.{key}": getattr(self, key) for key in PATH_KEYS} | sides

    @property
    def features(self) -> dict[FeatureKind, Any]:
        """By kind, the value of the setting that names its features."""
        return {kind: getattr(self, kind.setting) for kind in KINDS.values()}

    def address_of(self, path: str) -> str:
        """A source's path with the credentials that the recipe gave it, which records lack."""
        return {each: each for own in self.all_paths.values() for each in own}.get(path, path)

    @property
    def lists_with_slots(self) -> dict[str, int]:
        """The features that hold lists, of any kind."""
        return {n: given[n] for kind, given in self.features.items() if kind.is_list for n in given}

    @property
    def columns(self) -> Schema:
        """The schema of these settings alone. ``Recipe.columns`` adds the calendar features."""
        if self.format == "torchrec":
            lists = self.lists_with_slots
            singles = () if lists else CRITEO.sparse
            schema = Schema.of("label", CRITEO.dense, singles, lists, id_rule="torchrec")
            return schema.keeping_last(self.keep_last)
        clock = Clock(self.time, self.time_format, self.timezone) if self.time else None
        if any(features := self.features.values()):
            schema = Schema.of(self.label, *features, id_rule=self.id_rule)
        else:
            schema = replace(CRITEO, id_rule=self.id_rule or CRITEO.id_rule)
        return schema.with_extras(self._for_metrics).with_clock(clock).keeping_last(self.keep_last)

    @property
    def _for_metrics(self) -> list[Column]:
        named: dict[Role, Sequence[str | None]] = {
            Role.OTHER_LABEL: self.other_labels,
            Role.WEIGHT: [self.weight],
            Role.GROUP: [self.group],
            Role.SEGMENT: self.segments,
            Role.POSITION: [self.position],
        }
        return [Column(name, role) for role, names in named.items() for name in names if name]

    @model_validator(mode="after")
    def _name_each_column_once(self) -> Self:
        labels = [self.label, *self.other_labels]
        names = Counter([*labels, *(name for given in self.features.values() for name in given)])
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
        if not self.time and any(join.time for join in self.joins):
            raise ValueError("a join with a time needs data.time, the column of event times")
        for join in self.joins:
            if join.thousands == (join.decimal or self.decimal):
                raise ValueError(
                    f'a join\'s thousands = "{join.thousands}" needs the other decimal'
                )
        if self.positive and any(join.matched == self.label for join in self.joins):
            raise ValueError(f"the label {self.label!r} is a join's matched; remove positive")
        if self.time_format and not self.time:
            raise ValueError("time_format needs data.time, the column that it describes")
        if self.id_column in ("probability", *(f"probability_{n}" for n in self.other_labels)):
            raise ValueError(f"id_column cannot be {self.id_column!r}, which is the scores' column")
        lists = self.lists_with_slots
        if listed := [name for name in (self.group, *self.segments) if name in lists]:
            raise ValueError(f"{listed[0]!r} is a list; a group or segment has one value to a row")
        return self

    @model_validator(mode="after")
    def _name_only_known_columns(self) -> Self:
        known = {*self.columns.features, *(column.name for column in self._for_metrics)}
        if others := [name for name in self.optional_columns if name not in known]:
            raise ValueError(
                f"optional_columns has {others[0]!r}, which is not in numbers, categories or "
                "lists; add it there, or remove it"
            )
        if others := [name for name in self.keep_last if name not in self.columns.keep_last]:
            raise ValueError(
                f"keep_last has {others[0]!r}, which is not in lists; add it there, or remove it"
            )
        return self

    @model_validator(mode="after")
    def _leave_converted_columns_alone(self) -> Self:
        if self.format != "torchrec":
            return self
        fixed = self.columns
        own = fixed.data_settings()
        if (
            (self.label, (*fixed.slots,)) != (CRITEO.label, CRITEO.sparse)
            or self.time
            or self.joins
            or self.where
            or self._for_metrics
            or any(given and given != own[kind.setting] for kind, given in self.features.items())
        ):
            raise ValueError("TorchRec's files have Criteo's columns; name none in the recipe")
        return self
