"""Dense features: one number to a row."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..values import (
    FLOAT32_MAX,
    as_written,
    decoded,
    each_distinct,
    is_text,
    parse_number,
    refuse_rows,
    with_nulls,
)
from .kind import Feature, FeatureKind, ValueForm

_POSTGRES_BOOLEANS = {"t": "true", "f": "false"}
_NUMBER_TYPES = {int, float, type(None)}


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


def _convert(column: pa.Array, feature: Feature, form: ValueForm) -> np.ndarray:
    return to_numbers(column, form.decimal)


def _convert_plain(values: Sequence[Any], feature: Feature, form: ValueForm) -> np.ndarray | None:
    if not _NUMBER_TYPES.issuperset(map(type, values)):
        return None
    try:
        numbers = np.array(values, np.float64)
    except OverflowError:
        return None
    return None if (np.abs(numbers) > FLOAT32_MAX).any() else numbers.astype(np.float32)


def _store(numbers: np.ndarray, form: ValueForm) -> pa.Array:
    return with_nulls(numbers, numbers == numbers)


def _examples(feature: Feature, made_up: np.ndarray, form: ValueForm) -> list[Any]:
    return [float(f"{np.nan_to_num(made_up[0]):.3g}"), -1.0, None]


KIND = FeatureKind(
    name="dense",
    setting="numbers",
    description="Dense features: numeric columns. With no numbers, categories or lists: "
    "Criteo's columns.",
    tensor="dense",
    entry="columns",
    convert=_convert,
    convert_plain=_convert_plain,
    store=_store,
    examples=_examples,
)
