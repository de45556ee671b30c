"""Text and Arrow columns of any type as raw values: labels, dense values, ids and lists of ids.

Reading and serving both go through here. Every export carries a copy of this code, so it needs
only numpy and pyarrow.
"""

import math
import operator
import re
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickmill.ingest.spelling import (
    LIST_START,
    parse_list,
    parse_list_as_first_released,
    plain_number,
    text_of_bytes,
    text_of_value,
    usual_spelling,
)

MISSING = ("", "nan", "null", "\\n")
#: With Snowflake's null, whose backslash is escaped. The first id rules take that as a value.
NO_ID = (*MISSING, "\\\\n")
# As ids these are real values: NA is a country.
_NO_NUMBER = frozenset({*NO_ID, "na", "n/a", "#n/a", "<na>", "none"})
_NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")
_HEX_ID = re.compile(r"[0-9a-fA-F]{8}")
FLOAT32_MAX = 3.4028234663852886e38
#: In bytes. They hold in every form, so that no form takes what a line of text could not hold.
MAX_ID_BYTES, MAX_LIST_BYTES = 2**16, 2**20
#: No multi-hot feature has more slots, so the rest of a list is never used.
MAX_SLOTS = 1024

_NO_LABEL, _MINUS_ONE = -1, -2
_LABEL_WORDS = dict.fromkeys(("true", "t", "yes", "y"), 1) | dict.fromkeys(
    ("false", "f", "no", "n"), 0
)
_POSITIVE_ADVICE = 'data.positive says which count as 1, such as ">= 1" or a list of them'
_COMPARISONS = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt}
_POSTGRES_BOOLEANS = {"t": "true", "f": "false"}
#: Hashing takes many times the memory of its input, so long lists go a few at a time.
_ITEMS_AT_ONCE = 2**19
#: In so many different lists, a separator would have shown.
_MANY_LISTS = 20

FNV_START, FNV_PRIME = 0xCBF29CE484222325, 0x100000001B3
_NIBBLES = np.array(
    [int(chr(byte), 16) if byte in b"0123456789abcdefABCDEF" else 255 for byte in range(256)],
    np.uint8,
)


def parse_number(text: str, decimal: str = ".") -> float:
    """NaN where the value is missing."""
    text = text.strip()
    word = text.lower().replace("−", "-")
    if word in _NO_NUMBER:
        return math.nan
    if word in ("true", "false"):
        return float(word == "true")
    other = "," if decimal == "." else "."
    if other in word and _NUMBER.fullmatch(word.replace(other, ".")):
        raise ValueError(
            f"{text[:40]!r} is not a number, unless {other!r} marks decimals "
            f'(then set data.decimal = "{other}")'
        )
    if not _NUMBER.fullmatch(word := word.replace(decimal, ".")):
        raise ValueError(f"{text[:40]!r} is not a number")
    if abs(float(word)) > FLOAT32_MAX:
        raise ValueError(f"{text[:40]} is too large for float32")
    return float(word)


def normalized(text: str) -> str:
    """One spelling for text that looks the same: composed accents, plain spaces and digits."""
    return unicodedata.normalize("NFKC", text)


def parse_id(text: str) -> int:
    """The value of eight hex digits, the CRC-32 of any other UTF-8 text, or -1 where missing."""
    text = normalized(text).strip()
    if _HEX_ID.fullmatch(text):
        return int(text, 16)
    return -1 if text.lower() in MISSING else zlib.crc32(text.encode())


class BadValues(ValueError):
    """Some rows are wrong. A plain ValueError means that the whole column is."""

    def __init__(self, reasons: Mapping[int, str]) -> None:
        super().__init__(next(iter(reasons.values())))
        #: By row, in rising order.
        self.reasons = reasons


class _Reasons(Mapping[int, str]):
    """Millions of rows may be bad, and only the first few are asked for their reason."""

    def __init__(self, rows: np.ndarray, reason: Callable[[int], str]) -> None:
        self._rows, self._reason = rows, reason

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[int]:
        return map(int, self._rows)

    def __getitem__(self, row: int) -> str:
        return self._reason(row)


