"""What a field of text means: the one definition of raw numbers and ids.

Every export carries a copy of this code, so it imports nothing from the project.
"""

import math
import re
import zlib

_MISSING = frozenset({"", "nan", "null", "\\n"})
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_HEX_ID = re.compile(r"[0-9a-fA-F]{8}")
FLOAT32_MAX = 3.4028234663852886e38


def parse_number(text: str) -> float:
    """NaN where the value is missing."""
    text = text.strip()
    if text.lower() in _MISSING:
        return math.nan
    if not _NUMBER.fullmatch(text):
        raise ValueError(f"{text[:40]!r} is not a number")
    if abs(float(text)) > FLOAT32_MAX:
        raise ValueError(f"{text[:40]} is too large for float32")
    return float(text)


def parse_id(text: str) -> int:
    """The value of eight hex digits, the CRC-32 of any other UTF-8 text, or -1 where missing."""
    text = text.strip()
    if _HEX_ID.fullmatch(text):
        return int(text, 16)
    return -1 if text.lower() in _MISSING else zlib.crc32(text.encode())
