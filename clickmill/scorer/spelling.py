"""How databases and libraries print a value or a list, and the one spelling that is hashed.

Models depend on these results: another one for any value needs an id rule with a new name.
"""

import ast
import csv
import json
import re
import uuid
from collections.abc import Mapping
from datetime import datetime, timedelta
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .vectors import FLOATS_ARE_NO_IDS, are_floats

# A point or a sign tells an exponent from hex digits, such as 12e45678.
_EXPONENT = r"-?(?:0|[1-9][0-9]*)(?:[.,][0-9]*[eE][+-]?|[eE][+-])[0-9]{1,3}"
_LONG_WHOLE = r"-?[1-9][0-9]{15,300}\.0+"
_MOMENT = (
    r"([0-9]{4}-[0-9]{2}-[0-9]{2}[T ][0-9]{2}:[0-9]{2}(?::[0-9]{2})?)(\.[0-9]+)?"
    r" ?(?:Z|UTC|([+-])([0-9]{2}):?([0-9]{2})?)?"
)
_UUID = r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_PRINTED_BYTES = rf"\\x(?:[0-9a-fA-F]{{2}})+|b(?:{_QUOTED})"
_BY_HAND = rf"{_EXPONENT}|{_LONG_WHOLE}|{_MOMENT}|{_PRINTED_BYTES}"
#: ``usual_spelling`` leaves any other text as it is.
MAY_BE_RESPELT = rf"{_BY_HAND}|{_UUID}|[-0-9:]+\.[0-9]*0"
_ZEROS_AT_END = (
    (r"^-0\.0+$", "0"),
    (r"^(-?[0-9]+|[0-9]{2}:[0-9]{2}:[0-9]{2})\.0+$", r"\1"),
    (r"^((?:-?(?:0|[1-9][0-9]*)|[0-9]{2}:[0-9]{2}:[0-9]{2})\.[0-9]*[1-9])0+$", r"\1"),
)
_CONTROLS = r"[\x00-\x08\x0e-\x1f\x7f]"
#: R prints a round number as 1.2e+07. A spreadsheet's exponents begin at this one, and round.
_SPREADSHEET_EXPONENT = 11
#: Floats are printed with up to six decimals. More are the scale of an exact decimal type.
_DECIMAL_SCALE = "0" * 7

_BRACKETED = re.compile(rf"""\[(?:{_QUOTED}|[^\[\]'"])*\]""")
_LITERAL = rf"b?(?:{_QUOTED})"
_WRAPPED = rf"""(?:np\.\w+|Decimal|UUID|Timestamp)\((?:{_LITERAL}|[^(),'"]*)(?:,[^()]*)?\)"""
_NUMPY_WORD = re.compile(rf"{_WRAPPED}|{_LITERAL}|-?[0-9][0-9.eE+-]*|True|False|None|nan|\.\.\.")
#: How NumPy, Spark and Polars mark the items that they left out.
_ELLIPSIS = re.compile(rf"\.\.\.(?: [0-9]+ more fields?)?|…(?: (?:{_QUOTED}|\S+))?")
#: A null in a list, as Python, pandas and Snowflake print it.
_NO_ITEM = ("None", "<NA>", "NaT", "undefined")
_COMMA_ITEM = re.compile(rf"(?:{_WRAPPED}|{_LITERAL})(?=\s*(?:,|\Z))|[^,\s][^,]*")
_ENCLOSED = re.compile(
    r"\[(.*)\]|array\(\[(.*)\](?:,[^\[\]]*)?\)|\(((?:['\"]|np\.|-?[0-9.]+,).*)\)"
    r"|\{('.*'|np\..*)\}|(?:WrappedArray|ArraySeq)\((.*)\)|(?:set)?\(()\)",
    re.DOTALL,
)
_POSTGRES = re.compile(r"(?:\[-?[0-9]+:-?[0-9]+\]=)?\{(.*)\}", re.DOTALL)
#: How text begins that may be a printed list.
LIST_START = r"^\s*(?:[\[{(]|(?:array|set|WrappedArray|ArraySeq)\()"


