"""Recognising lists of floats, typed or printed. They are vectors, and never ids."""

import re
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

FLOATS_ARE_NO_IDS = (
    "a list of floats is a vector, and cannot be ids. Name the column in data.vectors, with its "
    'length; write ids that look like floats as text, as in ["7.5", "8"]'
)
#: One id may have two numbers, as the bin [0.5, 1.5] has.
FEWEST_IN_ONE_ID = 3
_NUMBER = r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]{1,3})?"
_OTHER_WORD = (
    r"(?:np\.|dtype=)float[0-9]+|array|WrappedArray|ArraySeq|DenseVector|tensor|Decimal"
    r"|\\{1,2}N|(?i:nan|null|none|-?inf)"
)
_MARKS = r"\[\](){},;| \t\r\x02"
_MAY_BE_FRACTION = r"\.[0-9]*[1-9]|[eE]-|(?:^|[^0-9])0,[0-9]{2}|-[0-9]+,[0-9]"
_COMMA_NUMBER = r"-?[0-9]+(?:,[0-9]+)?"
#: Unlike pairs of ids such as 1,2|3,4, some of these begin with a zero or a minus.
_WITH_DECIMAL_COMMAS = re.compile(
    rf"(?=.*(?:\b0,[0-9]{{2}}|-[0-9]+,))\[?{_COMMA_NUMBER}(?:[|; ]{_COMMA_NUMBER})+[|;\]]?"
)


def printed_numbers(fewest: int, marks: str = "") -> str:
    """A pattern for so many numbers or more, with only brackets, separators and missing ones."""
    mark = f"[{_MARKS}{marks}]"
    gap = rf"{mark}+(?:(?:{_OTHER_WORD}){mark}+)*"
    start, end = rf"{mark}*(?:(?:{_OTHER_WORD}){mark}+)*", rf"(?:{gap}(?:{_OTHER_WORD})?)?"
    return rf"{start}{_NUMBER}(?:{gap}{_NUMBER}){{{fewest - 1},}}{end}"


def may_hold(text: pa.Array | pa.ChunkedArray, *marks: str) -> bool:
    """Whether any mark is in the values' bytes, taken as one. Far quicker than a search of each."""
    chunks = text.chunks if isinstance(text, pa.ChunkedArray) else [text]
    contents = (bytes(chunk.buffers()[2] or b"") for chunk in chunks)
    return any(m[-1].encode() in each and m.encode() in each for each in contents for m in marks)


def are_printed_floats(text: pa.Array, separator: str | None) -> np.ndarray:
    """Which values are bare numbers with a fraction among them.

    The values are lists with this ``separator``, or without one single ids.
    """
    found = np.zeros(len(text), bool)
    if not may_hold(text, ".", ",", "e-", "E-"):
        return found
    marks = "".join(f"\\x{{{ord(mark):x}}}" for mark in f"\n{separator or ''}")
    pattern = printed_numbers(1 if separator else FEWEST_IN_ONE_ID, marks)
    listed = pc.match_substring_regex(text, f"^{pattern}$")
    places = np.flatnonzero(listed.fill_null(False).to_numpy(zero_copy_only=False))
    doubtful = pc.match_substring_regex(text.take(places), _MAY_BE_FRACTION)
    places = places[doubtful.to_numpy(zero_copy_only=False)]
    found[places] = [*map(_has_a_fraction, text.take(places).to_pylist())]
    return found


def are_typed_floats(lists: pa.Array) -> np.ndarray:
    """Which of Arrow's lists hold numbers with a fraction among them. Whole floats may be ids."""
    found, kind = np.zeros(len(lists), bool), getattr(lists.type, "value_type", pa.null())
    if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        items = pc.list_flatten(lists).cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
        fractions = np.isfinite(items) & (items != np.floor(items))
        found[np.repeat(np.arange(len(lists)), lengths)[fractions]] = True
    return found


def are_floats(items: Iterable[object]) -> bool:
    """Whether a list of Python's values has a float with a fraction."""
    return any(isinstance(v, float | np.floating) and np.isfinite(v) and v % 1 for v in items)


def _has_a_fraction(text: str) -> bool:
    if re.fullmatch(_NUMBER, text := text.strip()):  # A lone value is an id.
        return False
    numbers = (float(found[0]) for found in re.finditer(_NUMBER, text))
    return are_floats(numbers) or _WITH_DECIMAL_COMMAS.fullmatch(text) is not None
