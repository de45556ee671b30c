"""Dense features: one number to a row."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ..values import FLOAT32_MAX, to_numbers, with_nulls
from .kind import Feature, FeatureKind, ValueForm

_NUMBER_TYPES = {int, float, type(None)}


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
