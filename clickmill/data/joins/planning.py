"""Deciding which file gives each column, and so how the log and each side table are read."""

import difflib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property

from clickmill.config.data import DataConfig
from clickmill.config.joins import OWN_FORM, JoinConfig, table_names
from clickmill.core.errors import UserError
from clickmill.core.events import Events
from clickmill.data.joins.headers import Headers, headers_of
from clickmill.data.readers.layout import UNLABELLED
from clickmill.data.readers.reader import open_any
from clickmill.data.sources.digests import local_source
from clickmill.formats.manifests import Source
from clickmill.schema.columns import LABEL_KINDS, Clock, Column, Role, Schema
from clickmill.schema.derived import Condition, Joined
from clickmill.storage.store import Spec


@dataclass(frozen=True)
class Join:
    """One of ``data.joins``, with its files and the columns that it gives."""

    name: str
    settings: JoinConfig
    sources: tuple[Source, ...]
    #: The run's ``[data]``, with the form of this table's files.
    form: DataConfig
    id_rule: str
    #: Under the recipe's names.
    columns: tuple[Column, ...] = ()
    #: Whether an earlier join gives one of its keys.
    is_chained: bool = False

    @property
    def joined(self) -> Joined:
        names = dict.fromkeys(column.name for column in self.columns)
        return Joined(self.name, (*self.settings.on,), (*names,))

    @cached_property
    def keys(self) -> tuple[Column, ...]:
        """The table's key columns, under its own names."""
        return tuple(self.own(Column(name, Role.KEY)) for name in self.settings.on)

    @cached_property
    def schema(self) -> Schema:
        """The columns to read from the table's files, under its own names."""
        read = (self.own(each) for each in self.columns if each.name != self.settings.matched)
        schema = _with_label([*read, *self.keys], self.id_rule)
        if not (time := self.settings.time):
            return schema
        form, column = self.form, self.settings.own_name(time)
        return schema.with_clock(Clock(column, form.time_format, form.timezone))

    @cached_property
    def config(self) -> DataConfig:
        """The settings that parse the table's files."""
        given = {self.settings.own_name(name) for name in self.form.optional_columns}
        optional = sorted(given & {self.own(column).name for column in self.columns})
        return _reading(self.form, self.schema, self.settings.own_name(self.form.label), optional)

    def own(self, column: Column) -> Column:
        """A column under the table's own name for it."""
        name = self.settings.own_name(column.name)
        return replace(
            column, name=name, condition=column.condition and replace(column.condition, column=name)
        )


@dataclass(frozen=True)
class JoinPlan:
    """Where each column of a run's rows comes from."""

    #: Every column that the shards hold once they are joined.
    whole: Schema
    #: The columns of the log's own files, with its filters, and the settings that parse them.
    log: Schema
    config: DataConfig
    #: Only those that give a column.
    joins: tuple[Join, ...] = ()
    #: The conditions of ``data.where`` on joined columns.
    filters: tuple[Condition, ...] = ()


def plan_joins(spec: Spec, schema: Schema, events: Events) -> JoinPlan:
    """Find each column's source from the files' headers."""
    data, where = spec.recipe.data, Condition.all_of(spec.recipe.data.where)
    read = schema.to_read()
    if not data.joins:
        return JoinPlan(read, _filtered(read, where), data)
    tables = _tables(spec, schema.id_rule)
    own = {*read.calendar, *filter(None, [data.time])}
    needed = [name for name in dict.fromkeys([*read.names, *data.where]) if name not in own]
    owners, used = _owners(spec, needed, tables, events)
    filters = tuple(each for each in where if each.column in owners)
    whole = schema.to_read((key for table in used for key in table.settings.on), filters)
    joins = [
        replace(
            table,
            columns=tuple(column for column in whole.columns if owners.get(column.name) is table),
            is_chained=any(key in owners for key in table.settings.on),
        )
        for table in used
    ]
    for join in joins:
        _refuse_timed_labels(join)
    in_log = [column for column in whole.columns if column.name not in owners]
    log = replace(_with_label(in_log, schema.id_rule), clock=whole.clock)
    log = _filtered(log, [each for each in where if each not in filters])
    optional = [name for name in data.optional_columns if name not in owners]
    return JoinPlan(whole, log, _reading(data, log, data.label, optional), (*joins,), filters)


@contextmanager
def about_side_table() -> Iterator[None]:
    """Make the readers' advice name a join's own settings, which stand in for the log's."""
    try:
        yield
    except UserError as error:
        message = re.sub(rf"\bdata\.({'|'.join(OWN_FORM)})\b", r"the join's \1", str(error))
        if message == str(error):
            raise
        raise UserError(message) from None


def _tables(spec: Spec, id_rule: str) -> list[Join]:
    data = spec.recipe.data
    return [
        Join(
            name,
            join,
            tuple(each for each in spec.sources if (each.role, each.day) == ("join", number)),
            data.model_copy(update=join.form(data.time_format)),
            id_rule,
        )
        for number, (name, join) in enumerate(zip(table_names(data.joins), data.joins, strict=True))
    ]


