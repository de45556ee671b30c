"""From a caller's raw columns to ``dense`` and ``ids``. Exports carry a copy of this code."""

from collections.abc import Callable, Collection, Mapping, Sequence, Sized
from functools import partial
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa

from clickmill.scorer.id_lists import check_separator, into_slots, to_id_lists, to_slots
from clickmill.scorer.id_rules import ID_RULES
from clickmill.scorer.plain_values import plain_ids, plain_lists, plain_numbers
from clickmill.scorer.times import to_calendar, to_times
from clickmill.scorer.values import BadValues, from_values, to_numbers

#: Up to so many rows of an Arrow or pandas table are quicker to convert as Python's values.
_FEW_ROWS = 256
#: From so many items in one column, Arrow's kernels are the quicker.
_MANY_ITEMS = 2048
_SIMPLE_TYPES = {
    *(pa.null(), pa.bool_(), pa.string(), pa.large_string(), pa.float32(), pa.float64()),
    *(pa.int8(), pa.int16(), pa.int32(), pa.int64(), pa.uint8(), pa.uint16(), pa.uint64()),
}


class BadInput(ValueError):
    """The rows cannot be scored. The message names the column, and the row if there is one."""


class Columns:
    """The wanted columns of any kind of table."""

    def __init__(self, table: Any, wanted: Collection[str]) -> None:
        if hasattr(table, "to_arrow"):  # Polars
            table = table.select([name for name in table.columns if name in wanted]).to_arrow()
        self._table = table
        #: Python's values, of the columns for which that is quick.
        self.values: dict[str, Sequence[Any]] = {}
        if isinstance(table, Mapping | list):
            self._table = self.values = _as_lists(table, wanted)
            names = [*self.values]
            self.rows = len(table if isinstance(table, list) else next(iter(table.values()), ()))
        elif isinstance(table, pa.Table | pa.RecordBatch):
            names, self.rows = table.schema.names, len(table)
            for name, column in zip(names, table.columns, strict=True):
                if self.rows <= _FEW_ROWS and name in wanted and _is_simple(column.type):
                    self.values[name] = column.to_pylist()
        elif hasattr(table, "iloc") and hasattr(table, "columns"):  # pandas
            names, self.rows = table.columns.tolist(), len(table)
            if self.rows <= _FEW_ROWS:
                self.values = dict(zip(names, table.to_numpy(object).T.tolist(), strict=True))
        else:
            raise TypeError(
                "Give an Arrow table, a pandas or Polars DataFrame, a list of dicts or a dict of "
                f"lists; not {type(table).__name__}."
            )
        self.names = {name for name in names if name in wanted}
        if len({*names}) < len(names):
            for name in self.names:
                if (count := names.count(name)) > 1:
                    raise BadInput(f"Column {name} is there {count} times. Keep one.")

    def convert(self, name: str, convert: Callable[[pa.Array], Any], lists: bool = False) -> Any:
        """Apply one of the reader's functions. An absent column is all missing."""
        if name not in self.names:
            return convert(pa.nulls(self.rows, pa.string()))
        try:
            return convert(_as_arrow(self._table[name], lists))
        except BadValues as bad:
            raise BadInput(f"Column {name}: {bad} (row {min(bad.reasons) + 1}).") from None
        except (ValueError, pa.ArrowException) as error:
            raise BadInput(f"Column {name}: {error}.") from None


