"""Proposing the joins of a log's side tables, and the roles of the columns that they add."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickmill.config.data import DataConfig
from clickmill.core.errors import UserError
from clickmill.data.init import leaks, names, roles
from clickmill.data.init.column import SampledColumn
from clickmill.data.init.event_time import TimeColumn, choose_event_time, find_times
from clickmill.data.init.keys import (
    EventColumns,
    Key,
    SideKeys,
    Unjoinable,
    find_event_key,
    find_key,
)
from clickmill.data.init.label import named_label
from clickmill.data.init.raw_sample import RawSample, read_columns
from clickmill.data.init.roles import Guess
from clickmill.data.init.tables import GivenTables, InputTable
from clickmill.scorer.values import is_text, to_text

#: A click's key may fit several impressions in this share of the clicks.
_MOST_AMBIGUOUS = 0.01
_FEW_MATCHES = 0.5
_FEWEST_NAMES = 10


@dataclass(frozen=True)
class ProposedJoin:
    """One of ``data.joins``, with the table's rows that the sampled events match."""

    table: InputTable
    key: Key
    rename: dict[str, str]
    #: Its other columns, by the recipe's names. Each matched row is in them once.
    columns: dict[str, SampledColumn]
    #: The label, if the table gives it: one of its columns, or a name for having a match.
    label: str | None = None
    #: The settings that say how its files are written.
    form: dict[str, Any] = field(default_factory=dict)
    #: Whether the table was too large to be read to its end.
    is_cut: bool = False

    @property
    def time(self) -> str | None:
        return self.rename.get(time.name, time.name) if (time := self.key.time) else None

    @cached_property
    def first_events(self) -> np.ndarray:
        """For each row of ``columns``, the first event that matches it."""
        rows, first = np.unique(self.key.rows, return_index=True)
        return first[rows >= 0]

    def of_events(self, name: str) -> SampledColumn:
        """A column with a value for each sampled event."""
        rows, column = self.key.rows, self.columns[name]
        places = np.searchsorted(rows[self.first_events], rows)
        return replace(column, values=column.values.take(pa.array(places, mask=rows < 0)))

    def find_decimal(self, usual: str, has_comma_lists: bool) -> None:
        """Set the mark that its numbers are read with. ``usual`` is the log's."""
        columns = [*self.columns.values()]
        texts = (column for column in columns if is_text(column.values))
        has_points = any(column.share(r"^-?\d+\.(\d\d?|\d{4,})$") > 0.1 for column in texts)
        has_commas = not has_comma_lists and roles.has_decimal_commas(columns)
        mark = "." if has_points else "," if has_commas else usual
        self.form.update({} if mark == usual else {"decimal": mark})
        for column in columns:
            column.decimal = mark

    def leak_of(
        self, column: SampledColumn, role: str, labels: np.ndarray, item: SampledColumn | None
    ) -> str | None:
        """The evidence that a feature from this table holds the events' own labels, if any."""
        items = item.ids if item else None
        if evidence := leaks.counted_later(column, role, self.key.rows, labels, items):
            return evidence
        is_number = role == "dense" or column.share_of_numbers(column.decimal) == 1
        if role == "multi-hot" or not (is_number and names.is_running_total(column.name)):
            return None
        if not self.key.time:
            return "is a total in a snapshot, which may have been counted after the events"
        if not self.key.time.has_hours:
            return "is a total with a date, and may include that day's events"
        return None

    def unread_events(self, time: TimeColumn | None) -> np.ndarray:
        """Which events may have their row in the part of a large table that was not read."""
        if not (self.is_cut and time and self.key.matched):
            return np.zeros(len(self.key.rows), bool)
        matched = time.instants[self.key.rows >= 0]
        return (time.instants < matched.min()) | (time.instants > matched.max())

    def labels(self) -> pa.Array:
        """Each sampled event's label, which is 0 without a match."""
        if self.label not in self.columns:
            return pa.array((self.key.rows >= 0).astype(np.int8))
        return pc.if_else(self.key.rows < 0, "0", to_text(self.of_events(self.label).values))


