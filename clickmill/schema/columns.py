"""The columns of a click log, rows of raw values in memory, and the tables that features read."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, Self

import numpy as np


class Role(StrEnum):
    """What a column is for. A model reads the dense, sparse and multi-hot ones: its features."""

    LABEL = "label"
    OTHER_LABEL = "other label"
    DENSE = "dense"
    SPARSE = "sparse"
    MULTI_HOT = "multi-hot"
    TIME = "time"
    WEIGHT = "weight"
    GROUP = "group"
    SEGMENT = "segment"


#: The roles that travel in ``Rows.extras``, with the type of their values.
EXTRA_TYPES: dict[Role, type] = {
    Role.OTHER_LABEL: np.int8,
    Role.TIME: np.int64,
    Role.WEIGHT: np.float32,
    Role.GROUP: np.int64,
    Role.SEGMENT: np.int64,
}


@dataclass(frozen=True)
class Column:
    """One column of a log, in one role."""

    name: str
    role: Role
    #: How many of a multi-hot feature's ids are used.
    slots: int = 1
    #: Whether those are a list's last ids, and not its first.
    keep_last: bool = False

    @property
    def stored(self) -> str:
        """Its name in shards and in ``Rows.extras``. A group, for one, may be a feature too."""
        shared = self.role in (Role.WEIGHT, Role.GROUP, Role.SEGMENT)
        return f"{self.role}({self.name})" if shared else self.name

    @property
    def stored_text(self) -> str:
        """The shards' column with the values of a segment or a label as they were written."""
        return f"text({self.name})"


@dataclass(frozen=True)
class Clock:
    """How to read a log's event times, and the sparse features that are derived from them."""

    column: str
    #: As ``data.time_format`` and ``data.timezone``.
    format: str | None = None
    timezone: str = "UTC"
    #: "hour", "weekday" or both.
    calendar: tuple[str, ...] = ()

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        return cls(record["column"], record["format"], record["timezone"], (*record["calendar"],))


