"""The id rules, each of which turns a value into a non-negative 64-bit id."""

import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .plain_ids import FNV_PRIME, FNV_START, plain_hashed_ids, plain_hex_ids
from .spelling import usual_spelling
from .values import (
    MAX_ID_BYTES,
    MISSING,
    NO_ID,
    as_written,
    decoded,
    each_distinct,
    is_text,
    normalized,
    refuse_rows,
    refuse_values,
    to_text,
)
from .vectors import FLOATS_ARE_NO_IDS, are_printed_floats

_HEX_ID = re.compile(r"[0-9a-fA-F]{8}")
#: The value of each byte that is a hex digit, and 255 for any other.
_NIBBLES = np.full(256, 255, np.uint8)
_NIBBLES[[*b"0123456789abcdefABCDEF"]] = [*range(16), *range(10, 16)]


def parse_id(text: str) -> int:
    """The value of eight hex digits, the CRC-32 of any other UTF-8 text, or -1 where missing."""
    text = normalized(text).strip()
    if _HEX_ID.fullmatch(text):
        return int(text, 16)
    return -1 if text.lower() in MISSING else zlib.crc32(text.encode())


def to_criteo_ids(column: pa.Array) -> np.ndarray:
    """The int64 ids that ``parse_id`` gives, for a whole column."""
    column = decoded(column)
    if column.type == pa.uint32():  # as shards hold them
        return column.cast(pa.int64()).fill_null(-1).to_numpy()
    if not is_text(column):
        # An id such as 00123456 or 1e345678 that was read as a number cannot be recovered.
        raise ValueError(f"ids must be text, not {column.type}; read the column as strings")
    text = as_written(column)
    lengths = pc.binary_length(text).to_numpy()
    ids, eight = np.full(len(text), -1, np.int64), lengths == 8
    nibbles = _NIBBLES[_bytes(text.filter(eight))[0]]
    ids[eight] = (nibbles[0::2] << 4 | nibbles[1::2]).view(">u4")
    other = (lengths > 0) & ~eight
    other[eight] = nibbles.view(np.uint64) & np.uint64(0xF0F0F0F0F0F0F0F0) != 0
    if other.any():
        ids[other] = each_distinct(text.filter(other), parse_id, np.int64)
    return ids


def to_hashed_ids(column: pa.Array) -> np.ndarray:
    """int64: the low 63 bits of the 64-bit FNV-1a hash of the UTF-8 text, and -1 where missing.

    A value has one text, its ``usual_spelling``, whatever its type and however it was printed.
    """
    text, indices = _distinct(column, to_text)
    too_long = np.flatnonzero(pc.binary_length(text).to_numpy() > MAX_ID_BYTES).tolist()
    refuse_values(indices, dict.fromkeys(too_long, f"an id has over {MAX_ID_BYTES:,} bytes"))
    if not pa.types.is_integer(column.type):
        text, reasons = usual_spelling(_trimmed(text))
        vectors = np.flatnonzero(are_printed_floats(text, None)).tolist()
        refuse_values(indices, reasons | dict.fromkeys(vectors, FLOATS_ARE_NO_IDS))
    return _hash(text, NO_ID)[indices]


def to_verbatim_ids(column: pa.Array) -> np.ndarray:
    """The FNV-1a hash of each value as it is written, but for the ``.0`` of a whole number."""
    text, indices = _distinct(column, as_written)
    text = _trimmed(text)
    if pc.any(pc.match_substring(text, ".0")).as_py():
        text = pc.replace_substring_regex(text, r"^(-?[0-9]+)\.0+$", r"\1")
    return _hash(text, MISSING)[indices]