def to_labels(
    column: pa.Array,
    required: bool,
    positive: str | Sequence[str] | None = None,
    decimal: str = ".",
    negative: int | None = None,
) -> np.ndarray:
    """int8, and -1 where missing. ``positive`` is ``data.positive``.

    ``negative`` is what ``negative_label`` found at the start of the same file.
    """
    text = to_text(column)
    if positive is not None:
        decimal = decimal if _is_text(_plain(column)) else "."
        labels = _each_distinct(text, _label_test(positive, decimal), np.int8)
    else:
        seen = pc.unique(text)[:7].to_pylist()
        values = ", ".join(repr(value[:20]) for value in sorted(seen[:6])) + ", …" * (len(seen) > 6)
        advice = f" (its values are {values}; {_POSITIVE_ADVICE})"
        labels = _each_distinct(text, lambda field: _parse_label(field, advice), np.int8)
        # Beside 0 and 1, a -1 usually stands for an outcome that is not known.
        if negative == -1 or np.any(labels == _MINUS_ONE):
            mixed = f"the label is 0 in some rows and -1 in others ({_POSITIVE_ADVICE})"
            if negative == 0 or (negative is None and np.any(labels == 0)):
                _refuse(labels == _MINUS_ONE, mixed)
            _refuse(labels == 0, mixed)
            labels[labels == _MINUS_ONE] = 0
    if required and len(rows := np.flatnonzero(labels == _NO_LABEL)):
        wanted = "the label must be 0 or 1" if positive is None else "the label must be a value"
        raise BadValues(_Reasons(rows, lambda row: f"{wanted}, not {text[row].as_py()[:40]!r}"))
    return labels


def label_value(text: str, decimal: str = ".") -> str | float:
    """A value of the label in the one spelling by which ``data.positive`` knows it."""
    word = normalized(text).strip().casefold().replace("−", "-")
    if _NUMBER.fullmatch(number := word.replace(decimal, ".")):
        return float(number)
    return {"true": 1.0, "false": 0.0}.get(word, word)


def to_other_labels(column: pa.Array) -> np.ndarray:
    """int8, and -1 where missing. A -1 in the file could mean either 0 or missing."""

    def parse(text: str) -> int:
        if (label := _label_of(text)) is None or label == _MINUS_ONE:
            raise ValueError(f"a label must be 0, 1 or missing, not {text[:40]!r}")
        return label

    return _each_distinct(to_text(column), parse, np.int8)


def to_weights(column: pa.Array, required: bool, decimal: str = ".") -> np.ndarray:
    """float32, and NaN where missing."""
    weights = to_numbers(column, decimal)
    _refuse(weights < 0, "a weight cannot be negative")
    _refuse(np.isnan(weights) & required, "the weight is missing")
    return weights


def negative_label(column: pa.Array) -> int | None:
    """Whether these labels write a non-click as 0 or as -1. None if they show neither."""
    found = {_label_of(value) for value in pc.unique(to_text(column)).to_pylist()}
    return 0 if 0 in found else -1 if _MINUS_ONE in found else None


def to_numbers(column: pa.Array, decimal: str = ".") -> np.ndarray:
    """float32, and NaN where missing."""
    column = _plain(column)
    if pa.types.is_temporal(column.type) or pa.types.is_nested(column.type):
        raise ValueError(f"{column.type} is not a number; convert it to one")
    if _is_text(column):
        text = _as_written(column)
        try:
            filled = pc.if_else(pc.equal(text, ""), None, text)
            values = filled.cast(pa.float64()).to_numpy(zero_copy_only=False)
            usable = np.count_nonzero(np.abs(values) <= FLOAT32_MAX)
            if decimal == "." and usable + filled.null_count == len(text):
                return values.astype(np.float32)
        except pa.ArrowInvalid:
            pass
        return _each_distinct(
            text, lambda v: parse_number(_POSTGRES_BOOLEANS.get(v, v), decimal), np.float32
        )
    values = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    _refuse(np.abs(values) > FLOAT32_MAX, "a value is infinite, or too large for float32")
    return values.astype(np.float32)