class JoinPlanner:
    """Joins the side tables to a log's sample one by one, so that a key may come from another."""

    def __init__(self, inputs: GivenTables, config: DataConfig) -> None:
        self.inputs, self.config = inputs, config
        self.joins: list[ProposedJoin] = []
        self.warnings: list[str] = []
        self.pending: list[SideKeys] = []

    def read(self, sample: RawSample) -> None:
        """Read the keys of each side table."""
        for table in self.inputs.sides:
            if not table.opening.has_header:
                self._refuse(table, "it has no header. Add a line with its columns' names")
                continue
            others = {n: t.name for t in self.inputs.sides if t is not table for n in t.columns}
            others |= dict.fromkeys(sample.columns, self.inputs.name)
            self.pending.append(side := SideKeys.read(table, others, self.config))
            if side.cut_at:
                self.warnings.append(
                    f"As {table.name} is large, only {side.cut_at:,} of its rows were read, so "
                    "more events have a match than the recipe says."
                )

    def join_label(self, sample: RawSample) -> ProposedJoin | None:
        """Join the table of clicks, if the log has no label and another table gives one."""
        if not self.pending or named_label(sample.columns, self.config):
            return None
        events = self._events(sample)
        for side in sorted(self.pending, key=self._likeness_to_clicks, reverse=True):
            own, is_named = self._label_in(side.table), names.are_clicks(side.table.name)
            try:
                key = find_event_key(side, events)
            except Unjoinable as why:
                if is_named:
                    problem = f"{side.table.name} cannot give the label: {why}"
                    raise UserError(f"{problem}, or name the log's own with --label.") from None
                continue
            if is_named or (_is_by_event(key) and (own or key.matched < _FEW_MATCHES)):
                self.pending.remove(side)
                return self._add_label(side, key, own, sample)
        return None

    def join_others(self, sample: RawSample, label: str) -> None:
        """Join every other table, beginning with the one whose key is the most evident."""
        events = self._events(sample) if self.pending else EventColumns({}, {}, None)
        events.columns.pop(label, None)
        while self.pending:
            keys, reasons = {}, {}
            for number, side in enumerate(self.pending):
                try:
                    keys[number] = find_key(side, events)
                except Unjoinable as why:
                    reasons[number] = str(why)
                if number in keys and keys[number].affinity == names.SAME:
                    break
            if not keys:
                break
            best = max(keys, key=lambda number: keys[number].affinity)
            self._add_features(self.pending.pop(best), keys[best], sample, events)
        for number, side in enumerate(self.pending):
            if self._holds_outcomes(side, events):
                self._leave_out_outcomes(side.table)
            else:
                self._refuse(side.table, reasons[number])

    def _events(self, sample: RawSample) -> EventColumns:
        columns = [SampledColumn(name, values) for name, values in sample.columns.items()]
        times = {each.name: each for each in find_times(columns, self.config)}
        time = times.get(self.config.time or "") or choose_event_time([*times.values()], columns)
        keys = {c.name: c for c in columns if c.name not in times and c.may_be_key}
        return EventColumns(keys, dict.fromkeys(keys, self.inputs.name), time)

    def _label_in(self, table: InputTable) -> str | None:
        return named_label({name: c.values for name, c in table.columns.items()}, self.config)

    def _likeness_to_clicks(self, side: SideKeys) -> tuple[bool, ...]:
        words = {*names.subject(side.table.name)}
        is_asked_for = bool(words & {*names.subject(self.config.label)})
        has_label, is_named = bool(self._label_in(side.table)), names.are_clicks(side.table.name)
        return has_label, is_asked_for, "click" in words, is_named

    def _holds_outcomes(self, side: SideKeys, events: EventColumns) -> bool:
        with suppress(Unjoinable):
            return names.are_clicks(side.table.name) and bool(find_event_key(side, events))
        return False

    def _add_label(
        self, side: SideKeys, key: Key, own: str | None, sample: RawSample
    ) -> ProposedJoin:
        name, on = side.table.name, " and ".join(key.on)
        if key.matched and key.repeated > _MOST_AMBIGUOUS:
            raise UserError(
                f"{name} cannot give the label: its rows name an impression by {on}, and "
                f"{key.repeated:.0%} of the matched impressions share those with another. Log an "
                "id of the impression or the request in both."
            )
        is_chosen = "label" in self.config.model_fields_set and not own
        if own and side.table.columns[own].distinct == 1 and not key.is_unique:
            own = None  # Only a table that gives no column may hold a double click.
        taken = [*sample.columns, *side.table.columns]
        label = own or _free_name(self.config.label if is_chosen else "clicked", name, taken)
        join = self._add(side, key, sample, label)
        meaning = f"without a row in {name} has {label} = 0" if own else f"with a row in {name}"
        self.warnings.append(
            f"An impression {meaning}{'' if own else ' is taken as a click'}, by {on}. Is that so?"
        )
        return join

    def _add_features(
        self, side: SideKeys, key: Key, sample: RawSample, events: EventColumns
    ) -> None:
        name, on = side.table.name, " and ".join(key.on)
        if not key.time and names.are_clicks(name) and (len(key.on) > 1 or _is_by_event(key)):
            self._leave_out_outcomes(side.table)
            return
        join = self._add(side, key, sample)
        for column in join.columns.values():
            if column.may_be_key and (self.pending and _may_refer(column)):
                events.add(column.name, join.of_events(column.name).values, name)
        if key.affinity < names.RELATED:
            self.warnings.append(f"{name} is joined on {on} for their values alone. Is that right?")
        if key.matched < _FEW_MATCHES and not side.cut_at:
            self.warnings.append(f"Only {key.matched:.0%} of the events have a row in {name}.")

    def _add(
        self, side: SideKeys, key: Key, sample: RawSample, label: str | None = None
    ) -> ProposedJoin:
        table, keys = side.table, {pair.theirs.name: pair.ours.name for pair in key.pairs}
        taken = [*sample.columns, *(n for j in self.joins for n in (*j.columns, j.time) if n)]
        called = dict(keys)
        for name in (name for name in table.columns if name not in keys):
            others = (each for each in table.columns if each != name and each not in keys)
            called[name] = _free_name(name, table.name, [*taken, *others])
            taken.append(called[name])
        wanted = [n for n in table.columns if n not in keys and n != (key.time and key.time.name)]
        rows = np.unique(key.rows[key.rows >= 0])
        # The first rows tell a vector's length, and all of them could fill the memory.
        read = [name for name in wanted if not table.columns[name].is_vector]
        values = read_columns(table.files, table.opening, read, self.config, rows)[0]
        columns = {
            called[name]: SampledColumn(called[name], values.get(name, table.columns[name].values))
            for name in wanted
        }
        rename = {own: name for own, name in called.items() if own != name}
        time_format = key.time and key.time.formats[0]
        form = table.opening.layout | ({"time_format": time_format} if time_format else {})
        label = label and called.get(label, label)
        self.joins.append(ProposedJoin(table, key, rename, columns, label, form, bool(side.cut_at)))
        return self.joins[-1]

    def _leave_out_outcomes(self, table: InputTable) -> None:
        self.warnings.append(
            f"{table.name} is not joined, because its rows seem to follow the impression, and "
            "would give the label away."
        )

    def _refuse(self, table: InputTable, why: str) -> None:
        if table.is_given:
            raise UserError(f"{table.name} cannot be joined: {why}, or leave it out.")
        self.warnings.append(f"{table.name} is left out: {why}.")


