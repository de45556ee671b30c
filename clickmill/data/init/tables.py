"""Sorting the files that ``init`` is given into tables, and telling the log from the others."""

import glob
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

from clickmill.config.data import DataConfig
from clickmill.core import urls
from clickmill.core.errors import UserError
from clickmill.data.files.listing import is_array, is_named, status
from clickmill.data.files.partitions import natural, table_root
from clickmill.data.init import names
from clickmill.data.init.column import SampledColumn
from clickmill.data.init.event_time import choose_event_time, find_times
from clickmill.data.init.label import named_label
from clickmill.data.init.raw_sample import Opening, opening_of
from clickmill.data.sources.discovery import expand

#: The parts of a path that differ between the files of one table.
_VARYING = re.compile(r"(?<==)[^/]*(?=/)|[0-9a-f]{8}(-[0-9a-f]{4}){3}-|[0-9a-f]{8,}|\d+")
#: A folder whose files have more kinds of name is one log.
_MOST_SHAPES = 32
#: Up to so many files that differ only in a number may still be different tables.
_FEW_FILES = 8
#: Files with so many columns in common, and that more than half of all, are one table.
_MANY_COLUMNS = 4
_NO_DATA = re.compile(
    r"(?i)(^|/)(readme|licen[cs]e|notice)[^/]*$|\.(md|rst|html|pdf|py|ipynb|sh|sql|toml|ya?ml)$"
)


@dataclass(frozen=True)
class InputTable:
    """Files with the same columns."""

    files: list[str]
    #: The first rows of one of them.
    opening: Opening
    #: The paths, folders and globs that give the files.
    patterns: Sequence[str] = ()
    #: Whether the user named it, and not only a folder that holds it.
    is_given: bool = True

    @cached_property
    def name(self) -> str:
        """What its files, or else their folder, are called."""
        shared = _common_start(self.files)
        folder, _, start = shared.rpartition("/")
        if len(self.files) == 1 and not names.is_part(start):
            return start
        start = re.sub(r"[\W\d_]+$", "", start)
        return os.path.basename(table_root(folder)) if names.is_part(start) else start

    @property
    def columns(self) -> dict[str, SampledColumn]:
        return self.opening.columns


@dataclass(frozen=True)
class GivenTables:
    """The log's patterns and files, and the tables beside it."""

    patterns: list[str]
    files: list[str]
    #: What the log is called, if there are other tables.
    name: str = ""
    sides: Sequence[InputTable] = ()


def sort_inputs(patterns: Sequence[str], config: DataConfig) -> GivenTables:
    """Find the log and the side tables behind these paths, folders and globs."""
    matched = {pattern: without(expand([pattern]), config.exclude) for pattern in patterns}
    if empty := [pattern for pattern, files in matched.items() if not files]:
        raise UserError(f"data.exclude leaves no file of {empty[0]}. Narrow it.")
    files = [*dict.fromkeys(file for own in matched.values() for file in own)]
    shapes: dict[str, list[str]] = {}
    for file in files:
        shapes.setdefault(_shape(file), []).append(file)
    one_log = GivenTables(_in_order([*matched]), files)
    is_alike = len(shapes) == 1 and (len(matched) == 1 or len(files) > _FEW_FILES)
    if is_alike or (len(matched) == 1 and len(shapes) > _MOST_SHAPES) or is_array(files[0]):
        return one_log

    groups = [group for group in shapes.values() if not _NO_DATA.search(group[0])]
    tables, errors = _open_tables(groups, config)
    if len(tables) < 2 and (len(matched) == 1 or not errors):
        return one_log
    if errors:
        raise errors[0]
    tables = [_with_patterns(table, matched) for table in tables]
    log = max(tables, key=lambda table: _likeness_to_log(table, tables, config))
    sides = sorted((table for table in tables if table is not log), key=lambda t: t.name)
    return GivenTables([*log.patterns], log.files, log.name, sides)


def without(files: list[str], exclude: list[str]) -> list[str]:
    return [file for file in files if not any(is_named(file, each) for each in exclude)]


def _shape(path: str) -> str:
    return re.sub("#+", "#", _VARYING.sub("#", path))


def _common_start(files: list[str]) -> str:
    return os.path.commonprefix(files)  # noqa: RUF071 (the start of a file's name counts too)


def _in_order(patterns: list[str]) -> list[str]:
    """Numbered files in the order of their numbers, and others as they were given."""
    return sorted(patterns, key=natural) if len({*map(_shape, patterns)}) == 1 else patterns


