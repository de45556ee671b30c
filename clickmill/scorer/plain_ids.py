"""Ids of a small request's ordinary values, computed in plain Python.

Arrow's kernels cost up to a millisecond for each column, however short it is. These functions give
the same ids for values that need no respelling, and None for any others, which ``id_rules`` then
converts or refuses.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from .spelling import MAY_BE_RESPELT
from .values import normalized
from .vectors import FEWEST_IN_ONE_ID, printed_numbers

FNV_START, FNV_PRIME = 0xCBF29CE484222325, 0x100000001B3
_WORDS = {"nan": "", "null": "", "true": "true", "false": "false"}
_LOWER_UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\n"
_NEEDS_A_LOOK = re.compile(rf"\n(?!{_LOWER_UUID})(?:{MAY_BE_RESPELT})(?=\n)")
_MAY_BE_VECTOR = re.compile(rf"\n{printed_numbers(FEWEST_IN_ONE_ID)}(?=\n)")
#: Text with none of these is not respelt.
_PUNCTUATION = re.compile(r"""[-+.,:'"]""")
_LONGEST_ID = 128
#: Up to so many values are quicker to hash one by one.
_FEW_TEXTS = 12
#: Up to here a whole number is exact in a float of 32 bits.
_EXACT = 2**24


def plain_hashed_ids(values: Sequence[Any]) -> np.ndarray | None:
    """Hash values by either FNV-1a rule. None if any of them may need respelling."""
    if {*map(type, values)} == {int} and min(values) >= 0 and max(values) < 2**64:
        return _fnv_of_short((b"%d " * len(values) % (*values,)).split())
    if (texts := plain_texts(values)) is None:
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
        or (any(mark in lines for mark in " ,;|()[]{}") and _MAY_BE_VECTOR.search(lines))
    ):
        return None
    lowered = lines.lower()
    if any(f"\n{word}\n" in lowered for word in _WORDS):
        lines = "\n".join(_WORDS.get(text.lower(), text) for text in lines.split("\n"))
    return _fnv_of_short(lines.encode().split(b"\n")[1:-1])


def plain_texts(values: Sequence[Any]) -> list[str] | None:
    """Text, whole numbers, booleans and missing values as text."""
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


def plain_hex_ids(values: Sequence[Any]) -> np.ndarray | None:
    """Ids by Criteo's rule. None unless each value is missing or has eight hex digits."""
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
    if (width := max(map(len, encoded), default=0) or 1) > _LONGEST_ID:
        return None
    if len(encoded) <= _FEW_TEXTS:
        return np.array([*map(_fnv, encoded)], np.int64)
    content = np.array(encoded, f"S{width}").view(np.uint8).reshape(len(encoded), width)
    # The zeros after a text's end leave its hash as it is, if they multiply it by 1.
    places = np.ascontiguousarray(content.T, np.uint64)
    factors = np.where(places > 0, np.uint64(FNV_PRIME), np.uint64(1))
    hashes = np.full(len(encoded), FNV_START, np.uint64)
    for byte, factor in zip(places, factors, strict=True):
        hashes ^= byte
        hashes *= factor
    return np.where(places[0] > 0, (hashes & np.uint64(2**63 - 1)).view(np.int64), -1)


def _fnv(text: bytes) -> int:
    found = FNV_START
    for byte in text:
        found = (found ^ byte) * FNV_PRIME & 0x7FFFFFFFFFFFFFFF
    return found if text else -1
