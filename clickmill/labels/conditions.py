"""Testing a column's raw values against the condition of a ``where``."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickmill.labels.binary import label_value
from clickmill.scorer.values import (
    NO_ID,
    NO_NUMBER,
    BadValues,
    LazyReasons,
    decoded,
    each_distinct,
    is_text,
    normalized,
    parse_number,
    to_text,
)

_COMPARISONS = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt}


def meets(column: pa.Array, test: str | Sequence[str], decimal: str = ".") -> np.ndarray:
    """Which values meet the test of a ``Condition``. A missing one does not.

    Values are spelt as for ``data.positive``. Numbers are compared exactly, however long they are.
    """
    decimal = decimal if is_text(decoded(column)) else "."
    sign, given = _parts(test)
    wanted = [_exact(each, decimal) for each in given]
    text, met = to_text(column), np.zeros(len(column), bool)
    # Floats settle every number that they tell from those of the test. Python does the rest.
    numbers = _as_floats(text) if decimal == "." else np.full(len(text), np.nan)
    limits = [float(each) for each in wanted if isinstance(each, Decimal)]
    clear = np.isfinite(numbers) & ~np.isin(numbers, limits)
    met[clear] = (
        _COMPARISONS[sign](numbers[clear], limits[0]) if sign in _COMPARISONS else bool(sign)
    )
    rest = np.flatnonzero(~clear)
    try:
        met[rest] = each_distinct(text.take(rest), _test(sign, wanted, decimal), bool)
    except BadValues as bad:
        raise BadValues(_in_rows(bad.reasons, rest)) from None
    return met


def meets_or_faults(
    column: pa.Array, test: str | Sequence[str], decimal: str
) -> tuple[np.ndarray, Mapping[int, str]]:
    """As ``meets``, and by row why a value cannot be tested. Such a value does not meet it."""
    try:
        return meets(column, test, decimal), {}
    except BadValues as bad:
        good = np.delete(np.arange(len(column)), [*bad.reasons])
        met = np.zeros(len(column), bool)
        met[good], more = meets_or_faults(column.take(good), test, decimal)
        return met, {**bad.reasons, **_in_rows(more, good)} if more else bad.reasons


def _in_rows(reasons: Mapping[int, str], rows: np.ndarray) -> LazyReasons:
    """The reasons for places in ``rows``, by the rows at those places."""
    return LazyReasons(rows[[*reasons]], lambda row: reasons[int(rows.searchsorted(row))])


def _parts(test: str | Sequence[str]) -> tuple[str, Sequence[str]]:
    """A test's sign, which is empty for a list, and its values."""
    if not isinstance(test, str):
        return "", test
    sign, _, value = test.partition(" ")
    return sign, [value]


def _exact(text: str, decimal: str) -> str | Decimal:
    """``label_value``, with every digit of a number."""
    if isinstance(value := label_value(text, decimal), str):
        return value
    digits = normalized(text).strip().replace("−", "-").replace(decimal, ".")
    return Decimal(value if digits.isalpha() or math.isinf(value) or not value else digits)


def _as_floats(text: pa.Array) -> np.ndarray:
    """The values as float64. All are NaN unless each is a number or empty."""
    try:
        filled = pc.if_else(pc.equal(text, ""), None, text)
        return filled.cast(pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return np.full(len(text), np.nan)


def _test(sign: str, wanted: Sequence[str | Decimal], decimal: str) -> Callable[[str], bool]:
    # Among words, "none" may well be a value. Among numbers it is a missing one.
    missing = NO_NUMBER if all(isinstance(each, Decimal) for each in wanted) else NO_ID
    listed = {*wanted}

    def passes(text: str) -> bool:
        if (value := _exact(text, decimal)) in missing:
            return False
        if sign not in _COMPARISONS:
            return (value in listed) != bool(sign)
        # For a word, ``parse_number`` says what is wrong.
        number = value if isinstance(value, Decimal) else parse_number(text, decimal)
        return _COMPARISONS[sign](number, wanted[0])

    return passes