def usual_spelling(text: pa.Array) -> tuple[pa.Array, dict[int, str]]:
    """Trimmed values in the spelling that is hashed, and why some of them cannot be ids."""
    if not pc.any(_matches(text, MAY_BE_RESPELT)).as_py():
        return text, {}
    places = np.flatnonzero((chosen := _matches(text, _BY_HAND)).to_numpy(zero_copy_only=False))
    values = dict(zip(places.tolist(), text.filter(chosen).to_pylist(), strict=True))
    numbers = {n: v for n, v in values.items() if re.fullmatch(f"{_EXPONENT}|{_LONG_WHOLE}", v)}
    usual = [plain_number(v) if n in numbers else _moment_or_bytes(v) for n, v in values.items()]
    text = pc.replace_with_mask(text, chosen, pa.array(usual, text.type))
    for pattern, kept in _ZEROS_AT_END:
        text = pc.replace_substring_regex(text, pattern, kept)
    advice = "has lost digits on its way through a float; export ids as integers or text"
    wrong = {n: f"{v[:40]} {advice}" for n, v in numbers.items() if _has_lost_digits(v)}
    return pc.if_else(_matches(text, _UUID), pc.ascii_lower(text), text), wrong


def is_rounded(text: str, enough: int | None = None) -> bool:
    """Whether a number's exponent hides digits that it had, or some of its first ``enough``.

    Spreadsheets and C print 8.32429E+07 for a hundred numbers. Java prints 8.32429E7, without the
    sign, and only for 83242900.
    """
    number = Decimal(text.replace(",", "."))
    shown, needed = len(number.as_tuple().digits), number.adjusted() + 1
    if "+" not in text or not number or (shown <= 2 and needed <= _SPREADSHEET_EXPONENT):
        return False
    return shown < min(needed, enough or needed)


def plain_number(text: str) -> str:
    """A number with no exponent, and no zeros at the end of its fraction."""
    number = Decimal(text.replace(",", "."))
    digits = format(number, "f") if number else "0"
    return digits.rstrip("0").rstrip(".") if "." in digits else digits


def text_of_bytes(column: pa.Array) -> pa.Array:
    """Bytes as the text that they spell; else 16 of them as a UUID, and others in hex."""
    try:
        text = column.cast(pa.large_string())
        if not pc.any(pc.match_substring_regex(text, _CONTROLS)).as_py():
            return text
    except pa.ArrowInvalid:
        pass
    return pa.array([_spell_bytes(value or b"") for value in column.to_pylist()], pa.large_string())


def text_of_value(value: object, may_be_list: bool) -> str:
    """A value of Python or JSON, as a cell of a text file would hold it."""
    if isinstance(value, Mapping):
        raise ValueError("it holds an object, where a value or a list is expected")
    if isinstance(value, list | tuple | np.ndarray):
        if not may_be_list:
            raise ValueError("it holds a list, where a single value is expected")
        if are_floats(value):
            raise ValueError(FLOATS_ARE_NO_IDS)
        return json.dumps([text_of_value(item, False) for item in value])
    if isinstance(value, bytes):
        return _spell_bytes(value)
    # Python's 1.7e+18 would look rounded.
    text = f"{value:.1f}" if type(value) is float and abs(value) >= 1e16 else str(value)
    return "" if text in ("None", "<NA>", "NaT") and not isinstance(value, str) else text


def json_number(text: str) -> str:
    """A JSON number as text. 1e5 gets its exponent's sign, or it would pass for hex digits."""
    return re.sub("(?<=[eE])(?=[0-9])", "+", text) if "." not in text else text


