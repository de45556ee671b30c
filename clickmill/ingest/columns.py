"""Text and Arrow columns of any type as raw values: labels, dense values, ids and lists of ids.

Reading and serving both go through here. Every export carries a copy of this code, so it needs
only numpy and pyarrow.
"""

import ast
import json
import math
import re
import unicodedata
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

MISSING = ("", "nan", "null", "\\n")
# As ids these are real values: NA is a country.
_NO_NUMBER = frozenset({*MISSING, "na", "n/a", "#n/a", "<na>", "none"})
_NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")
_HEX_ID = re.compile(r"[0-9a-fA-F]{8}")
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_BRACKETED = re.compile(rf"""\[(?:{_QUOTED}|[^\[\]'"])*\]""")
FLOAT32_MAX = 3.4028234663852886e38

_FNV_START, _FNV_PRIME = 0xCBF29CE484222325, 0x100000001B3
_NIBBLES = np.array(
    [int(chr(byte), 16) if byte in b"0123456789abcdefABCDEF" else 255 for byte in range(256)],
    np.uint8,
)


def parse_label(text: str, required: bool) -> int:
    """-1 where the label is missing."""
    word = text.strip().lower()
    if word in _NO_NUMBER and not required:
        return -1
    if not re.fullmatch(r"[01]([.,]0*)?(e[+-]?0+)?|true|false", word):
        raise ValueError(f"the label must be 0 or 1, not {text[:40]!r}")
    return int(word[0] in "1t")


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


def parse_list(text: str, separator: str) -> list[str]:
    """The items of ``a|b``, or of a list in brackets as JSON, Python, NumPy or Spark print it."""
    text = text.strip()
    if not _BRACKETED.fullmatch(text):
        return text.split(separator)
    try:
        items = json.loads(text, parse_int=str, parse_float=str)
        return [str(item) for item in items if item is not None]
    except ValueError:
        bare = r"[^,\s][^,]*" if "," in text else r"\S+"
        words = re.findall(f"{_QUOTED}|{bare}", text[1:-1])
    try:
        return [ast.literal_eval(w) if w[0] in "'\"" else w for w in words if w != "None"]
    except SyntaxError:
        raise ValueError(f"{text[:40]!r} is not a list") from None


class BadValues(ValueError):
    """Some rows are wrong. A plain ValueError means that the whole column is."""

    def __init__(self, reasons: dict[int, str]) -> None:
        super().__init__(reasons[min(reasons)])
        self.reasons = reasons


def to_labels(column: pa.Array, required: bool) -> np.ndarray:
    """int8, and -1 where missing."""
    return _each_distinct(to_text(column), lambda field: parse_label(field, required), np.int8)


def to_numbers(column: pa.Array, decimal: str = ".") -> np.ndarray:
    """float32, and NaN where missing."""
    column = _plain(column)
    if pa.types.is_temporal(column.type):
        raise ValueError(f"{column.type} is not a number; convert it to one")
    if _is_text(column):
        text = to_text(column)
        try:
            filled = pc.if_else(pc.equal(text, ""), None, text)
            values = filled.cast(pa.float64()).to_numpy(zero_copy_only=False)
            usable = np.count_nonzero(np.abs(values) <= FLOAT32_MAX)
            if decimal == "." and usable + filled.null_count == len(text):
                return values.astype(np.float32)
        except pa.ArrowInvalid:
            pass
        return _each_distinct(text, lambda field: parse_number(field, decimal), np.float32)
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
    text = to_text(column)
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

    The text is in NFKC and trimmed, a whole number has no ``.0``, and booleans are lower case.
    """
    encoded = to_text(column).dictionary_encode()
    text = encoded.dictionary
    if not pc.all(pc.string_is_ascii(text), min_count=0).as_py():
        text = pa.array([*map(normalized, text.to_pylist())], text.type)
    text = pc.ascii_trim_whitespace(text)
    if pc.any(pc.match_substring(text, ".0")).as_py():
        text = pc.replace_substring_regex(text, r"^(-?[0-9]+)\.0+$", r"\1")
    lower = pc.ascii_lower(text)
    text = pc.if_else(pc.is_in(lower, pa.array(["true", "false"])), lower, text)
    ids = (_fnv1a(text) & np.uint64(2**63 - 1)).astype(np.int64)
    ids[pc.is_in(lower, pa.array(MISSING)).to_numpy(zero_copy_only=False)] = -1
    return ids[encoded.indices.to_numpy()]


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
ID_RULES = {"criteo": to_criteo_ids, "fnv1a-63": to_hashed_ids, "torchrec": to_torchrec_ids}


def to_id_lists(
    column: pa.Array, separator: str, to_ids: Callable[[pa.Array], np.ndarray] = to_hashed_ids
) -> pa.Array:
    """list<int64> of ids, without missing items. A lone value is a list of one."""
    column = _plain(column)
    if not pa.types.is_nested(column.type):
        text = to_text(column)
        if pc.any(pc.match_substring(text, "[")).as_py():
            lists = _each_distinct(text, lambda field: parse_list(field, separator), object)
            column = pa.array(lists, pa.list_(pa.large_string()))
        else:
            column = pc.split_pattern(text, separator)
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    owners = np.repeat(np.arange(len(column)), lengths)
    try:
        ids = to_ids(pc.list_flatten(column))
    except BadValues as bad:
        raise BadValues({int(owners[item]): why for item, why in bad.reasons.items()}) from None
    ends = np.cumsum(np.bincount(owners[ids >= 0], minlength=len(column)))
    return pa.ListArray.from_arrays(np.append(0, ends).astype(np.int32), ids[ids >= 0])


def to_slots(lists: pa.Array, slots: int) -> np.ndarray:
    """The first ids of each list as int64 [rows, slots], padded with -1."""
    offsets = lists.offsets.to_numpy()
    places = offsets[:-1, None] + np.arange(slots)
    filled = places < offsets[1:, None]
    ids = np.full(places.shape, -1, np.int64)
    ids[filled] = lists.values.to_numpy()[places[filled]]
    return ids


def to_text(column: pa.Array) -> pa.Array:
    """Empty where missing. A whole number is written the same whatever its type."""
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
        raise BadValues(dict.fromkeys(np.flatnonzero(wrong).tolist(), reason))


def _each_distinct(text: pa.Array, parse: Callable[[str], Any], dtype: type) -> np.ndarray:
    encoded = text.dictionary_encode()
    values: np.ndarray = np.empty(len(encoded.dictionary), dtype)
    reasons, indices = {}, encoded.indices.to_numpy()
    for index, field in enumerate(encoded.dictionary.to_pylist()):
        try:
            values[index] = parse(field)
        except ValueError as error:
            reasons[index] = str(error)
    if reasons:
        rows = np.flatnonzero(np.isin(indices, [*reasons]))
        raise BadValues({int(row): reasons[indices[row]] for row in rows})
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
    hashes = np.full(len(text), _FNV_START, np.uint64)
    unfinished = np.searchsorted(-lengths, -np.arange(lengths.max(initial=0)))
    for place, count in enumerate(unfinished):
        hashes[:count] = (hashes[:count] ^ content[starts[:count] + place]) * np.uint64(_FNV_PRIME)
    hashes[order] = hashes.copy()
    return hashes