def to_torchrec_ids(column: pa.Array) -> np.ndarray:
    """int64: the whole numbers as they are, a negative int32 as unsigned, and -1 where missing."""
    column = decoded(column)
    if not pa.types.is_integer(column.type):
        text = pc.ascii_trim_whitespace(to_text(column))
        try:
            column = pc.if_else(pc.equal(text, ""), None, text).cast(pa.int64())
        except pa.ArrowInvalid:
            raise ValueError("ids must be whole numbers, as TorchRec's converters write") from None
    ids = column.fill_null(0).to_numpy()
    refuse_rows((ids < -(2**31)) | (ids >= 2**32), "an id has more than 32 bits")
    missing = column.is_null().to_numpy(zero_copy_only=False)
    return np.where(missing, -1, ids.astype(np.uint32).astype(np.int64))


@dataclass(frozen=True)
class IdRule:
    """A way to turn values into ids. Models depend on it, so any change needs a new name."""

    #: For ``inputs.json``, where callers that compute ids themselves read it.
    description: str
    to_ids: Callable[[pa.Array], np.ndarray]
    plain_ids: Callable[[Sequence[Any]], np.ndarray | None]
    stored_type: type = np.int64
    #: A made-up raw value for ``examples.json``, given a known id and the number of its slot.
    example: Callable[[int, int], Any] = lambda known, slot: f"example {slot}"
    #: Raw values on which other implementations of the rule most often go wrong.
    tricky: tuple[Any, ...] = ("7", "7.0", "True", "Cafe\u0301", "fffffffe", "00123456")
    #: Whether values and lists are taken as they are written, and not in their usual spelling.
    verbatim: bool = False


_FNV = "the low 63 bits of the 64-bit FNV-1a hash of the UTF-8 text in NFKC, trimmed"
#: By the name that a schema stores, and that ``inputs.json`` gives as its ``hash``.
ID_RULES = {
    "criteo": IdRule(
        "the value of eight hex digits; otherwise the CRC-32 of the UTF-8 text in NFKC",
        to_criteo_ids,
        plain_hex_ids,
        stored_type=np.uint32,
        example=lambda known, slot: f"{known:08x}",
    ),
    "fnv1a-63": IdRule(
        f"{_FNV}, with 7.0 written as 7, and true and false in lower case",
        to_verbatim_ids,
        plain_hashed_ids,
        verbatim=True,
    ),
    "fnv1a-63-v2": IdRule(
        f"{_FNV}; a number has no exponent and no zeros at the end of its fraction, a UUID, true "
        "and false are in lower case, and a time is in UTC as 2030-02-01 06:30:00, or at midnight "
        "as its date",
        to_hashed_ids,
        plain_hashed_ids,
    ),
    "torchrec": IdRule(
        "not from raw text: the number in TorchRec's file of ids, a negative int32 plus 2**32",
        to_torchrec_ids,
        lambda values: None,
        stored_type=np.uint32,
        example=lambda known, slot: slot + 2,
        tricky=(-2,),
    ),
}
DEFAULT_RULE = ID_RULES["fnv1a-63-v2"]


def _distinct(column: pa.Array, text_of: Callable[[pa.Array], pa.Array]) -> tuple[pa.Array, Any]:
    """The text of each distinct value, and each row's index among those."""
    column = decoded(column)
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


def _bytes(text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The bytes of a large_string array without nulls, and where each value starts and ends."""
    _, offsets, content = text.buffers()
    edges = np.frombuffer(offsets, np.int64, len(text) + 1, text.offset * 8)
    return np.frombuffer(content or b"", np.uint8)[edges[0] : edges[-1]], edges - edges[0]


def _fnv1a(text: pa.Array) -> np.ndarray:
    """Each value's 64-bit hash. All advance together, one byte at a time, the longest first."""
    content, edges = _bytes(text)
    order = np.argsort(edges[:-1] - edges[1:], kind="stable")
    starts, lengths = edges[order], np.diff(edges)[order]
    hashes = np.full(len(text), FNV_START, np.uint64)
    unfinished = np.searchsorted(-lengths, -np.arange(lengths.max(initial=0)))
    for place, count in enumerate(unfinished):
        hashes[:count] = (hashes[:count] ^ content[starts[:count] + place]) * np.uint64(FNV_PRIME)
    hashes[order] = hashes.copy()
    return hashes