def guess_roles(
    join: ProposedJoin,
    log: Sequence[SampledColumn],
    labels: np.ndarray,
    days: np.ndarray | None,
    config: DataConfig,
) -> Iterator[tuple[SampledColumn, Guess]]:
    """Yield each column that a join adds, with its role. A feature has a value for each event.

    Roles are guessed with each row once, as a frequent item would make its price look like a code.
    """
    untimed = config.model_copy(update={"time": None, "time_format": None})
    times = {each.name for each in find_times([*join.columns.values()], untimed)}
    own_names = {name: own for own, name in join.rename.items()}
    twins = {names.plain(column.name): column for column in log}
    for name, column in join.columns.items():
        if name == join.label:
            continue
        if join.label:
            guess = Guess("unused", "is known only after the click")
        elif name in times:
            guess = Guess("unused", "is a time, which later rows will not repeat")
        else:
            guess = roles.guess_role(column, labels[join.first_events], None)
        if _is_a_name(column, guess, join):
            guess = Guess("unused", f"differs for each {' and '.join(join.key.on)}")
        elif guess.role in ("dense", "sparse", "multi-hot"):
            column = join.of_events(name)
            guess = roles.with_drift(column, guess, days)
            if (twin := twins.get(names.plain(own_names.get(name, name)))) and _agree(column, twin):
                guess = Guess("unused", f"repeats the log's {twin.name}")
        yield column, guess


def _is_a_name(column: SampledColumn, guess: Guess, join: ProposedJoin) -> bool:
    """Whether it tells no more than the key does, like a title or an e-mail address."""
    rows = len(join.first_events)
    is_distinct = guess.role == "sparse" and column.distinct > max(0.95 * rows, _FEWEST_NAMES)
    return is_distinct or guess.role == "row id"


def _agree(side: SampledColumn, log: SampledColumn) -> bool:
    with suppress(ValueError, pa.ArrowException):
        known = side.ids >= 0
        return bool(np.array_equal(side.ids[known], log.ids[known]))
    return False


def _is_by_event(key: Key) -> bool:
    """Whether nearly every matched row belongs to one event, unlike a user's or an item's."""
    is_owner = len(key.on) == 1 and (names.is_person(key.on[0]) or names.is_item(key.on[0]))
    return bool(key.matched) and not is_owner and key.repeated < 0.5


def _may_refer(column: SampledColumn) -> bool:
    """Whether its values are short enough for ids. A description is not worth a copy per event."""
    return column.values.nbytes < 128 * len(column.values)


def _free_name(name: str, table: str, taken: Sequence[str]) -> str:
    """The name itself, or else with the table's in front. Readers ignore case and separators."""
    used = {names.plain(each) for each in taken}
    prefix = "_".join(names.subject(table)) or "side"
    while names.plain(name) in used:
        name = f"{prefix}_{name}"
    return name
