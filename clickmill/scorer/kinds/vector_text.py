"""Reading vectors as JSON, Python, NumPy, torch, R, Spark, Hive and PostgreSQL print them."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..values import MAX_LIST_BYTES, NO_NUMBER, as_written, parse_number, refuse_values
from .kind import ValueForm

MOST_SLOTS = 8192
_BRACKETS = {"[": "]", "{": "}", "(": ")"}
_SEPARATORS = ("|", ";", "\x02", ",")
#: What is printed around a list: array([1.], dtype=float32), c(1, 2), or PostgreSQL's bounds.
_CALL = re.compile(r"[A-Za-z][\w.]*\((?:(\[.*\])(?:,[^\[\]]*)?|([^\[\]]*))\)", re.DOTALL)
_BOUNDS = re.compile(r"^\[-?[0-9]+:-?[0-9]+\]=")
#: What is printed around an item: np.float32(0.5), Decimal('0.5') or "0.5".
_AROUND_ITEMS = re.compile(r"""(?:np\.\w+|Decimal|tensor)\(['"]?([^()'"]*)['"]?\)|['"]""")
_SPARK_SPARSE = re.compile(r"\(([0-9]{1,9}),\[([0-9,]*)\],\[([^\[\]]*)\]\)")


def parse_vectors(column: pa.Array, slots: int | None, form: ValueForm) -> pa.Array:
    """A column of text as lists of floats, of any length. A missing vector is empty."""
    encoded = as_written(column).dictionary_encode()  # An item's vector is in many rows.
    text, rows = encoded.dictionary, encoded.indices
    if (lists := _parse_at_once(text, form)) is None:
        vectors, reasons = [], {}
        for index, each in enumerate(text.to_pylist()):
            try:
                vectors.append(_parse(each, slots, form))
            except ValueError as error:
                reasons[index] = str(error)
        refuse_values(rows.to_numpy(), reasons)
        lists = pa.array(vectors, pa.large_list(pa.float64()))
    return lists if len(lists) == len(rows) else lists.take(rows)


def _parse_at_once(text: pa.Array, form: ValueForm) -> pa.Array | None:
    """Arrow's quicker way, for bare numbers with one separator, and all in one kind of bracket."""
    text = pc.if_else(pc.equal(text, ""), None, text)
    if form.decimal != "." or pc.max(pc.binary_length(text)).as_py() in (None, 0):
        return None
    first = text.drop_null()[0].as_py()
    if close := _BRACKETS.get(first[0]):
        if not pc.all(pc.and_(pc.starts_with(text, first[0]), pc.ends_with(text, close))).as_py():
            return None
        text = pc.binary_slice(text.cast(pa.large_binary()), 1, -1).view(pa.large_string())
    if pc.max(pc.binary_length(text)).as_py() > MAX_LIST_BYTES:
        return None
    if separator := _separator(first, form):
        words = pc.split_pattern(text, separator)
    else:
        words = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(text))
    try:
        items = pc.ascii_trim(words.values, ' "').cast(pa.float64())
    except pa.ArrowInvalid:
        return None
    if pc.any(pc.is_nan(items)).as_py():  # A lone "nan" is a missing vector.
        return None
    return pa.LargeListArray.from_arrays(words.offsets.cast(pa.int64()), items)


def _separator(text: str, form: ValueForm) -> str | None:
    """The mark between a vector's numbers, or None for white space."""
    marks = [mark for mark in (form.list_separator, *_SEPARATORS) if mark and mark.strip()]
    if form.decimal == "," and "." not in text and re.search(r"[0-9]\s+[-0-9]", text):
        marks.remove(",")
    return next((mark for mark in marks if mark in text), None)


def _parse(text: str, slots: int | None, form: ValueForm) -> np.ndarray:
    if len(text) > MAX_LIST_BYTES:
        raise ValueError(f"a vector has over {MAX_LIST_BYTES:,} bytes")
    if "..." in text or "…" in text:
        raise ValueError(
            "the vector was shortened with '...' when it was printed; save it as Parquet, or as "
            "JSON from its tolist()"
        )
    if found := _SPARK_SPARSE.fullmatch(text := text.strip()):
        places = [int(place) for place in found[2].split(",") if place]
        values = _parse(f"[{found[3]}]", slots, form)
        return from_sparse(int(found[1]), places, values, slots)
    inner = _inside_brackets(text)
    if inner.lower() in NO_NUMBER:
        return np.empty(0)
    separator = _separator(inner, form)
    if form.decimal == "," and separator != ",":
        inner = inner.replace(",", ".")
    words = inner.removesuffix(separator or "").split(separator)
    try:
        if "_" not in inner:  # Python reads 1_0 as ten.
            return np.array(words, np.float64)
    except ValueError:
        pass
    return np.array([*map(parse_number, words)])


def _inside_brackets(text: str) -> str:
    """A printed list's items with their separators, and nothing else."""
    inner = _BOUNDS.sub("", text)
    if found := _CALL.fullmatch(inner):
        inner = found[1] or found[2]
    if any(mark in inner for mark in "('\""):
        inner = _AROUND_ITEMS.sub(r"\1", inner)
    for _ in range(2):  # A model's output for one item often has the shape [1, length].
        if close := _BRACKETS.get((inner := inner.strip())[:1]):
            if not inner.endswith(close):
                raise ValueError(f"{text[:40]!r} lacks its closing {close}, so it was cut off")
            inner = inner[1:-1]
    if any(mark in inner for mark in "[]{}:"):
        raise ValueError(f"{text[:40]!r} is not one list of numbers")
    return inner.strip()


def from_sparse(size: int, places: list[int], values: np.ndarray, slots: int | None) -> np.ndarray:
    """One of Spark's sparse vectors in full."""
    if size != slots and (slots or size > MOST_SLOTS):
        raise ValueError(wrong_length(size, slots or MOST_SLOTS))
    if len(places) != len(values) or not all(0 <= place < size for place in places):
        raise ValueError("the sparse vector's indices do not fit its values or its size")
    vector = np.zeros(size)
    vector[places] = values
    return vector


def wrong_length(length: int, slots: int) -> str:
    return f"the vector's length is {length:,}, and data.vectors says {slots:,}"