def to_criteo_ids(column: pa.Array) -> np.ndarray:
    """int64 as ``parse_id`` gives them."""
    column = _plain(column)
    if column.type == pa.uint32():  # as shards hold them
        return column.cast(pa.int64()).fill_null(-1).to_numpy()
    if not _is_text(column):
        # An id such as 00123456 or 1e345678 that was read as a number cannot be recovered.
        raise ValueError(f"ids must be text, not {column.type}; read the column as strings")
    text = _as_written(column)
    lengths = pc.binary_length(text).to_numpy()
    ids, eight = np.full(len(text), -1, np.int64), lengths == 8
    nibbles = _NIBBLES[_bytes(text.filter(eight))[0]]
    ids[eight] = (nibbles[0::2] << 4 | nibbles[1::2]).view(">u4")
    other = (lengths > 0) & ~eight
    other[eight] = nibbles.view(np.uint64) & np.uint64(0xF0F0F0F0F0F0F0F0) != 0
    if other.any():
        ids[other] = _each_distinct(text.filter(other), parse_id, np.int64)
    return ids


def to_hashed_ids(column: pa.Array) -> np.ndarray:
    """int64: the low 63 bits of the 64-bit FNV-1a hash of the UTF-8 text, and -1 where missing.

    A value has one text, its ``usual_spelling``, whatever its type and however it was printed.
    """
    text, indices = _distinct(column, to_text)
    too_long = np.flatnonzero(pc.binary_length(text).to_numpy() > MAX_ID_BYTES).tolist()
    _refuse_values(indices, dict.fromkeys(too_long, f"an id has over {MAX_ID_BYTES:,} bytes"))
    if not pa.types.is_integer(column.type):
        text, reasons = usual_spelling(_trimmed(text))
        _refuse_values(indices, reasons)
    return _hash(text, NO_ID)[indices]


def to_ids_as_first_released(column: pa.Array) -> np.ndarray:
    """As ``to_hashed_ids``, but all that is respelt is the ``.0`` of a whole number."""
    text, indices = _distinct(column, _as_written)
    text = _trimmed(text)
    if pc.any(pc.match_substring(text, ".0")).as_py():
        text = pc.replace_substring_regex(text, r"^(-?[0-9]+)\.0+$", r"\1")
    return _hash(text, MISSING)[indices]


def to_torchrec_ids(column: pa.Array) -> np.ndarray:
    """int64: the whole numbers as they are, a negative int32 as unsigned, and -1 where missing."""
    column = _plain(column)
    if not pa.types.is_integer(column.type):
        text = pc.ascii_trim_whitespace(to_text(column))
        try:
            column = pc.if_else(pc.equal(text, ""), None, text).cast(pa.int64())
        except pa.ArrowInvalid:
            raise ValueError("ids must be whole numbers, as TorchRec's converters write") from None
    ids = column.fill_null(0).to_numpy()
    _refuse((ids < -(2**31)) | (ids >= 2**32), "an id has more than 32 bits")
    missing = column.is_null().to_numpy(zero_copy_only=False)
    return np.where(missing, -1, ids.astype(np.uint32).astype(np.int64))


#: By the name that an export's ``inputs.json`` gives as its ``hash``.
ID_RULES = {
    "criteo": to_criteo_ids,
    "fnv1a-63": to_ids_as_first_released,
    "fnv1a-63-v2": to_hashed_ids,
    "torchrec": to_torchrec_ids,
}


