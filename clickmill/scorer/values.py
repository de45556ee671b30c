"""Reading Arrow columns of any type as text or numbers, and reporting the rows that are wrong."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .spelling import plain_number, text_of_bytes, text_of_value

MISSING = ("", "nan", "null", "\\n")
#: Adds Snowflake's null, whose backslash is escaped. To criteo and fnv1a-63, that is a value.
NO_ID = (*MISSING, "\\\\n")
# As ids these are real values: NA is a country.
NO_NUMBER = frozenset({*NO_ID, "na", "n/a", "#n/a", "<na>", "none"})
NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")
FLOAT32_MAX = 3.4028234663852886e38
#: Limits in every file format, so that none accepts what a line of text could not hold.
MAX_ID_BYTES, MAX_LIST_BYTES = 2**16, 2**20
_ELSE_SET = "; otherwise set "
_POSTGRES_BOOLEANS = {"t": "true", "f": "false"}


def parse_number(text: str, decimal: str = ".") -> float:
    """A number written as text, or NaN for a missing value."""
    text = text.strip()
    word = text.lower().replace("−", "-")
    if word in NO_NUMBER:
        return math.nan
    if word in ("true", "false"):
        return float(word == "true")
    other = "," if decimal == "." else "."
    if other in word and NUMBER.fullmatch(word.replace(other, ".")):
        problem = f"{text[:40]!r} is not a number, as {decimal!r} marks decimals"
        raise ValueError(with_setting(problem, f'data.decimal = "{other}"'))
    if not NUMBER.fullmatch(word := word.replace(decimal, ".")):
        raise ValueError(f"{text[:40]!r} is not a number")
    if abs(float(word)) > FLOAT32_MAX:
        raise ValueError(f"{text[:40]} is too large for float32")
    return float(word)


def grouped_number(mark: str) -> str:
    """The pattern of a number in which a point or a comma may stand between thousands."""
    decimal = "," if mark == "." else "."
    return rf"[1-9][0-9]{{0,2}}(?:[{mark}][0-9]{{3}})+(?:[{decimal}][0-9]+)?"


def with_setting(message: str, setting: str) -> str:
    """A message, with the setting that is another way out for a command that reads files."""
    return f"{message}{_ELSE_SET}{setting}"


def without_setting(error: Exception) -> str:
    """An error's message for the caller of a model, who has no settings."""
    return str(error).rsplit(_ELSE_SET, 1)[0]


def normalized(text: str) -> str:
    """One spelling for text that looks the same: composed accents, plain spaces and digits."""
    return unicodedata.normalize("NFKC", text)


class BadValues(ValueError):
    """Some rows of a column are wrong. A plain ``ValueError`` means that all of it is."""

    def __init__(self, reasons: Mapping[int, str]) -> None:
        super().__init__(next(iter(reasons.values())))
        #: By row, in rising order.
        self.reasons = reasons


class LazyReasons(Mapping[int, str]):
    """Why each bad row is bad, worked out on demand: millions may be, and few are shown."""

    def __init__(self, rows: np.ndarray, reason: Callable[[int], str]) -> None:
        self._rows, self._reason = rows, reason

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[int]:
        return map(int, self._rows)

    def __getitem__(self, row: int) -> str:
        return self._reason(row)


def to_text(column: pa.Array) -> pa.Array:
    """A column as text, empty where missing. A number or a UUID has one spelling in any type."""
    column = decoded(column)
    if isinstance(column, pa.ExtensionArray):
        if column.type.extension_name == "arrow.uuid":
            values = ["" if value is None else str(value) for value in column.to_pylist()]
            return pa.array(values, pa.large_string())
        column = column.storage
    if "binary" in str(column.type) and not pa.types.is_nested(column.type):
        return text_of_bytes(column).fill_null("")
    if pa.types.is_decimal(column.type):
        encoded = as_written(column).dictionary_encode()
        values = [value and plain_number(value) for value in encoded.dictionary.to_pylist()]
        return pa.array(values, pa.large_string()).take(encoded.indices)
    if pa.types.is_duration(column.type):
        column = column.cast(pa.duration("ns"))
    return as_written(column)