@dataclass(frozen=True)
class Schema:
    """A log's columns, and the rule that turns its text into ids."""

    columns: tuple[Column, ...]
    #: A name in ``scorer.id_rules.ID_RULES``. A model only understands ids of the rule that it was
    #: trained with, so this is stored with it, and a corrected rule gets a new name.
    id_rule: str
    clock: Clock | None = None
    #: By segment column, the id of each frequent value. The features stage finds them.
    segment_values: Mapping[str, Mapping[str, int]] = field(default_factory=dict, compare=False)

    @classmethod
    def of(
        cls,
        label: str,
        dense: Iterable[str],
        sparse: Iterable[str],
        multi_hot: Iterable[tuple[str, int]] = (),
        id_rule: str | None = None,
        extras: Iterable[Column] = (),
    ) -> Self:
        """Without ``id_rule``, exactly Criteo's columns get its rule, and others are hashed."""
        columns = (
            Column(label, Role.LABEL),
            *(Column(name, Role.DENSE) for name in dense),
            *(Column(name, Role.SPARSE) for name in sparse),
            *(Column(name, Role.MULTI_HOT, slots) for name, slots in multi_hot),
        )
        rule = id_rule or ("criteo" if columns == CRITEO.columns else "fnv1a-63-v2")
        return cls((*columns, *extras), rule)

    def with_clock(self, clock: Clock | None) -> Self:
        """With this clock's columns in place of any other's. Derived ones follow the sparse."""
        derived = {*self.calendar}
        kept = [c for c in self.columns if c.role != Role.TIME and c.name not in derived]
        if clock is None:
            return replace(self, columns=(*kept,), clock=None)
        end = sum(column.role in (Role.LABEL, Role.DENSE, Role.SPARSE) for column in kept)
        added = (Column(name, Role.SPARSE) for name in replace(self, clock=clock).calendar)
        columns = (*kept[:end], *added, *kept[end:], Column(clock.column, Role.TIME))
        return replace(self, columns=columns, clock=clock)

    def with_extras(self, extras: Iterable[Column]) -> Self:
        """With these other labels, weight, group and segments in place of its own."""
        kept = (column for column in self.columns if column.role not in EXTRA_TYPES)
        return replace(self, columns=(*kept, *extras)).with_clock(self.clock)

    def keeping_last(self, names: Container[str]) -> Self:
        """With these multi-hot features using their last ids, and the others their first."""
        columns = (
            replace(c, keep_last=c.role == Role.MULTI_HOT and c.name in names) for c in self.columns
        )
        return replace(self, columns=(*columns,))

    @cached_property
    def keep_last(self) -> tuple[str, ...]:
        return tuple(sorted(column.name for column in self.columns if column.keep_last))

    @cached_property
    def calendar(self) -> dict[str, str]:
        """The sparse features that are derived from the time, each with its part of it."""
        clock = self.clock
        return {f"{part}({clock.column})": part for part in clock.calendar} if clock else {}

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        """The columns that a model's callers send: the time stands for the calendar features."""
        given = tuple(name for name in self.features if name not in self.calendar)
        return (*given, self.clock.column) if self.clock and self.calendar else given

    @cached_property
    def label(self) -> str:
        return self._named(Role.LABEL)[0]

    @cached_property
    def labels(self) -> tuple[str, ...]:
        """A model's outputs, the main label first."""
        return (self.label, *self._named(Role.OTHER_LABEL))

    @cached_property
    def weight(self) -> Column | None:
        return next((column for column in self.columns if column.role == Role.WEIGHT), None)

    @cached_property
    def group(self) -> Column | None:
        return next((column for column in self.columns if column.role == Role.GROUP), None)

    @cached_property
    def segments(self) -> tuple[Column, ...]:
        return tuple(column for column in self.columns if column.role == Role.SEGMENT)

    @cached_property
    def for_metrics(self) -> tuple[Column, ...]:
        """The other labels, the weight, the group and the segments."""
        return tuple(column for column in self.extras if column.role != Role.TIME)

    @cached_property
    def dense(self) -> tuple[str, ...]:
        return self._named(Role.DENSE)

    @cached_property
    def sparse(self) -> tuple[str, ...]:
        return self._named(Role.SPARSE)

    @cached_property
    def multi_hot(self) -> tuple[tuple[str, int], ...]:
        """Each multi-hot feature with its number of slots in ``Rows.ids``."""
        return tuple((c.name, c.slots) for c in self.columns if c.role == Role.MULTI_HOT)

    @cached_property
    def extras(self) -> tuple[Column, ...]:
        return tuple(column for column in self.columns if column.role in EXTRA_TYPES)

    @cached_property
    def features(self) -> tuple[str, ...]:
        """The model's inputs: dense, then sparse, then multi-hot."""
        return (*self.dense, *self.slots)

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The columns that are read, the label first. One with two roles is there once."""
        return tuple(dict.fromkeys(column.name for column in self.columns))

    @property
    def slots(self) -> dict[str, int]:
        """How many columns of ``Rows.ids`` each sparse and multi-hot feature takes, in order."""
        return dict.fromkeys(self.sparse, 1) | dict(self.multi_hot)

    @property
    def id_width(self) -> int:
        return sum(self.slots.values())

    @property
    def format(self) -> str:
        """As ``data.format``. A model of one format would misread the values of the other."""
        return "torchrec" if self.id_rule == "torchrec" else "logs"

    def to_json(self) -> dict[str, Any]:
        """The stored form, whose names for the features are the recipe's."""
        record: dict[str, Any] = {
            "label": self.label,
            "numbers": [*self.dense],
            "categories": [*self.sparse],
            "lists": dict(self.multi_hot),
            "id_rule": self.id_rule,
        }
        if self.keep_last:
            record["keep_last"] = [*self.keep_last]
        if self.extras:
            record["extras"] = [[column.name, str(column.role)] for column in self.extras]
        if self.segment_values:
            record["segment_values"] = {name: dict(v) for name, v in self.segment_values.items()}
        if self.clock:
            record["clock"] = asdict(self.clock) | {"calendar": [*self.clock.calendar]}
        return record

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        extras = (Column(name, Role(role)) for name, role in record.get("extras", ()))
        features = record["numbers"], record["categories"], record["lists"].items()
        clock = Clock.from_json(record["clock"]) if "clock" in record else None
        schema = cls.of(record["label"], *features, record["id_rule"], extras)
        schema = replace(schema, clock=clock, segment_values=record.get("segment_values", {}))
        return schema.keeping_last(record.get("keep_last", ()))

    def _named(self, role: Role) -> tuple[str, ...]:
        return tuple(column.name for column in self.columns if column.role == role)


CRITEO: Schema = Schema.of(
    "label", (f"I{i}" for i in range(1, 14)), (f"C{i}" for i in range(1, 27)), id_rule="criteo"
)
