"""The schema of a click log: its columns, each in a role, and the tables that features read."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, Self

import numpy as np
from pydantic import TypeAdapter

from clickmill.labels import LabelKind, binary
from clickmill.schema.derived import Condition, Joined, Past
from clickmill.scorer.feature_layout import FeatureLayout
from clickmill.scorer.kinds import KINDS, dense, multi_hot, sparse
from clickmill.scorer.kinds.kind import Feature, FeatureKind
from clickmill.scorer.times import stored_format

#: A kind's features as the recipe names them: their names, or for lists each one's slots by name.
Named = Iterable[str] | Mapping[str, int] | Iterable[tuple[str, int]]
_PAST = TypeAdapter(Past)
_JOINED = TypeAdapter(tuple[Joined, ...])


class Role(StrEnum):
    """What a column is for, unless it is a feature. A feature's role is the name of its kind."""

    LABEL = "label"
    OTHER_LABEL = "other label"
    TIME = "time"
    WEIGHT = "weight"
    GROUP = "group"
    SEGMENT = "segment"
    POSITION = "position"
    #: These three are read only for joins, histories and filters. No model's schema has them.
    KEY = "key"
    CONDITION = "condition"
    #: The parser drops the rows that fail its condition, and shards do not hold it.
    FILTER = "filter"


LABEL_KINDS: dict[str, LabelKind] = {Role.LABEL: binary.KIND, Role.OTHER_LABEL: binary.KIND}
#: The roles whose values are in ``Rows.extras``, each with their type.
EXTRA_TYPES: dict[str, type] = {
    **{role: kind.dtype for role, kind in LABEL_KINDS.items() if role != Role.LABEL},
    Role.TIME: np.int64,
    Role.WEIGHT: np.float32,
    Role.GROUP: np.int64,
    Role.SEGMENT: np.int64,
    Role.POSITION: np.int64,
}


@dataclass(frozen=True)
class Column:
    """One column of a log, in one role."""

    name: str
    role: str
    #: For a feature that holds lists: as in ``Feature``.
    slots: int = 1
    keep_last: bool = False
    #: Only for a condition or a filter.
    condition: Condition | None = None

    @property
    def stored(self) -> str:
        """Its name in shards and ``Rows.extras``, with its role if it may also be a feature."""
        if self.condition:
            return self.condition.stored
        shared = self.role in (Role.WEIGHT, Role.GROUP, Role.SEGMENT, Role.POSITION, Role.KEY)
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
    #: Each ``Trait`` of the rows' times. Parsing finds them, and a model holds later times to them.
    traits: tuple[str, ...] = field(default=(), compare=False)

    @property
    def features(self) -> dict[str, str]:
        """The calendar features' names, each with its part of the time."""
        return {f"{part}({self.column})": part for part in self.calendar}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        calendar, traits = (*record["calendar"],), (*record.get("traits", ()),)
        return cls(record["column"], stored_format(record), record["timezone"], calendar, traits)