def _owners(
    spec: Spec, needed: Sequence[str], tables: Sequence[Join], events: Events
) -> tuple[dict[str, Join], list[Join]]:
    """The table of each needed column or key that the log lacks, and the tables that give any."""
    data, logs = spec.recipe.data, [source for source in spec.sources if source.role != "join"]
    names = {*needed, *(key for table in tables for key in table.settings.on)}
    in_log = headers_of(logs, names, data, spec.store)
    offers = {table.name: _offered(table, names, spec.store) for table in tables}
    owners: dict[str, Join] = {}

    def place(name: str) -> None:
        givers = [table for table in tables if name in offers[table.name]]
        if any(name in header for header in in_log.values()):
            if givers:
                _check_shared(name, givers[0], in_log, data, events)
        elif givers[1:]:
            raise UserError(
                f"The side tables {givers[0].name} and {givers[1].name} both have the column "
                f'{name!r}. Give one of the joins rename = {{ {name} = "another_name" }}.'
            )
        elif givers:
            owners[name] = givers[0]
        elif in_log and name not in data.optional_columns:
            raise _nowhere(name, next(s for s in logs if s.path in in_log), tables, data)

    for name in needed:
        place(name)
    used: list[Join] = []
    placed = {*needed}
    for number, table in reversed([*enumerate(tables)]):
        if not any(owner is table for owner in owners.values()):
            events.note("files", f"The recipe uses no column of the side table {table.name}.")
            continue
        used.insert(0, table)
        for key in table.settings.on:
            if key not in placed:
                placed.add(key)
                place(key)
            if any(owners.get(key) is later for later in tables[number:]):
                raise UserError(
                    f"The join of {table.name} is on {key!r}, which only the later join of "
                    f"{owners[key].name} gives. Put that one first."
                )
    return owners, used


def _offered(table: Join, names: Collection[str], store: str) -> set[str]:
    """Which of the recipe's columns a table can give, after checking the join's own names."""
    join = table.settings
    wanted = {name for name in names if name in join.rename.values() or name not in join.rename}
    own = {*join.on, *filter(None, [join.time])}
    asked = {*map(join.own_name, {*wanted, *own, *join.fill}), *join.rename}
    with about_side_table():
        headers = headers_of(table.sources, asked, table.form, store)
    if not headers:
        raise UserError(f"The side table {join.paths[0]} has no rows. Fill it, or remove its join.")
    found = set().union(*headers.values())
    for setting, named in (
        *(("rename", join.rename), ("on", join.on)),
        *(("time", filter(None, [join.time])), ("fill", join.fill)),
    ):
        for name in named if setting == "rename" else map(join.own_name, named):
            if name not in found:
                advice = f"Correct {setting}"
                if setting == "on":
                    advice += f', or give the join rename = {{ its_own_name = "{name}" }}'
                elif setting == "fill":
                    advice += f'. If any match means 1, write matched = "{name}" in its place'
                raise UserError(
                    f"{next(iter(headers))} has no column {name!r}, which its join's {setting} "
                    f"names. {advice}."
                )
    return {name for name in wanted - own if join.own_name(name) in found or name == join.matched}


def _check_shared(name: str, table: Join, log: Headers, data: DataConfig, events: Events) -> None:
    """Note that the log's column hides a side table's. Raises if some of its files lack it."""
    advice = f'To use the table\'s, give its join rename = {{ {name} = "another_name" }}.'
    lacking = [path for path, header in log.items() if name not in header]
    if lacking and name not in data.optional_columns:
        having = next(path for path, header in log.items() if name in header)
        raise UserError(
            f"{having} has the column {name!r}, so it is read from the log and not from the side "
            f"table {table.name}, but {lacking[0]} lacks it. {advice} To use the log's, list it in "
            "data.optional_columns."
        )
    both = f"Both the log and the side table {table.name} have the column {name!r}"
    events.note("files", f"{both}, and the log's is used. {advice}")


def _nowhere(name: str, log: Source, tables: Sequence[Join], data: DataConfig) -> UserError:
    """The error for a column that no file has."""
    files = {log: data} | {table.sources[0]: table.form for table in tables}
    known: list[str] = []
    for source, form in files.items():
        with (
            suppress(UserError),
            local_source(source, form) as path,
            open_any(path, source.path, form) as opened,
        ):
            known += opened.parser.schema.features
    advice = "Correct the recipe or the files, or list it in data.optional_columns."
    if keyed := [table for table in tables if name in table.settings.on]:
        advice = f"The join of {keyed[0].name} needs it from the log or from an earlier join."
    elif near := difflib.get_close_matches(name, [each for each in known if each != name], n=1):
        advice = f"Did you mean {near[0]!r}?"
    sides = " or ".join(table.settings.paths[0] for table in tables if table not in keyed)
    return UserError(
        f"The column {name!r} is not in the log ({log.path})"
        f"{f', nor in {sides}' if sides else ''}. {advice}"
    )


def _refuse_timed_labels(join: Join) -> None:
    labels = [column.name for column in join.columns if column.role in LABEL_KINDS]
    if labels and join.settings.time:
        raise UserError(
            f"The label {labels[0]!r} comes from {join.name}, whose join has a time, so an event "
            "would get an outcome from before it. Remove that time, and join on the event's id."
        )


def _with_label(columns: Sequence[Column], id_rule: str) -> Schema:
    """A schema of these columns, which need not include the label."""
    if any(column.role == Role.LABEL for column in columns):
        return Schema((*columns,), id_rule)
    return Schema((Column(UNLABELLED, Role.LABEL), *columns), id_rule)


def _filtered(schema: Schema, where: Sequence[Condition]) -> Schema:
    filters = (Column(each.column, Role.FILTER, condition=each) for each in where)
    return replace(schema, columns=(*schema.columns, *filters))


def _reading(data: DataConfig, schema: Schema, label: str, optional: list[str]) -> DataConfig:
    """``[data]`` without the settings on other files' columns, which would enter the parse key."""
    settings: Mapping[str, object] = {
        "label": UNLABELLED if schema.label == UNLABELLED else label,
        "positive": None if schema.label == UNLABELLED else data.positive,
        "list_separator": data.list_separator if schema.layout.lists else None,
        "optional_columns": optional,
    }
    return data.model_copy(update=settings)