def _open_tables(
    groups: list[list[str]], config: DataConfig
) -> tuple[list[InputTable], list[UserError]]:
    """Merge groups of like-named files by their columns. Also return why any cannot be read."""
    tables: list[InputTable] = []
    errors = []
    for group in groups:
        try:
            parts = _open_group(group, config)
        except UserError as error:
            errors.append(error)
            continue
        for part in parts:
            same = next((n for n, t in enumerate(tables) if _are_one(t, part, config)), None)
            if same is None:
                tables.append(part)
            else:
                wider = max(tables[same], part, key=lambda table: len(table.columns))
                tables[same] = InputTable(tables[same].files + part.files, wider.opening)
    return tables, errors


def _open_group(files: list[str], config: DataConfig) -> list[InputTable]:
    last = InputTable(files, opening_of(files[::-1], config))
    if not 1 < len(files) <= _FEW_FILES:
        return [last]
    if _overlap(last, InputTable(files, opening_of(files, config))) >= 0.5:
        return [last]
    return [InputTable([file], opening_of([file], config)) for file in files]


def _overlap(one: InputTable, other: InputTable, label: str | None = None) -> float:
    """The share of their columns, the label aside, that both have."""
    ours, theirs = ({names.plain(n) for n in t.columns if n != label} for t in (one, other))
    return len(ours & theirs) / (len(ours | theirs) or 1)


def _are_one(one: InputTable, other: InputTable, config: DataConfig) -> bool:
    """Whether they are parts of one table, of which one may lack the label or a new column."""
    labels = [_label_of(table, config) for table in (one, other)]
    if all(labels):
        return _overlap(one, other) >= 0.5
    if names.are_clicks(one.name) != names.are_clicks(other.name):
        return False
    overlap = _overlap(one, other, labels[0] or labels[1])
    shared = {*map(names.plain, one.columns)} & {*map(names.plain, other.columns)}
    return overlap == 1 or (overlap > 0.5 and len(shared) >= _MANY_COLUMNS)


def _label_of(table: InputTable, config: DataConfig) -> str | None:
    return named_label({name: column.values for name, column in table.columns.items()}, config)


def _with_patterns(table: InputTable, matched: dict[str, list[str]]) -> InputTable:
    own, patterns, is_given = {*table.files}, [], False
    for pattern, files in matched.items():
        if own.issuperset(files):
            patterns.append(pattern)
            is_given = True
        elif part := [file for file in files if file in own]:
            is_fixed = urls.is_remote(pattern) or os.path.isabs(pattern)
            patterns += [each if is_fixed else os.path.relpath(each) for each in _covering(part)]
    return replace(table, patterns=_in_order([*dict.fromkeys(patterns)]), is_given=is_given)


def _covering(files: list[str]) -> list[str]:
    """A folder or a glob that gives just these files, and so later ones too. Else the files."""
    start = re.sub(r"\d[^/]*$", "", _common_start(files))
    folder = table_root(start.rpartition("/")[0])
    is_lone = len(files) == 1 and not names.is_part(os.path.basename(files[0]))
    for pattern in () if is_lone else (folder, f"{glob.escape(start)}*"):
        with suppress(UserError):
            if {*expand([pattern])} == {*files}:
                return [pattern]
    return files


def _likeness_to_log(
    table: InputTable, tables: list[InputTable], config: DataConfig
) -> tuple[float, ...]:
    """Signs of the table of impressions, the strongest first."""
    columns = [*table.columns.values()]
    untimed = config.model_copy(update={"time": None})
    has_time = bool(choose_event_time([*find_times(columns, untimed)], columns))
    label = _label_of(table, config)
    has_label = label is not None and table.columns[label].distinct > 1
    has_pairs = all(any(map(kind, table.columns)) for kind in (names.is_user, names.is_item))
    is_lookup = any(_refers_to(other, table) for other in tables if other is not table)
    size = fmean(status(file).size for file in table.files[-_FEW_FILES:]) * len(table.files)
    return (
        names.are_impressions(table.name) and not is_lookup,
        has_label and has_time,
        not is_lookup,
        has_time and has_pairs and not names.are_clicks(table.name),
        has_label,
        has_pairs,
        size * table.opening.rows_per_byte,
    )


def _refers_to(events: InputTable, table: InputTable) -> bool:
    """Whether many of the events' rows name the same row of the table."""
    return any(
        names.affinity(ours.name, events.name, theirs.name, table.name) >= names.RELATED
        and theirs.distinct == len(theirs.values)
        and ours.repeats
        for ours in events.columns.values()
        for theirs in table.columns.values()
    )