@dataclass(frozen=True)
class Schema:
    """A log's columns, and the rule that turns its text into ids."""

    columns: tuple[Column, ...]
    #: A name in ``ID_RULES``. A model understands only the ids of the rule that it was trained on.
    id_rule: str
    clock: Clock | None = None
    #: By segment column, the id of each frequent value. The features stage finds them.
    segment_values: Mapping[str, Mapping[str, int]] = field(default_factory=dict, compare=False)
    #: How those of its features are computed that come from the log's earlier events.
    past: Past | None = None
    #: The columns that come from side tables. The preprocess stage finds them.
    joined: tuple[Joined, ...] = field(default=(), compare=False)
    #: Whether a timed join or a list of the log's own may hold a group's earlier labels, as the
    #: features of ``past`` do. The features stage finds that.
    other_histories: bool = field(default=False, compare=False)

    @classmethod
    def of(
        cls, label: str, *features: Named, id_rule: str | None = None, extras: Iterable[Column] = ()
    ) -> Self:
        """A schema with the features of each kind, in the order of ``KINDS``.

        Without ``id_rule``, exactly Criteo's columns get its rule, and any others are hashed.
        """
        columns = [Column(label, Role.LABEL)]
        for kind, named in zip(KINDS.values(), features, strict=False):
            given: Any = named
            slots = dict(given) if kind.is_list else dict.fromkeys(given, 1)
            columns += (Column(name, kind.name, count) for name, count in slots.items())
        rule = id_rule or ("criteo" if (*columns,) == CRITEO.columns else "fnv1a-63-v2")
        return cls((*columns, *extras), rule)

    def with_clock(self, clock: Clock | None) -> Self:
        """A copy with this clock's columns in place of any other's."""
        kept = [c for c in self.columns if c.role != Role.TIME and c.name not in self.calendar]
        if clock is None:
            return replace(self, columns=(*kept,), clock=None)
        # The calendar features follow the other sparse ones.
        end = 1 + sum(c.role in KINDS and not KINDS[c.role].is_list for c in kept)
        added = (Column(name, sparse.KIND.name) for name in clock.features)
        columns = (*kept[:end], *added, *kept[end:], Column(clock.column, Role.TIME))
        return replace(self, columns=columns, clock=clock)

    def with_extras(self, extras: Iterable[Column]) -> Self:
        """A copy with these other labels, weight, group and segments in place of its own."""
        kept = (column for column in self.columns if column.role not in EXTRA_TYPES)
        return replace(self, columns=(*kept, *extras)).with_clock(self.clock)

    def with_past(self, past: Past | None) -> Self:
        """A copy with these derived features in place of its own, each last of its kind."""
        own = self.past.features if self.past else ()
        columns = [column for column in self.with_clock(None).columns if column.name not in own]
        if past:
            columns += (Column(name, dense.KIND.name) for name in past.dense)
            columns += (
                Column(each.name, multi_hot.KIND.name, each.last) for each in past.histories
            )
            order = {role: place for place, role in enumerate((Role.LABEL, *KINDS))}
            columns.sort(key=lambda column: order.get(column.role, len(order)))
        return replace(self, columns=(*columns,), past=past).with_clock(self.clock)

    def to_read(self, keys: Iterable[str] = (), conditions: Iterable[Condition] = ()) -> Self:
        """The columns to read from files: no derived feature, but what those are computed from.

        ``keys`` and ``conditions`` are read as well.
        """
        schema, past = self.with_past(None), self.past or Past()
        named = sorted({*keys, *past.keys} - {*self.sparse})
        tests = sorted({*conditions, *past.conditions}, key=str)
        added = [Column(name, Role.KEY) for name in named]
        added += (Column(each.column, Role.CONDITION, condition=each) for each in tests)
        return replace(schema, columns=(*schema.columns, *added), joined=())

    def key_column(self, name: str) -> str:
        """The shards' column with the ids of a key, which are null where missing."""
        return name if name in self.sparse else Column(name, Role.KEY).stored

    def keeping_last(self, names: Container[str]) -> Self:
        """A copy in which these lists keep their last items, and the others their first."""
        columns = (replace(c, keep_last=_truncates(c) and c.name in names) for c in self.columns)
        return replace(self, columns=(*columns,))

    def as_parsed(self) -> Self:
        """A copy without the slots of lists that shards hold whole, which parsing ignores."""
        columns = (replace(c, slots=1) if _truncates(c) else c for c in self.columns)
        return replace(self, columns=(*columns,))

    @cached_property
    def layout(self) -> FeatureLayout:
        """The features, each with its slots in ``Rows.dense`` or ``Rows.ids``."""
        return FeatureLayout.of(
            Feature(column.name, KINDS[column.role], slots=column.slots, keep_last=column.keep_last)
            for column in self.columns
            if column.role in KINDS
        )

    @cached_property
    def keep_last(self) -> tuple[str, ...]:
        return tuple(sorted(column.name for column in self.columns if column.keep_last))

    @cached_property
    def calendar(self) -> dict[str, str]:
        """The sparse features that are derived from the time, each with its part of it."""
        return self.clock.features if self.clock else {}

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        """The columns that a model's callers send: the time stands for the calendar features."""
        given = tuple(name for name in self.features if name not in self.calendar)
        return (*given, self.clock.column) if self.clock and self.calendar else given

    @cached_property
    def label(self) -> str:
        return next(column.name for column in self.columns if column.role == Role.LABEL)

    @cached_property
    def label_kinds(self) -> dict[str, LabelKind]:
        """A model's outputs by name, the main label first."""
        return {c.name: LABEL_KINDS[c.role] for c in self.columns if c.role in LABEL_KINDS}

    @cached_property
    def labels(self) -> tuple[str, ...]:
        return (*self.label_kinds,)

    @cached_property
    def weight(self) -> Column | None:
        return next((column for column in self.columns if column.role == Role.WEIGHT), None)

    @cached_property
    def group(self) -> Column | None:
        return next((column for column in self.columns if column.role == Role.GROUP), None)

    @cached_property
    def position(self) -> Column | None:
        return next((column for column in self.columns if column.role == Role.POSITION), None)

    @cached_property
    def filters(self) -> tuple[Condition, ...]:
        return tuple(c.condition for c in self.columns if c.condition and c.role == Role.FILTER)

    @cached_property
    def segments(self) -> tuple[Column, ...]:
        return tuple(column for column in self.columns if column.role == Role.SEGMENT)

    @cached_property
    def for_metrics(self) -> tuple[Column, ...]:
        """The other labels, the weight, the group and the segments."""
        return tuple(
            column for column in self.extras if column.role not in (Role.TIME, Role.POSITION)
        )

    @cached_property
    def dense(self) -> tuple[str, ...]:
        """The features of one number, which the encoder standardises."""
        return (*self._slots("dense", lists=False),)

    @cached_property
    def sparse(self) -> tuple[str, ...]:
        """The features of one id."""
        return (*self._slots("ids", lists=False),)

    @cached_property
    def multi_hot(self) -> tuple[tuple[str, int], ...]:
        """The features of several ids, each with its number of slots."""
        return (*self._slots("ids", lists=True).items(),)

    @cached_property
    def extras(self) -> tuple[Column, ...]:
        return tuple(column for column in self.columns if column.role in EXTRA_TYPES)

    @cached_property
    def features(self) -> tuple[str, ...]:
        """The names of the model's inputs, kind by kind."""
        return (*self.layout.by_name,)

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The columns that are read, the label first. One with two roles is there once."""
        return tuple(dict.fromkeys(column.name for column in self.columns))

    @property
    def slots(self) -> dict[str, int]:
        """The features of ids, in order, each with its number of slots."""
        return dict.fromkeys(self.sparse, 1) | dict(self.multi_hot)

    @property
    def format(self) -> str:
        """The ``data.format`` of its files. A model would misread values of the other format."""
        return "torchrec" if self.id_rule == "torchrec" else "logs"

    def data_settings(self) -> dict[str, Any]:
        """The keys of ``[data]`` that name these columns, without the time and the id rule."""
        return {
            "label": self.label,
            **self.with_clock(None)._features_by_setting(),
            "keep_last": [*self.keep_last],
            "other_labels": [*self.labels[1:]],
            "weight": self.weight and self.weight.name,
            "group": self.group and self.group.name,
            "segments": [column.name for column in self.segments],
        }

    def to_json(self) -> dict[str, Any]:
        """The stored form, whose names for the features are the recipe's."""
        record = {"label": self.label, **self._features_by_setting(), "id_rule": self.id_rule}
        if self.keep_last:
            record["keep_last"] = [*self.keep_last]
        if self.extras:
            record["extras"] = [[column.name, str(column.role)] for column in self.extras]
        if self.other_histories:
            record["other_histories"] = True
        if self.segment_values:
            record["segment_values"] = {name: dict(v) for name, v in self.segment_values.items()}
        if self.clock:
            lists = {"calendar": [*self.clock.calendar], "traits": [*self.clock.traits]}
            record["clock"] = asdict(self.clock) | lists
        if self.past:
            record["past"] = _PAST.dump_python(self.past, mode="json")
        if self.joined:
            record["joined"] = _JOINED.dump_python(self.joined, mode="json")
        if read := [c.stored for c in self.columns if c.role in (Role.KEY, Role.CONDITION)]:
            record["also_read"] = read
        return record

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        extras = (Column(name, Role(role)) for name, role in record.get("extras", ()))
        features = (record.get(kind.setting, ()) for kind in KINDS.values())
        clock = Clock.from_json(record["clock"]) if "clock" in record else None
        schema = cls.of(record["label"], *features, id_rule=record["id_rule"], extras=extras)
        schema = replace(schema, clock=clock, segment_values=record.get("segment_values", {}))
        schema = replace(schema, other_histories="other_histories" in record)
        if "past" in record:
            schema = replace(schema, past=_PAST.validate_python(record["past"]))
        if "joined" in record:
            schema = replace(schema, joined=_JOINED.validate_python(record["joined"]))
        return schema.keeping_last(record.get("keep_last", ()))

    def _slots(self, tensor: str, lists: bool) -> dict[str, int]:
        chosen = (f for f in self.layout.features if f.kind.tensor == tensor)
        return {feature.name: feature.slots for feature in chosen if feature.kind.is_list == lists}

    def _features_by_setting(self) -> dict[str, Any]:
        def named(kind: FeatureKind) -> Named:
            slots = {c.name: c.slots for c in self.columns if c.role == kind.name}
            return slots if kind.is_list else [*slots]

        return {kind.setting: named(kind) for kind in KINDS.values()}


