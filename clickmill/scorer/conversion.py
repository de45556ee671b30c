"""Converting a caller's table of raw columns to a model's ``dense`` and ``ids``."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Sized
from contextlib import suppress
from datetime import date
from functools import cache, partial
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .feature_layout import FeatureLayout
from .id_rules import ID_RULES
from .kinds import sparse
from .kinds.kind import Feature, FeatureKind, ValueForm
from .lookups import ALL_ROWS, GivenRows, KeyNeeds, Picks, absent_key
from .names import Names
from .row_keys import misplaced_key, misspellings, shown
from .times import needed_traits, refuse_midnights, stored_format, to_calendar, to_times
from .values import (
    BadValues,
    as_written,
    decoded,
    from_values,
    grouped_number,
    is_text,
    refuse_rows,
    without_setting,
)

#: Up to so many rows of an Arrow or pandas table are quicker to convert as Python's values.
_FEW_ROWS = 256
#: Beyond so many of Python's values in a column, Arrow's kernels are the quicker.
_MANY_ROWS = 2048
#: Laying lists out takes several times the memory of their slots, so it goes a few at a time.
_SLOTS_AT_ONCE = 2**17
#: Arrow's messages quote a value whole.
_LONGEST_REASON = 500
_AMBIGUOUS = (
    "text such as 1.234 is ambiguous, as the model's logs have decimal commas. Give a number, or "
    "write it without the point"
)
_SIMPLE_TYPES = {
    *(pa.null(), pa.bool_(), pa.string(), pa.large_string(), pa.float32(), pa.float64()),
    *(pa.int8(), pa.int16(), pa.int32(), pa.int64(), pa.uint8(), pa.uint16(), pa.uint64()),
}


class BadInput(ValueError):
    """The rows cannot be scored. The message names the column, and the row if there is one."""


class Columns:
    """The wanted columns of any kind of table, found by name as in a file."""

    def __init__(self, table: Any, wanted: Names) -> None:
        #: The caller's names that stand for no wanted column.
        self.unknown: Collection[Any] = ()
        self._uneven: list[Any] = []
        if hasattr(table, "to_arrow"):  # Polars
            self.unknown = _unknown(table.columns, wanted)
            table = table.select([*filter(wanted.meanings, table.columns)]).to_arrow()
        #: Python's values, of the columns for which that is quick.
        self.values: dict[str, Sequence[Any]] = {}
        if isinstance(table, Mapping | list):
            if isinstance(table, list):
                self.values, self.unknown, self._uneven = _of_rows(table, wanted)
            else:
                self.values, self.unknown = _of_lists(table, wanted), _unknown(table, wanted)
            self.rows = len(table if isinstance(table, list) else next(iter(table.values()), ()))
            self.names, self._column = {*self.values}, self.values.__getitem__
            return
        if isinstance(table, pa.Table | pa.RecordBatch):
            places = _places(names := table.schema.names, wanted)
            self._column = lambda name: table.column(places[name])
            for name, place in places.items() if len(table) <= _FEW_ROWS else ():
                if _is_simple((column := table.column(place)).type):
                    self.values[name] = column.to_pylist()
        elif hasattr(table, "iloc") and hasattr(table, "columns"):  # pandas
            places = _places(names := table.columns.tolist(), wanted)
            self._column = lambda name: table.iloc[:, places[name]]
            if len(table) <= _FEW_ROWS:
                values = table.to_numpy(object).T.tolist()
                self.values = {name: values[place] for name, place in places.items()}
        else:
            raise TypeError(
                "Give an Arrow table, a pandas or Polars DataFrame, a list of dicts or a dict of "
                f"lists; not {type(table).__name__}."
            )
        self.names, self.rows = {*places}, len(table)
        if len(places) < len(names):
            self.unknown = _unknown(names, wanted)

    def omissions(self, names: Collection[str]) -> dict[str, Picks]:
        """By column, the rows of a list of dicts that leave its key out, where others have it."""
        found: dict[str, Picks] = {}
        for name in self.names.intersection(names) if self._uneven else ():
            if rows := [index for index, row in enumerate(self._uneven) if name not in row]:
                found[name] = np.array(rows)
        return found

    def convert(
        self, name: str, convert: Callable[[pa.Array], Any], kind: FeatureKind | None = None
    ) -> Any:
        """Apply a function to a column as an Arrow array. An absent column is all missing."""
        if name not in self.names:
            return convert(pa.nulls(self.rows, pa.string()))
        try:
            return convert(_as_arrow(self._column(name), kind))
        except BadValues as bad:
            row = next(iter(bad.reasons)) + 1
            raise BadInput(f"Column {name}: {without_setting(bad)} (row {row}).") from None
        except MemoryError:  # Arrow's is an ArrowException too.
            raise
        except (ValueError, pa.ArrowException) as error:
            raise BadInput(f"Column {name}: {without_setting(error)[:_LONGEST_REASON]}.") from None


class Converter:
    """Lays a table's columns out as an export's ``inputs.json`` describes."""

    def __init__(self, inputs: Mapping[str, Any], saves_memory: bool = False) -> None:
        self.layout, files = FeatureLayout.from_inputs(inputs), inputs["files"]
        rule = ID_RULES[inputs["ids"]["hash"]]
        self._form = ValueForm(rule, ".", files["list_separator"], saves_memory)
        self._decimal_commas = files.get("decimal") == ","
        self._points_may_group = files.get("thousands") != "none"
        self._clock = inputs["ids"].get("clock", {})
        derived = self._clock.get("columns", {})
        time = [self._clock["column"]] if self._clock else []
        self.needs = KeyNeeds(inputs, self.layout)
        self._inputs = dict.fromkeys([*(n for n in self.layout.by_name if n not in derived), *time])
        #: Every column that is read.
        self.columns = self._inputs | self.needs.keys
        self.names = Names.of(self.columns)
        self._optional = {*files.get("optional_columns", ()), *self.needs.stored}

    def required(self, left_out: Collection[str] | None = None) -> list[str]:
        """What a caller must give, who leaves out these stored columns, or by default all."""
        _, keys = self.needs.of(self.needs.stored if left_out is None else left_out)
        return [name for name in self._inputs | keys if name not in self._optional]

    def arrays(
        self, table: Any, shared: Mapping[str, Any] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """``dense`` and ``ids``, without any stored value."""
        given = self.read(table, shared)
        return given.dense, given.ids

    def read(self, table: Any, shared: Mapping[str, Any] | None = None) -> GivenRows:
        """Convert a caller's rows. The values in ``shared`` are converted once, for every row."""
        own = Columns(table, self.names)
        common = Columns([shared] if shared else [], self.names)
        if both := sorted(own.names & common.names):
            raise BadInput(f"Column {both[0]} is both shared and in the candidates. Keep one.")
        tensors = self.layout.zeros(own.rows)
        if isinstance(table, list) and not table:  # No row, so no column can be absent.
            return GivenRows(tensors["dense"], tensors["ids"])
        given, stored = own.names | common.names, self.needs.stored
        gaps: dict[str, Picks] = {name: ALL_ROWS for name in stored if name not in given}
        unfilled = self.columns.keys() - common.names - gaps.keys()
        gaps |= own.omissions(stored)
        looked_up, needed = self.needs.of(gaps)
        if len(given) < len(self.columns):
            self._check_absent(given, [*own.unknown, *common.unknown], needed)
        self._fill(tensors, own, unfilled)
        if common.names:
            self._fill(tensors, common, common.names)
        keys = {name: np.full(own.rows, -1) for name in self.needs.apart}
        for name in given.intersection(needed, keys):
            source = common if name in common.names else own
            self._fill_feature(keys[name][:, None], Feature(name, sparse.KIND), source)
        gaps = {name: gaps[name] for name in looked_up}
        return GivenRows(tensors["dense"], tensors["ids"], keys, gaps, common.names)

    def _check_absent(
        self, given: set[str], unknown: Collection[Any], keys: dict[str, list[str]]
    ) -> None:
        """Refuse to do without a required column, or without any other that is misspelt."""
        nulls = "with nulls where it has no value."
        unknown = [key for key in unknown if key not in self.needs.log_columns]
        read = self._inputs | keys
        for key, name in misspellings(read | self.needs.stored, unknown) if unknown else ():
            if name not in given:
                meant = f"If {shown(key)} is meant as that, rename it"
                other = f"add {name}, {nulls}"
                if name in self.needs.stored:
                    other = f"leave it out, and {name} gets its stored value."
                raise BadInput(f"Column {name} is absent. {meant}. Otherwise {other}")
        for name in read:
            if name not in given and name not in self._optional:
                if name in self._inputs:
                    raise BadInput(f"Column {name} is absent. Add it, {nulls}")
                raise BadInput(f"Column {name} is absent. {absent_key(name, keys[name])}.")

    def _fill(
        self, tensors: Mapping[str, np.ndarray], source: Columns, names: Collection[str]
    ) -> None:
        for kind, features in self.layout.by_kind.items():
            out, left = tensors[kind.tensor], [f for f in features if f.name in names]
            if left[1:] and not kind.is_list:
                left = self._fill_at_once(out, kind, left, source)
            for feature in left:
                self._fill_feature(out[:, feature.place], feature, source)
        if self._clock and self._clock["column"] in names:
            times = source.convert(self._clock["column"], self._times)
            for name, part in self._clock["columns"].items():
                slot = self.layout.by_name[name].first_slot
                tensors["ids"][:, slot] = to_calendar(times, part, self._clock["timezone"])

    def _times(self, column: pa.Array) -> np.ndarray:
        clock, zone = self._clock, self._clock["timezone"]
        traits = needed_traits(clock.get("traits", ()), clock["columns"].values())
        times = to_times(column, stored_format(clock), zone, required=False, traits=traits)
        # One request's candidates share a time, and that may really be midnight.
        if (times != times[:1]).any():
            refuse_midnights(column, times, zone, traits)
        return times

    def _fill_at_once(
        self, out: np.ndarray, kind: FeatureKind, features: list[Feature], source: Columns
    ) -> list[Feature]:
        """Convert short columns of single values in one call, and return the features left."""
        given = source.values if source.rows <= _MANY_ROWS else {}
        if kind.convert_plain and (short := [f for f in features if f.name in given]):
            values = [*chain(*(given[feature.name] for feature in short))]
            if (found := kind.convert_plain(values, short[0], self._form)) is not None:
                out[:, [f.first_slot for f in short]] = found.reshape(len(short), source.rows).T
                return [feature for feature in features if feature.name not in given]
        return features

    def _fill_feature(self, out: np.ndarray, feature: Feature, source: Columns) -> None:
        """Write a feature's values into its ``[rows, slots]``. One shared row fills all of them."""
        kind, found = feature.kind, None
        if kind.convert_plain and feature.name in source.values and source.rows <= _MANY_ROWS:
            found = kind.convert_plain(source.values[feature.name], feature, self._form)
        if found is None:
            found = source.convert(feature.name, partial(self._convert, feature), kind)
            if kind.to_slots and source.rows > (step := _SLOTS_AT_ONCE // feature.slots):
                for part in (slice(start, start + step) for start in range(0, source.rows, step)):
                    out[part] = kind.to_slots(found[part], feature)
                return
            found = kind.to_slots(found, feature) if kind.to_slots else found
        out[:] = found.reshape(source.rows, feature.slots)

    def _convert(self, feature: Feature, column: pa.Array) -> Any:
        """Convert by the feature's kind. Numbers have decimal points, or the logs' commas."""
        if feature.kind.check:
            feature.kind.check(column, self._form)
        is_number = feature.kind.tensor == "dense" and not feature.kind.is_list
        if self._decimal_commas and is_number and is_text(column := decoded(column)):
            text = as_written(column)
            if self._points_may_group:
                grouped = pc.match_substring_regex(text, rf"^\s*[-+]?{grouped_number('.')}\s*$")
                refuse_rows(grouped.to_numpy(zero_copy_only=False), _AMBIGUOUS)
            column = pc.replace_substring(text, ",", ".")
        return feature.kind.convert(column, feature, self._form)


def _places(names: Sequence[Any], wanted: Names) -> dict[str, int]:
    """The place of each wanted column that is among these names."""
    exact = {name: place for place, name in enumerate(names)}
    if len(exact) == len(names) and not any(map(wanted.meanings, exact.keys() - wanted.wanted)):
        return {name: place for name, place in exact.items() if name in wanted.wanted}
    found = wanted.find(names)
    for name, places in found.items():
        if len(places) > 1:
            raise BadInput(f"Column {name} is there {len(places)} times. Keep one.")
    return {name: places[0] for name, places in found.items()}


def _unknown(names: Iterable[Any], wanted: Names) -> list[Any]:
    return [name for name in names if name not in wanted.wanted and not wanted.meanings(name)]


def _of_rows(
    table: list[Any], wanted: Names
) -> tuple[dict[str, Sequence[Any]], list[Any], list[Any]]:
    """The wanted columns of a list of dicts, its other keys, and its rows unless all are alike.

    A key that a row lacks is null.
    """
    for number, row in enumerate(table, 1):
        if type(row) is not dict and not isinstance(row, Mapping):
            raise BadInput(f"Row {number} is no object of column names and values.")
        if not row:
            raise BadInput(f"Row {number} is empty. Give its columns, with null where missing.")
    present = set().union(*table)
    others = present.difference(wanted.wanted)
    unknown = sorted(_unknown(others, wanted), key=str)
    # A key that every row has is in the place of no column that some row has.
    if not all(key in row for key in unknown for row in table):
        _check_keys(table, wanted)
    if len(unknown) < len(others):
        table = _with_own_names(table, wanted)
        present = set().union(*table)
    names = [name for name in wanted.wanted if name in present]
    if {*map(len, table)} != {len(present)}:
        return {name: [row.get(name) for row in table] for name in names}, unknown, table
    if len(names) < 2:
        return {name: [*map(itemgetter(name), table)] for name in names}, unknown, []
    columns = zip(*map(itemgetter(*names), table), strict=True)
    return dict(zip(names, map(list, columns), strict=True)), unknown, []


def _check_keys(rows: list[Any], wanted: Names) -> None:
    if misplaced := misplaced_key(rows, wanted):
        index, key, column = misplaced
        raise BadInput(
            f"Row {index + 1} lacks {column}, and has the unknown key {shown(key)} in its place. "
            f"Rename the key, or give {column} as null."
        )


def _with_own_names(rows: list[Any], wanted: Names) -> list[dict[str, Any]]:
    """The rows' wanted values under the model's names. Each row may spell those in its own way."""
    places = cache(partial(_places, wanted=wanted))
    renamed: list[dict[str, Any]] = []
    try:
        for row in rows:
            values = [*row.values()]
            renamed.append({name: values[place] for name, place in places((*row,)).items()})
    except BadInput as error:
        raise BadInput(f"Row {len(renamed) + 1}: {error}") from None
    return renamed


def _of_lists(table: Mapping[Any, Any], wanted: Names) -> dict[str, Sequence[Any]]:
    """The wanted columns of a dict of lists."""
    for name, values in table.items():
        if isinstance(values, str | bytes | Mapping) or not isinstance(values, Sized):
            raise BadInput(f"Column {str(name)[:100]} must be a list, with a value for each row.")
    if len({*map(len, table.values())}) > 1:
        raise BadInput("The columns differ in length. Give each a value for every row.")
    columns = [*table.values()]
    return {name: columns[place] for name, place in _places([*table], wanted).items()}


def _is_simple(kind: pa.DataType) -> bool:
    if pa.types.is_list(kind):  # Vectors are far quicker in Arrow.
        return kind.value_type in _SIMPLE_TYPES and not pa.types.is_floating(kind.value_type)
    return kind in _SIMPLE_TYPES


def _as_arrow(column: Any, kind: FeatureKind | None) -> pa.Array:
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    if kind and kind.to_arrow:
        return kind.to_arrow(column)
    if getattr(column, "dtype", object) != np.dtype(object) or not _would_be_altered(column):
        with suppress(pa.ArrowException, OverflowError, TypeError):
            return pa.array(column, from_pandas=True)
    return from_values(column, kind is not None and kind.is_list)


def _would_be_altered(values: Sequence[Any]) -> bool:
    """Whether Arrow would change some of Python's values to fit the first: true, or a time."""
    kinds = {*map(type, values)}
    if not any(issubclass(kind, date) for kind in kinds):
        return bool in kinds
    present = (value for value in values if value is not None)
    return len({(type(value), getattr(value, "tzinfo", None) is None) for value in present}) > 1