def parse_list(text: str, separator: str) -> list[str]:
    """The items of ``a|b``, or of a list as JSON, Python, NumPy, Spark or PostgreSQL print it."""
    text = text.strip()
    try:
        if found := _ENCLOSED.fullmatch(text):
            items = _enclosed_items(found[found.lastindex or 0], separator)
        elif found := _POSTGRES.fullmatch(text):
            items = _postgres_items(found[1])
        elif re.match(r"""[\[{](['"]|np\.|[0-9]+,)|array\(\[""", text):
            items = None
        else:
            return text.split(separator)
    except (SyntaxError, RecursionError, csv.Error):
        items = None
    if items is not None:
        return items
    if separator in text and not re.match(r"""[\[{(]['"\[{]""", text) and separator != ",":
        return text.split(separator)  # Such as [new]|[hot].
    raise ValueError(f"{text[:40]!r} is not a whole list of single values")


def parse_bracketed_list(text: str, separator: str) -> list[str]:
    """The items of ``a|b``, or of a list in square brackets, as a verbatim id rule reads them."""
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


def _matches(text: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(text, f"^(?:{pattern})$")


def _has_lost_digits(text: str) -> bool:
    """Whether a number was rounded, by a float or by whatever printed it."""
    number = Decimal(text.replace(",", "."))
    if number.copy_abs() < 2**53:
        return is_rounded(text)
    if text.endswith(_DECIMAL_SCALE) and text.partition(".")[2].startswith(_DECIMAL_SCALE):
        return False
    is_short = len(number.as_tuple().digits) <= number.adjusted()
    return is_short or number in (Decimal(float(number)), Decimal(repr(float(number))))


def _moment_or_bytes(text: str) -> str:
    """Printed bytes as text, or a time in UTC, midnight as its date. Other text is unchanged."""
    try:
        if found := re.fullmatch(_MOMENT, text):
            clock, fraction, sign, hours, minutes = found.groups("0")
            offset = timedelta(hours=int(hours), minutes=int(minutes))
            moment = datetime.fromisoformat(clock) + (offset if sign == "-" else -offset)
            return f"{moment}{fraction.rstrip('0').rstrip('.')}".removesuffix(" 00:00:00")
        return _spell_bytes(ast.literal_eval(text) if text[0] == "b" else bytes.fromhex(text[2:]))
    except (ValueError, OverflowError, SyntaxError):
        return text


def _spell_bytes(value: bytes) -> str:
    text = value.decode(errors="surrogateescape")
    if not re.search(f"{_CONTROLS}|[\udc80-\udcff]", text):
        return text
    return str(uuid.UUID(bytes=value)) if len(value) == 16 else value.hex()


def _enclosed_items(inner: str, separator: str) -> list[str] | None:
    """The items between a list's brackets, or None if they are not all single values."""
    try:
        values = json.loads(f"[{inner}]", parse_int=str, parse_float=json_number)
    except json.JSONDecodeError:
        pass
    else:
        return [each if type(each) is str else text_of_value(each, False) for each in values]
    words = re.findall(rf"{_WRAPPED}|{_LITERAL}|\S+", inner)
    if not all(map(_NUMPY_WORD.fullmatch, words)):
        words = [word.rstrip() for word in _COMMA_ITEM.findall(inner)]
    if any(map(_ELLIPSIS.fullmatch, words)):
        raise ValueError("the list was shortened with '...' when it was printed; export it as JSON")
    items = []
    for word in words:
        if re.fullmatch(_WRAPPED, word):
            word = re.findall(f"{_LITERAL}|[^,)]*", word.partition("(")[2])[0]
        if re.fullmatch(_LITERAL, word):
            items.append(text_of_value(ast.literal_eval(word), False))
        elif re.search(r"^(\w+\.\w+\(|\{)|[\[\]]", word):
            return None
        elif word not in _NO_ITEM:
            word = re.sub(r"^np\.(True|False)_$|^(-?[0-9]+)\.$", r"\1\2", word)
            items += word.split(separator) if len(words) == 1 else [word]
    return items


def _postgres_items(inner: str) -> list[str] | None:
    bare = re.sub(r'"(?:[^"\\]|\\.)*"', "\0", inner, flags=re.DOTALL)
    if re.search(r'[{}"]|\0\s*[^,\s]', bare):
        return None
    return next(csv.reader([inner], escapechar="\\", doublequote=False, skipinitialspace=True))