def _truncates(column: Column) -> bool:
    return column.role in KINDS and KINDS[column.role].truncates


CRITEO: Schema = Schema.of(
    "label", (f"I{i}" for i in range(1, 14)), (f"C{i}" for i in range(1, 27)), id_rule="criteo"
)


@dataclass(frozen=True)
class TableSpec:
    """An embedding table: its size, and the features that read it."""

    name: str
    rows: int
    dim: int
    features: tuple[str, ...]
    #: The most embedding indices that one example looks up in it.
    lookups: int = 1
    #: The lists that its first feature attends over, each with its number of slots.
    attended: tuple[tuple[str, int], ...] = ()

    @property
    def bags(self) -> dict[str, int]:
        """By feature, how many sums of embeddings it gets: one, or for attention one for a slot."""
        return dict.fromkeys(self.features, 1) | dict(self.attended)

    @property
    def bag_count(self) -> int:
        return sum(self.bags.values())


def table_specs(
    schema: Schema,
    rows: Mapping[str, int],
    dim: int,
    synthetic_lookups: Sequence[int] = (),
    shared: Mapping[str, str] | None = None,
    pooling: Mapping[str, str] | None = None,
) -> tuple[TableSpec, ...]:
    """A spec for each table in ``rows``, in that order. A feature reads the table of its own name.

    ``synthetic_lookups`` is ``features.multi_hot_sizes``: none, or one for each sparse feature.
    ``shared`` is ``features.shared_tables``, whose features read another's table.
    """
    lookups = schema.slots | dict(zip(schema.sparse, synthetic_lookups, strict=False))
    readers = features_by_table(embedded_features(schema, rows), shared or {})

    def spec(name: str, count: int) -> TableSpec:
        own = {feature: lookups.get(feature, 1) for feature in readers[name]}
        attended = (each for each in own.items() if (pooling or {}).get(each[0]) == "attention")
        return TableSpec(name, count, dim, readers[name], sum(own.values()), (*attended,))

    return tuple(spec(name, count) for name, count in rows.items())


def embedded_features(schema: Schema, tables: Container[str]) -> list[str]:
    """The features that read a table, in the network's order. Dense ones need buckets."""
    return [*schema.slots, *(name for name in schema.dense if name in tables)]


def features_by_table(
    features: Iterable[str], shared: Mapping[str, str]
) -> dict[str, tuple[str, ...]]:
    """The features that read each table. A table has the name of the first, which owns it."""
    features = [*features]
    return {
        name: (name, *(other for other in features if shared.get(other) == name))
        for name in features
        if name not in shared
    }