def to_numbers(column: pa.Array, decimal: str = ".") -> np.ndarray:
    """A column as float32, with NaN where a value is missing."""
    column = decoded(column)
    if pa.types.is_temporal(column.type) or pa.types.is_nested(column.type):
        raise ValueError(f"{column.type} is not a number; convert it to one")
    if is_text(column):
        text = as_written(column)
        try:
            filled = pc.if_else(pc.equal(text, ""), None, text)
            values = filled.cast(pa.float64()).to_numpy(zero_copy_only=False)
            usable = np.count_nonzero(np.abs(values) <= FLOAT32_MAX)
            if decimal == "." and usable + filled.null_count == len(text):
                return values.astype(np.float32)
        except pa.ArrowInvalid:
            pass
        return each_distinct(
            text, lambda v: parse_number(_POSTGRES_BOOLEANS.get(v, v), decimal), np.float32
        )
    values = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    refuse_rows(np.abs(values) > FLOAT32_MAX, "a value is infinite, or too large for float32")
    return values.astype(np.float32)


def from_values(values: Iterable[object], may_be_lists: bool) -> pa.Array:
    """Values of mixed types as text. A request may give 7 in one row and "a7" in the next."""
    cells, reasons = [], {}
    for row, value in enumerate(values):
        try:
            cells.append(value if type(value) is str else text_of_value(value, may_be_lists))
        except ValueError as error:
            reasons[row] = str(error)
    if reasons:
        raise BadValues(reasons)
    return pa.array(cells, pa.large_string())


def as_written(column: pa.Array) -> pa.Array:
    """The text that Arrow prints, but a whole float as an integer."""
    column = decoded(column)
    if pa.types.is_nested(column.type):
        raise ValueError(f"it holds {column.type}, where single values are expected")
    if pa.types.is_floating(column.type):
        values = column.to_numpy(zero_copy_only=False)
        exact = 2.0 ** (np.finfo(values.dtype).nmant + 1)
        refuse_rows(np.abs(values) >= exact, "a float this large has lost digits; give it as text")
        whole = values == np.floor(values)
        digits = pa.array(np.where(whole, values, 0).astype(np.int64)).cast(pa.string())
        column = pc.if_else(whole, digits, pa.array(values, from_pandas=True).cast(pa.string()))
    return column.cast(pa.large_string()).fill_null("")


def decoded(column: pa.Array) -> pa.Array:
    """One array without chunks or a dictionary. A column of only nulls becomes one of text."""
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    return pa.nulls(len(column), pa.string()) if column.null_count == len(column) else column


def is_text(column: pa.Array) -> bool:
    texts = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary())
    return column.type in texts


def refuse_rows(wrong: np.ndarray, reason: str) -> None:
    if wrong.any():
        raise BadValues(LazyReasons(np.flatnonzero(wrong), lambda row: reason))


def refuse_values(indices: np.ndarray, reasons: dict[int, str]) -> None:
    """Refuse the rows whose index among the distinct values has a reason."""
    if reasons:
        rows = np.flatnonzero(np.isin(indices, [*reasons]))
        raise BadValues(LazyReasons(rows, lambda row: reasons[indices[row]]))


def each_distinct(text: pa.Array, parse: Callable[[str], Any], dtype: type) -> np.ndarray:
    """Parse each distinct value once, and refuse the rows of those that fail."""
    encoded = text.dictionary_encode()
    values: np.ndarray = np.empty(len(encoded.dictionary), dtype)
    reasons, indices = {}, encoded.indices.to_numpy()
    for index, field in enumerate(encoded.dictionary.to_pylist()):
        try:
            values[index] = parse(field)
        except ValueError as error:
            reasons[index] = str(error)
    refuse_values(indices, reasons)
    return values[indices]


def with_nulls(values: np.ndarray, valid: np.ndarray) -> pa.Array:
    """An Arrow array that shares the values' memory, and is null where they are not valid."""
    buffers = [pa.py_buffer(np.packbits(valid, bitorder="little")), pa.py_buffer(values)]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)
