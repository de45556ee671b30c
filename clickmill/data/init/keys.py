"""Finding the key by which a side table joins the sampled events, from names and from values."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickmill.config.data import DataConfig
from clickmill.data.init import names
from clickmill.data.init.column import SampledColumn
from clickmill.data.init.event_time import TimeColumn, find_times
from clickmill.data.init.raw_sample import read_columns
from clickmill.data.init.tables import InputTable
from clickmill.data.joins.engine import connected

_MOST_CANDIDATES, _MOST_PARTS = 8, 3
#: Without a name to go by, a key needs so many values, and this share of them in the table.
_FEWEST_VALUES, _NEARLY_ALL = 20, 0.9


class Unjoinable(Exception):
    """Why a table cannot be joined, and what to do about it."""


@dataclass
class EventColumns:
    """The sampled events' columns that could be keys: the log's, and those of earlier joins."""

    columns: dict[str, SampledColumn]
    #: By column, the name of the table that it came from.
    tables: dict[str, str]
    time: TimeColumn | None

    def add(self, name: str, values: pa.Array, table: str) -> None:
        if (column := SampledColumn(name, values)).may_be_key:
            self.columns[name], self.tables[name] = column, table


@dataclass(frozen=True)
class Pair:
    """A column of the events, and the side table's column with the same ids."""

    ours: SampledColumn
    theirs: SampledColumn
    #: How well their names agree, as ``names.affinity`` rates it.
    affinity: int

    @cached_property
    def found(self) -> float:
        """The share of the events' distinct ids that the table has."""
        ids = self.ours.distinct_ids
        return pc.mean(pc.is_in(ids, self.theirs.distinct_ids)).as_py() or 0.0

    @property
    def is_evident(self) -> bool:
        """Whether the values alone show a key. Small numbers lie within any larger range."""
        ours, theirs = len(self.ours.distinct_ids), len(self.theirs.distinct_ids)
        is_distinctive = self.ours.share(r"^\d{1,7}(\.0*)?$") < 0.5 or (
            ours >= _NEARLY_ALL * theirs and not names.is_quantity(self.ours.name)
        )
        return ours >= _FEWEST_VALUES and is_distinctive and self.found >= _NEARLY_ALL


@dataclass(frozen=True)
class Key:
    """How a side table joins the events."""

    pairs: Sequence[Pair]
    #: For each sampled event, the number of its row in the table, or -1.
    rows: np.ndarray
    time: TimeColumn | None = None

    @property
    def on(self) -> list[str]:
        return [pair.ours.name for pair in self.pairs]

    @property
    def matched(self) -> float:
        return float(np.mean(self.rows >= 0))

    @property
    def affinity(self) -> int:
        return min(pair.affinity for pair in self.pairs)

    @property
    def is_unique(self) -> bool:
        return _is_unique([pair.theirs.ids for pair in self.pairs])

    @property
    def repeated(self) -> float:
        """The share of the matched events whose row an earlier event has too."""
        rows = self.rows[self.rows >= 0]
        return 1 - len(np.unique(rows)) / len(rows)


@dataclass
class SideKeys:
    """A side table's columns of ids and of times, in all its rows up to a limit."""

    table: InputTable
    columns: dict[str, SampledColumn] = field(default_factory=dict)
    times: list[TimeColumn] = field(default_factory=list)
    #: The number of rows that were read, if the table has more.
    cut_at: int | None = None

    @classmethod
    def read(cls, table: InputTable, others: Mapping[str, str], config: DataConfig) -> "SideKeys":
        """``others`` has the other tables' columns, each with its table's name."""
        config = config.model_copy(update={"time": None, "time_format": None})
        times = [each.name for each in find_times([*table.columns.values()], config)]

        def promise(column: SampledColumn) -> tuple[int, bool]:
            best = max(names.affinity(*each, column.name, table.name) for each in others.items())
            return best, column.distinct > len(column.values) / 2

        ids = [c for c in table.columns.values() if c.may_be_key and c.name not in times]
        ids = sorted((c for c in ids if any(promise(c))), key=promise, reverse=True)
        wanted = [column.name for column in ids[:_MOST_CANDIDATES]]
        if not wanted:
            return cls(table)
        values, cut_at = read_columns(table.files, table.opening, wanted + times, config)
        columns = {name: SampledColumn(name, values[name]) for name in wanted}
        found = find_times([SampledColumn(name, values[name]) for name in times], config)
        return cls(table, columns, [*found], cut_at)