class Converter:
    """Lays columns out as an export's ``inputs.json`` describes."""

    def __init__(self, inputs: Mapping[str, Any]) -> None:
        ids, self._files = inputs["ids"], inputs["files"]
        self._rule, self._separator, self._width = ids["hash"], ids["list_separator"], ids["width"]
        self._clock = ids.get("clock", {})
        calendar = self._clock.get("columns", {})
        self._numbers = {name: place for place, name in enumerate(inputs["dense"]["columns"])}
        places = {name: place for place, name in enumerate(ids["columns"])}
        self._calendar = {places.pop(name): part for name, part in calendar.items()}
        self._categories, self._lists = places, {each["name"]: each for each in ids["lists"]}
        time = [self._clock["column"]] if self._clock else []
        #: Every column that is read, and those of them that a caller must give.
        self.columns = dict.fromkeys([*self._numbers, *places, *self._lists, *time])
        optional = self._files.get("optional_columns", ())
        self.required = [name for name in self.columns if name not in optional]

    def arrays(
        self, table: Any, shared: Mapping[str, Any] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The values in ``shared`` are converted once, and stand in every row."""
        own = Columns(table, self.columns)
        common = Columns([shared or {}], self.columns)
        if both := sorted(own.names & common.names):
            raise BadInput(f"Column {both[0]} is both shared and in the candidates. Keep one.")
        dense = np.empty((own.rows, len(self._numbers)), np.float32)
        ids = np.empty((own.rows, self._width), np.int64)
        if isinstance(table, list) and not table:  # No row, so no column can be absent.
            return dense, ids
        for name in self.required:
            if name not in own.names and name not in common.names:
                raise BadInput(
                    f"Column {name} is absent. Add it, with nulls where it has no value."
                )
        self._fill(dense, ids, own, self.columns.keys() - common.names)
        if common.names:
            self._fill(dense, ids, common, common.names)
        return dense, ids

    def _fill(
        self, dense: np.ndarray, ids: np.ndarray, source: Columns, names: Collection[str]
    ) -> None:
        numbers = {name: place for name, place in self._numbers.items() if name in names}
        _fill_single(dense, numbers, source, plain_numbers, self._to_numbers)
        if self._clock and self._clock["column"] in names:
            form, zone = self._clock["format"], self._clock["timezone"]
            times = source.convert(
                self._clock["column"], lambda column: to_times(column, form, zone, required=False)
            )
            for place, part in self._calendar.items():
                ids[:, place] = to_calendar(times, part, zone)
        categories = {name: place for name, place in self._categories.items() if name in names}
        quick = partial(plain_ids, rule=self._rule)
        _fill_single(ids, categories, source, quick, ID_RULES[self._rule])
        for name, each in self._lists.items():
            if name in names:
                first, slots, last = each["first_slot"], each["slots"], "keep_last" in each
                lists = self._plain_id_lists(source.values.get(name), slots, last)
                if lists is None:
                    found = source.convert(name, partial(self._to_lists, last=last), lists=True)
                    lists = to_slots(found, slots, last)
                ids[:, first : first + slots] = lists

    def _plain_id_lists(
        self, values: Sequence[Any] | None, slots: int, last: bool
    ) -> np.ndarray | None:
        if values is None or (lists := plain_lists(values, self._separator)) is None:
            return None
        lengths = [*map(len, lists)]
        if sum(lengths) > _MANY_ITEMS:
            return None
        if (ids := plain_ids([*chain.from_iterable(lists)], self._rule)) is None:
            return None
        edges = np.append(0, np.cumsum(ids >= 0))[np.append(0, np.cumsum(lengths, dtype=int))]
        return into_slots(ids[ids >= 0], edges, slots, last)

    def _to_numbers(self, column: pa.Array) -> np.ndarray:
        """Text has decimal points, or else the decimal commas of the model's logs."""
        try:
            return to_numbers(column)
        except BadValues:
            if self._files.get("decimal") != ",":
                raise
            return to_numbers(column, ",")

    def _to_lists(self, column: pa.Array, last: bool) -> pa.Array:
        if self._rule != "fnv1a-63":  # Models of release 0.1.0 keep every score that they gave.
            check_separator(column, self._files["list_separator"])
        return to_id_lists(column, self._separator, ID_RULES[self._rule], last)


def _fill_single(
    out: np.ndarray,
    places: Mapping[str, int],
    source: Columns,
    quick: Callable[[Sequence[Any]], np.ndarray | None],
    reader: Callable[[pa.Array], np.ndarray],
) -> None:
    """All columns in one go if every value is plain, and else each in the best way for it."""
    given = source.values if source.rows <= _MANY_ITEMS else {}
    at_once = {name: place for name, place in places.items() if name in given}
    if at_once and (found := quick([*chain(*(given[name] for name in at_once))])) is not None:
        out[:, [*at_once.values()]] = found.reshape(len(at_once), source.rows).T
        places = {name: place for name, place in places.items() if name not in at_once}
    for name, place in places.items():
        found = quick(given[name]) if name in given else None
        out[:, place] = source.convert(name, reader) if found is None else found


def _as_lists(table: Any, wanted: Collection[str]) -> dict[str, Sequence[Any]]:
    """A row may leave a column out, which is then missing there."""
    if isinstance(table, list):
        for number, row in enumerate(table, 1):
            if type(row) is not dict and not isinstance(row, Mapping):
                raise BadInput(f"Row {number} is no object of column names and values.")
        present = set().union(*table)
        names = [name for name in wanted if name in present]
        if len(names) > 1 and {*map(len, table)} == {len(present)}:  # No row lacks one.
            columns = zip(*map(itemgetter(*names), table), strict=True)
            return dict(zip(names, map(list, columns), strict=True))
        return {name: [row.get(name) for row in table] for name in names}
    for name, values in table.items():
        if isinstance(values, str | bytes | Mapping) or not isinstance(values, Sized):
            raise BadInput(f"Column {name} must be a list, with a value for each row.")
    if len({*map(len, table.values())}) > 1:
        raise BadInput("The columns differ in length. Give each a value for every row.")
    return {name: table[name] for name in wanted if name in table}


def _is_simple(kind: pa.DataType) -> bool:
    return kind in _SIMPLE_TYPES or (pa.types.is_list(kind) and kind.value_type in _SIMPLE_TYPES)


def _as_arrow(column: Any, may_be_lists: bool) -> pa.Array:
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    try:
        # Beside numbers, Arrow would take true for 1.
        if not (isinstance(column, list) and bool in map(type, column)):
            return pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError):
        pass
    return from_values(column, may_be_lists)
