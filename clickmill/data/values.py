"""What a field of text means: the one definition of labels, numbers, Criteo ids and lists.

Every export carries a copy of this code, so it imports nothing from the project.
"""

import ast
import json
import math
import re
import unicodedata
import zlib

MISSING = ("", "nan", "null", "\\n")
# As ids these are real values: NA is a country.
_NO_NUMBER = frozenset({*MISSING, "na", "n/a", "#n/a", "<na>", "none"})
_NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")
_HEX_ID = re.compile(r"[0-9a-fA-F]{8}")
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_BRACKETED = re.compile(rf"""\[(?:{_QUOTED}|[^\[\]'"])*\]""")
FLOAT32_MAX = 3.4028234663852886e38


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