def find_key(side: SideKeys, events: EventColumns) -> Key:
    """The fewest columns that tell the table's rows apart, with a time if they need one."""
    pairs = _pairs(side, events)
    sizes = range(1, _MOST_PARTS + 1)
    choices = [each for size in sizes for each in combinations(pairs, size)]
    for choice in (each for each in choices if _is_unique([p.theirs.ids for p in each])):
        return _checked(Key(choice, _matching_rows(choice)), side)
    times = sorted(side.times, key=lambda each: -names.validity_rank(each.name))
    for choice in choices:
        for time in (each for each in times if names.validity_rank(each.name)):
            if _is_unique([*(pair.theirs.ids for pair in choice), time.instants]):
                return _by_time(choice, time, side, events)
    raise Unjoinable(_repetition(max(pairs, key=lambda pair: len(pair.theirs.distinct_ids))))


def find_event_key(side: SideKeys, events: EventColumns) -> Key:
    """The columns by which a table of outcomes names an impression. A key may occur twice."""
    pairs = _pairs(side, events)
    ids = [p for p in pairs if names.is_identifier(p.ours.name) or not p.ours.repeats] or pairs
    # A missing id matches nothing, so a click of a visitor without a user id would be lost.
    whole = [pair for pair in ids if min(pair.ours.ids.min(), pair.theirs.ids.min()) >= 0]
    choices = (each for each in (whole, ids, pairs) if each)
    chosen = next((each for each in choices if _is_unique([p.ours.ids for p in each])), ids)
    return _checked(Key(chosen, _matching_rows(chosen)), side)


def _pairs(side: SideKeys, events: EventColumns) -> list[Pair]:
    """The columns that hold the same ids, the likeliest first. Each column is in one pair."""
    every = [
        Pair(ours, theirs, names.affinity(name, events.tables[name], theirs.name, side.table.name))
        for name, ours in events.columns.items()
        for theirs in side.columns.values()
    ]
    named = [pair for pair in every if pair.affinity >= names.RELATED]
    # Of a table that was read only in part, the sampled events may have no row.
    found = [p for p in named if p.found or (side.cut_at and p.affinity == names.SAME)]
    found = [p for p in found if p.affinity == names.SAME or p.found > 0.5 or not p.ours.repeats]
    if not any(names.is_identifier(pair.theirs.name) for pair in found):
        if keys := [pair for pair in named if names.is_identifier(pair.theirs.name)]:
            raise Unjoinable(_mismatch(max(keys, key=lambda pair: pair.affinity)))
        found += _by_values([pair for pair in every if pair.affinity < names.RELATED])
    chosen: list[Pair] = []
    for pair in sorted(found, key=lambda pair: (-pair.affinity, -len(pair.ours.distinct_ids))):
        if not any(pair.ours is each.ours or pair.theirs is each.theirs for each in chosen):
            chosen.append(pair)
    if not chosen:
        raise Unjoinable(
            "none of its columns has the name or the ids of a column in the log. Give its key the "
            "name that the log uses"
        )
    return chosen


def _by_values(pairs: list[Pair]) -> Iterator[Pair]:
    """The pairs whose values show a key, unless the table's column fits several of the events'."""
    evident = [p for p in pairs if p.is_evident or (p.affinity and p.found and not p.ours.repeats)]
    for pair in evident:
        if sum(each.theirs is pair.theirs for each in evident) == 1:
            yield pair