def to_id_lists(
    column: pa.Array,
    separator: str,
    to_ids: Callable[[pa.Array], np.ndarray] = to_hashed_ids,
    last: bool = False,
) -> pa.Array:
    """list<int64> of each list's first or ``last`` ``MAX_SLOTS`` ids, without missing items.

    A lone value is a list of one.
    """
    column = _plain(column)
    if pa.types.is_struct(column.type) or pa.types.is_map(column.type):
        raise ValueError(f"it holds {column.type}, where lists of single values are expected")
    if pa.types.is_nested(column.type):
        sizes = pc.list_value_length(column).fill_null(0).to_numpy()
        _refuse(sizes > MAX_LIST_BYTES // 2, f"a list has over {MAX_LIST_BYTES // 2:,} items")
    else:
        column = (_as_written if to_ids is to_ids_as_first_released else to_text)(column)
        sizes = pc.binary_length(column).to_numpy()
        _refuse(sizes > MAX_LIST_BYTES, f"a list has over {MAX_LIST_BYTES:,} bytes")
    cuts = np.flatnonzero(np.diff(np.cumsum(sizes) // _ITEMS_AT_ONCE)) + 1
    parts = []
    for start, stop in pairwise([0, *cuts.tolist(), len(column)]):
        try:
            parts.append(_id_lists(column[start:stop], separator, to_ids, last))
        except BadValues as bad:
            raise _in_rows(bad, np.arange(start, stop)) from None
    return pa.concat_arrays(parts)


def other_separator(column: pa.Array, separator: str | None) -> str | None:
    """The mark that evidently separates the items of lists in text, if it is another one.

    ``separator`` is ``data.list_separator``. Where it is set, more evidence is needed.
    """
    if not _is_text(column := _plain(column)):
        return None
    text = to_text(column)
    if pc.any(pc.match_substring(text, separator or "|")).as_py():
        return None
    text = pc.ascii_trim_whitespace(pc.unique(text))
    text = text.filter(pc.invert(pc.match_substring_regex(text, f"{LIST_START}|^$")))

    def share(pattern: str) -> float:
        return pc.mean(pc.match_substring_regex(text, pattern)).as_py() or 0

    # A request may hold one row, whose one item is "New York", or "Paris, Texas".
    for mark in ",;^|\t":
        code = f"\\x{ord(mark):02x}"
        if share(rf"\S{code}\S") >= 0.1 or (separator is None and share(code)):
            return mark
    if share(r"^\S*[0-9]\S*( \S*[0-9]\S*)+$") >= 0.1 or (
        separator is None and len(text) >= _MANY_LISTS and share(" ")
    ):
        return "," if share(", ") else " "
    return None


def check_separator(column: pa.Array, separator: str | None) -> None:
    """With the wrong separator, each whole list would pass for one id."""
    if mark := other_separator(column, separator):
        raise ValueError(
            f"the lists hold {mark!r} but never {separator or '|'!r}. Set data.list_separator to "
            'the mark between their items, or give them as lists, such as ["a", "b"]'
        )


def to_slots(lists: pa.Array, slots: int, last: bool = False) -> np.ndarray:
    """The first or ``last`` ids of each list, in order, as int64 [rows, slots], padded with -1."""
    return into_slots(lists.values.to_numpy(), lists.offsets.to_numpy(), slots, last)


def into_slots(values: np.ndarray, offsets: np.ndarray, slots: int, last: bool) -> np.ndarray:
    """As ``to_slots``, for the lists that begin and end at these offsets."""
    starts = np.maximum(offsets[:-1], offsets[1:] - slots) if last else offsets[:-1]
    places = starts[:, None] + np.arange(slots)
    filled = places < offsets[1:, None]
    ids = np.full(places.shape, -1, np.int64)
    ids[filled] = values[places[filled]]
    return ids


def to_text(column: pa.Array) -> pa.Array:
    """Empty where missing. A number or a UUID is written the same whatever its type."""
    column = _plain(column)
    if isinstance(column, pa.ExtensionArray):
        if column.type.extension_name == "arrow.uuid":
            values = ["" if value is None else str(value) for value in column.to_pylist()]
            return pa.array(values, pa.large_string())
        column = column.storage
    if "binary" in str(column.type) and not pa.types.is_nested(column.type):
        return text_of_bytes(column).fill_null("")
    if pa.types.is_decimal(column.type):
        encoded = _as_written(column).dictionary_encode()
        values = [value and plain_number(value) for value in encoded.dictionary.to_pylist()]
        return pa.array(values, pa.large_string()).take(encoded.indices)
    if pa.types.is_duration(column.type):
        column = column.cast(pa.duration("ns"))
    return _as_written(column)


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


def _label_of(text: str) -> int | None:
    word = text.strip().lower().replace("−", "-")
    if word in _NO_NUMBER:
        return _NO_LABEL
    if _NUMBER.fullmatch(number := word.replace(",", ".")):
        return {1.0: 1, 0.0: 0, -1.0: _MINUS_ONE}.get(float(number))
    return _LABEL_WORDS.get(word)


def _parse_label(text: str, advice: str) -> int:
    if (label := _label_of(text)) is None:
        helps = re.fullmatch(r"[-\w., ]+", text)
        raise ValueError(f"the label must be 0 or 1, not {text[:40]!r}{advice if helps else ''}")
    return label


def _label_test(positive: str | Sequence[str], decimal: str) -> Callable[[str], int]:
    """A threshold is a sign, a space and a number."""

    def passes(text: str) -> int:
        sign, limit = str(positive).split()
        number = parse_number(text, decimal)
        return _NO_LABEL if math.isnan(number) else _COMPARISONS[sign](number, float(limit))

    def key(text: str) -> str | float:
        return label_value(text, decimal)

    if isinstance(positive, str):
        return passes
    listed = {*map(key, positive)}
    # Among words, "none" may well be a kind of outcome. Among numbers it is a missing one.
    missing = _NO_NUMBER if all(isinstance(each, float) for each in listed) else NO_ID
    return lambda text: _NO_LABEL if key(text) in missing else key(text) in listed


def _id_lists(
    column: pa.Array, separator: str, to_ids: Callable[[pa.Array], np.ndarray], last: bool
) -> pa.Array:
    if not pa.types.is_nested(column.type):
        parse = parse_list_as_first_released if to_ids is to_ids_as_first_released else parse_list
        if pc.any(pc.match_substring_regex(column, rf"\[|{LIST_START}")).as_py():
            lists = _each_distinct(column, lambda field: parse(field, separator), object)
            column = pa.array(lists, pa.list_(pa.large_string()))
        else:
            column = pc.split_pattern(column, separator)
    edges = np.append(0, np.cumsum(pc.list_value_length(column).fill_null(0).to_numpy()))
    try:
        ids = to_ids(pc.list_flatten(column))
    except BadValues as bad:
        raise _in_rows(bad, np.repeat(np.arange(len(column)), np.diff(edges))) from None
    if not (filled := ids >= 0).all():
        ids, edges = ids[filled], np.append(0, np.cumsum(filled))[edges]
    if (lengths := np.diff(edges)).max(initial=0) > MAX_SLOTS:
        ends = np.repeat(edges[1:] - 1 if last else edges[:-1], lengths)
        ids = ids[np.abs(np.arange(len(ids)) - ends) < MAX_SLOTS]
        edges = np.append(0, np.cumsum(np.minimum(lengths, MAX_SLOTS)))
    return pa.ListArray.from_arrays(edges.astype(np.int32), ids)


def _in_rows(bad: BadValues, owners: np.ndarray) -> BadValues:
    """The same faults by row, given the row of each value."""
    values = np.fromiter(bad.reasons, np.int64)
    rows, first = np.unique(owners[values], return_index=True)
    return BadValues(_Reasons(rows, lambda row: bad.reasons[values[first[rows.searchsorted(row)]]]))


def _as_written(column: pa.Array) -> pa.Array:
    """The text that Arrow prints, but a whole float as an integer."""
    column = _plain(column)
    if pa.types.is_nested(column.type):
        raise ValueError(f"it holds {column.type}, where single values are expected")
    if pa.types.is_floating(column.type):
        values = column.to_numpy(zero_copy_only=False)
        exact = 2.0 ** (np.finfo(values.dtype).nmant + 1)
        _refuse(np.abs(values) >= exact, "a float this large has lost digits; give it as text")
        whole = values == np.floor(values)
        digits = pa.array(np.where(whole, values, 0).astype(np.int64)).cast(pa.string())
        column = pc.if_else(whole, digits, pa.array(values, from_pandas=True).cast(pa.string()))
    return column.cast(pa.large_string()).fill_null("")


def _distinct(column: pa.Array, text_of: Callable[[pa.Array], pa.Array]) -> tuple[pa.Array, Any]:
    """The text of each distinct value, and each row's index among those."""
    column = _plain(column)
    if pa.types.is_integer(column.type):
        encoded = column.dictionary_encode(null_encoding="encode")
        return text_of(encoded.dictionary), encoded.indices.to_numpy()
    encoded = text_of(column).dictionary_encode()
    return encoded.dictionary, encoded.indices.to_numpy()


def _trimmed(text: pa.Array) -> pa.Array:
    if not pc.all(pc.string_is_ascii(text), min_count=0).as_py():
        text = pa.array([*map(normalized, text.to_pylist())], text.type)
    return pc.ascii_trim_whitespace(text)


def _hash(text: pa.Array, missing: Sequence[str]) -> np.ndarray:
    lower = pc.ascii_lower(text)
    text = pc.if_else(pc.is_in(lower, pa.array(["true", "false"])), lower, text)
    ids = (_fnv1a(text) & np.uint64(2**63 - 1)).astype(np.int64)
    ids[pc.is_in(lower, pa.array(missing)).to_numpy(zero_copy_only=False)] = -1
    return ids


def _plain(column: pa.Array) -> pa.Array:
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    return pa.nulls(len(column), pa.string()) if column.null_count == len(column) else column


def _is_text(column: pa.Array) -> bool:
    texts = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary())
    return column.type in texts


def _refuse(wrong: np.ndarray, reason: str) -> None:
    if wrong.any():
        raise BadValues(_Reasons(np.flatnonzero(wrong), lambda row: reason))


def _refuse_values(indices: np.ndarray, reasons: dict[int, str]) -> None:
    """Refuse the rows whose index among the distinct values has a reason."""
    if reasons:
        rows = np.flatnonzero(np.isin(indices, [*reasons]))
        raise BadValues(_Reasons(rows, lambda row: reasons[indices[row]]))


def _each_distinct(text: pa.Array, parse: Callable[[str], Any], dtype: type) -> np.ndarray:
    encoded = text.dictionary_encode()
    values: np.ndarray = np.empty(len(encoded.dictionary), dtype)
    reasons, indices = {}, encoded.indices.to_numpy()
    for index, field in enumerate(encoded.dictionary.to_pylist()):
        try:
            values[index] = parse(field)
        except ValueError as error:
            reasons[index] = str(error)
    _refuse_values(indices, reasons)
    return values[indices]


def _bytes(text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The bytes of a large_string array without nulls, and where each value starts and ends."""
    _, offsets, content = text.buffers()
    edges = np.frombuffer(offsets, np.int64, len(text) + 1, text.offset * 8)
    return np.frombuffer(content or b"", np.uint8)[edges[0] : edges[-1]], edges - edges[0]


def _fnv1a(text: pa.Array) -> np.ndarray:
    """All values advance together, one byte at a time, the longest first."""
    content, edges = _bytes(text)
    order = np.argsort(edges[:-1] - edges[1:], kind="stable")
    starts, lengths = edges[order], np.diff(edges)[order]
    hashes = np.full(len(text), FNV_START, np.uint64)
    unfinished = np.searchsorted(-lengths, -np.arange(lengths.max(initial=0)))
    for place, count in enumerate(unfinished):
        hashes[:count] = (hashes[:count] ^ content[starts[:count] + place]) * np.uint64(FNV_PRIME)
    hashes[order] = hashes.copy()
    return hashes
