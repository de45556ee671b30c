"""Converting a caller's table of raw columns to a model's ``dense`` and ``ids``."""

from collections.abc import Callable, Collection, Mapping, Sequence, Sized
from dataclasses import replace
from functools import partial
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa

from .feature_layout import FeatureLayout
from .id_rules import ID_RULES
from .kinds.kind import Feature, FeatureKind, ValueForm
from .times import to_calendar, to_times
from .values import BadValues, from_values

#: Up to so many rows of an Arrow or pandas table are quicker to convert as Python's values.
_FEW_ROWS = 256
#: Beyond so many of Python's values in a column, Arrow's kernels are the quicker.
_MANY_ROWS = 2048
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
        """Apply a function to a column as an Arrow array. An absent column is all missing."""
        if name not in self.names:
            return convert(pa.nulls(self.rows, pa.string()))
        try:
            return convert(_as_arrow(self._table[name], lists))
        except BadValues as bad:
            raise BadInput(f"Column {name}: {bad} (row {min(bad.reasons) + 1}).") from None
        except (ValueError, pa.ArrowException) as error:
            raise BadInput(f"Column {name}: {error}.") from None


class Converter:
    """Lays a table's columns out as an export's ``inputs.json`` describes."""

    def __init__(self, inputs: Mapping[str, Any]) -> None:
        self.layout, files = FeatureLayout.from_inputs(inputs), inputs["files"]
        self._form = ValueForm(ID_RULES[inputs["ids"]["hash"]], ".", files["list_separator"])
        self._decimal_commas = files.get("decimal") == ","
        self._clock = inputs["ids"].get("clock", {})
        derived = self._clock.get("columns", {})
        time = [self._clock["column"]] if self._clock else []
        #: Every column that is read, and those of them that a caller must give.
        self.columns = dict.fromkeys([*(n for n in self.layout.by_name if n not in derived), *time])
        optional = files.get("optional_columns", ())
        self.required = [name for name in self.columns if name not in optional]

    def arrays(
        self, table: Any, shared: Mapping[str, Any] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """``dense`` and ``ids``. The values in ``shared`` are converted once, for every row."""
        own = Columns(table, self.columns)
        common = Columns([shared or {}], self.columns)
        if both := sorted(own.names & common.names):
            raise BadInput(f"Column {both[0]} is both shared and in the candidates. Keep one.")
        tensors = self.layout.zeros(own.rows)
        if isinstance(table, list) and not table:  # No row, so no column can be absent.
            return tensors["dense"], tensors["ids"]
        given = own.names | common.names
        if absent := [name for name in self.required if name not in given]:
            advice = "Add it, with nulls where it has no value."
            raise BadInput(f"Column {absent[0]} is absent. {advice}")
        self._fill(tensors, own, self.columns.keys() - common.names)
        if common.names:
            self._fill(tensors, common, common.names)
        return tensors["dense"], tensors["ids"]

    def _fill(
        self, tensors: Mapping[str, np.ndarray], source: Columns, names: Collection[str]
    ) -> None:
        for kind, features in self.layout.by_kind.items():
            out, left = tensors[kind.tensor], [f for f in features if f.name in names]
            if not kind.is_list:
                left = self._fill_at_once(out, kind, left, source)
            for feature in left:
                out[:, feature.place] = self._slots(feature, source)
        if self._clock and self._clock["column"] in names:
            form, zone = self._clock["format"], self._clock["timezone"]
            convert = partial(to_times, time_format=form, timezone=zone, required=False)
            times = source.convert(self._clock["column"], convert)
            for name, part in self._clock["columns"].items():
                slot = self.layout.by_name[name].first_slot
                tensors["ids"][:, slot] = to_calendar(times, part, zone)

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

    def _slots(self, feature: Feature, source: Columns) -> np.ndarray:
        """A feature's values as ``[rows, slots]``."""
        kind, found = feature.kind, None
        if kind.convert_plain and feature.name in source.values and source.rows <= _MANY_ROWS:
            found = kind.convert_plain(source.values[feature.name], feature, self._form)
        if found is None:
            found = source.convert(feature.name, partial(self._convert, feature), kind.is_list)
            found = kind.to_slots(found, feature) if kind.to_slots else found
        return found.reshape(source.rows, feature.slots)

    def _convert(self, feature: Feature, column: pa.Array) -> Any:
        """Convert by the feature's kind. Numbers have decimal points, or the logs' commas."""
        if feature.kind.check:
            feature.kind.check(column, self._form)
        try:
            return feature.kind.convert(column, feature, self._form)
        except BadValues:
            if not self._decimal_commas:
                raise
            return feature.kind.convert(column, feature, replace(self._form, decimal=","))


def _as_lists(table: Any, wanted: Collection[str]) -> dict[str, Sequence[Any]]:
    """The wanted columns of a list of dicts or a dict of lists. A key that a row lacks is null."""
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