def _by_time(pairs: Sequence[Pair], time: TimeColumn, side: SideKeys, events: EventColumns) -> Key:
    key = " and ".join(pair.theirs.name for pair in pairs)
    if all(any(map(kind, side.table.columns)) for kind in (names.is_user, names.is_item)) and (
        len(pairs) == 1 or names.are_clicks(side.table.name)
    ):
        raise Unjoinable(
            f"it holds events, several for each {key}, and has other columns than the log. If "
            "they belong to the log, give them its columns"
        )
    if not events.time:
        raise Unjoinable(
            f"it has several rows for each {key}, by {time.name}, and the log has no event time "
            "to choose one by. Give --set data.time=COLUMN, or keep one row for each"
        )
    if len(time.formats) > 1:
        raise Unjoinable(
            f"its {time.name} can be read as {' or '.join(map(str, time.formats))}. Write it as "
            "in 2030-02-01"
        )
    found = Key(pairs, _matching_rows(pairs, events.time.instants, time.instants), time)
    if not side.cut_at and found.matched < np.mean(_matching_rows(pairs) >= 0) / 10:
        raise Unjoinable(
            f"it has several rows for some {key}, and by {time.name} only {found.matched:.0%} of "
            "the events have an earlier one. Keep one row for each"
        )
    return _checked(found, side)


def _checked(key: Key, side: SideKeys) -> Key:
    if not (key.matched or side.cut_at):
        raise Unjoinable(
            f"no sampled event has a row with its {' and '.join(key.on)}. Give a table of the "
            "same events"
        )
    return key


def _mismatch(pair: Pair) -> str:
    ours, theirs = (f"{c.name} has {c.text[0].as_py()[:40]!r}" for c in (pair.ours, pair.theirs))
    return (
        f"it has {pair.found:.0%} of the log's ids. Its {theirs}, and the log's {ours}. Write the "
        "ids alike in both"
    )


def _repetition(pair: Pair) -> str:
    values, counts = pair.theirs.text.value_counts().flatten()
    most = int(np.argmax(counts))
    return (
        f"its {pair.theirs.name} {values[most].as_py()[:40]!r} has {counts[most].as_py():,} rows, "
        "and no column of times tells them apart. Keep one row for each, with any several values "
        "as a list, or add the time since which each row holds"
    )


def _is_unique(columns: Sequence[np.ndarray]) -> bool:
    """Whether no two rows have the same values. Rows that lack one are not counted."""
    table = pa.table({str(n): each for n, each in enumerate(columns)})
    table = table.filter(np.all([each >= 0 for each in columns], axis=0))
    return len(table.group_by(table.column_names).aggregate([])) == len(table) > 0


def _matching_rows(
    pairs: Sequence[Pair], ours: np.ndarray | None = None, theirs: np.ndarray | None = None
) -> np.ndarray:
    """Each event's row in the table, or -1. With both sides' times, the newest from before it."""

    def numbered(columns: list[np.ndarray], times: np.ndarray | None) -> pa.Table:
        named = {f"k{n}": each for n, each in enumerate(columns)}
        named |= {} if times is None else {"t": times}
        table = pa.table(named | {"n": np.arange(len(columns[0]))})
        return table.filter(np.all([each >= 0 for each in named.values()], axis=0))

    on = " AND ".join(f"e.k{n} = s.k{n}" for n in range(len(pairs)))
    join = f"JOIN s ON {on}" if ours is None else f"ASOF JOIN s ON {on} AND e.t > s.t"
    with connected() as database:
        database.register("e", numbered([pair.ours.ids for pair in pairs], ours))
        database.register("side", numbered([pair.theirs.ids for pair in pairs], theirs))
        rows = "SELECT * EXCLUDE (n), min(n) AS n FROM side GROUP BY ALL"
        query = f"WITH s AS ({rows}) SELECT e.n AS event, s.n AS found FROM e {join}"
        matches = database.execute(query).fetchnumpy()
    found = np.full(len(pairs[0].ours.ids), -1)
    found[matches["event"]] = matches["found"]
    return found
