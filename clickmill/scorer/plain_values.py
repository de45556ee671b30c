"""A request's ordinary values, converted all at once. Exports carry a copy of this code.

The reader's functions cost up to a millisecond for each column, however short it is. These give
the same results for values that need no second look, and None for any others, which are then the
reader's to convert or to refuse.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from clickmill.scorer.id_rules import FNV_PRIME, FNV_START
from clickmill.scorer.spelling import MAY_BE_RESPELT
from clickmill.scorer.values import FLOAT32_MAX, normalized

_NUMBER_TYPES = {int, float, type(None)}
_WORDS = {"nan": "", "null": "", "true": "true", "false": "false"}
_LOWER_UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\n"
_NEEDS_A_LOOK = re.compile(rf"\n(?!{_LOWER_UUID})(?:{MAY_BE_RESPELT})(?=\n)")
#: Text with none of these is not respelt.
_PUNCTUATION = re.compile(r"""[-+.,:'"]""")
_LIST_MARKS = re.compile(r"[,;^|\s]")
_LONGEST_ID, _LONGEST_LIST = 128, 2**16
#: Up to here a whole number is exact in a float of 32 bits.
_EXACT = 2**24


def plain_numbers(values: Sequence[Any]) -> np.ndarray | None:
    """As ``to_numbers``."""
    if not _NUMBER_TYPES.issuperset(map(type, values)):
        return None
    try:
        numbers = np.array(values, np.float64)
    except OverflowError:
        return None
    return None if (np.abs(numbers) > FLOAT32_MAX).any() else numbers.astype(np.float32)


def plain_ids(values: Sequence[Any], rule: str) -> np.ndarray | None:
    """As the function of that id rule."""
    if rule == "criteo":
        return _hex_ids(values)
    if rule not in ("fnv1a-63", "fnv1a-63-v2") or (texts := _plain_texts(values)) is None:
        return None
    lines = "\n".join(["", *texts, ""])
    if not lines.isascii():
        lines = normalized(lines)
    unbroken = lines.replace("\n", "")
    if (
        len(lines) - len(unbroken) != len(texts) + 1
        or not unbroken.isprintable()
        or any(mark in lines for mark in ("\\", "\n ", " \n"))
        or (_PUNCTUATION.search(lines) and _NEEDS_A_LOOK.search(lines))
    ):
        return None
    lowered = lines.lower()
    if any(f"\n{word}\n" in lowered for word in _WORDS):
        lines = "\n".join(_WORDS.get(text.lower(), text) for text in lines.split("\n"))
    return _fnv_of_short(lines.encode().split(b"\n")[1:-1])


def plain_lists(values: Sequence[Any], separator: str) -> list[Sequence[Any]] | None:
    """Each row's items, as ``to_id_lists`` would split them."""
    kinds = {*map(type, values)} - {type(None)}
    if kinds <= {list, np.ndarray}:
        if any(isinstance(each, np.ndarray) and each.ndim != 1 for each in values):
            return None
        return [v if type(v) is list else [] if v is None else v.tolist() for v in values]
    if (texts := _plain_texts(values)) is None or bool in kinds:
        return None
    joined = "".join(texts)
    if len(joined) > _LONGEST_LIST or any(bracket in joined for bracket in "[{("):
        return None
    if not any(separator in text for text in texts) and _LIST_MARKS.search(joined):
        return None
    return [text.split(separator) for text in texts]


def _plain_texts(values: Sequence[Any]) -> list[str] | None:
    texts = []
    for value in values:
        kind = type(value)
        if kind is str:
            texts.append(value)
        elif (kind is int and -(2**64) < value < 2**64) or kind is bool:
            texts.append(f"{value}")
        elif value is None or (kind is float and value != value):
            texts.append("")
        elif kind is float and value.is_integer() and abs(value) < _EXACT:
            texts.append(str(int(value)))
        else:
            return None
    return texts


def _hex_ids(values: Sequence[Any]) -> np.ndarray | None:
    if (kinds := {*map(type, values)}) - {str, float, type(None)}:
        return None
    if float in kinds:
        values = [value if value == value else None for value in values]
    texts = ["" if value is None else value for value in values]
    try:
        lengths = np.fromiter(map(len, texts), np.int64, len(texts))
        found = np.frombuffer(bytes.fromhex("".join(texts)), ">u4")
    except (TypeError, ValueError):
        return None
    present = lengths == 8
    if not len(found) == np.count_nonzero(present) == np.count_nonzero(lengths):
        return None
    ids = np.full(len(texts), -1, np.int64)
    ids[present] = found
    return ids


def _fnv_of_short(encoded: list[bytes]) -> np.ndarray | None:
    lengths = np.fromiter(map(len, encoded), np.int64, len(encoded))
    if (width := lengths.max(initial=1)) > _LONGEST_ID:
        return None
    content = np.array(encoded, f"S{width}").view(np.uint8).reshape(len(encoded), width)
    # The zeros after a text's end leave its hash as it is, if they multiply it by 1.
    places = np.ascontiguousarray(content.T, np.uint64)
    factors = np.where(places > 0, np.uint64(FNV_PRIME), np.uint64(1))
    hashes = np.full(len(encoded), FNV_START, np.uint64)
    for byte, factor in zip(places, factors, strict=True):
        hashes ^= byte
        hashes *= factor
    return np.where(lengths > 0, (hashes & np.uint64(2**63 - 1)).view(np.int64), -1)
