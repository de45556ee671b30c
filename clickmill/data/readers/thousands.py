"""Marks between thousands in delimited text: reading them, and refusing an ambiguous ``1.234``."""

import pyarrow as pa
import pyarrow.compute as pc

from clickmill.config.file_form import FileForm

#: In a column of unknown role, so many of the values must be numbers.
_NUMERIC_SHARE = 0.9
_ADVICE = {
    ".": 'Set data.decimal = "," and data.thousands = "." for the first, or data.decimal = "." and '
    'data.thousands = "none" for the second',
    ",": 'Set data.thousands = "," for the first, or data.decimal = "," for the second',
}


def known_mark(config: FileForm, separator: str) -> str:
    """The mark between thousands that the settings give, or an empty string."""
    if config.thousands == "auto":
        return "." if (config.decimal, separator) == (",", ";") else ""
    return "" if config.thousands == "none" else config.thousands


def doubtful_mark(config: FileForm, separator: str, is_sample: bool) -> str:
    """The mark that could stand between thousands or before decimals, or an empty string.

    Spreadsheets write semicolons where a comma marks decimals, and there a point marks thousands.
    """
    if config.thousands != "auto" or known_mark(config, separator):
        return ""
    if config.decimal == "," or separator == ";":
        return "."
    return "" if is_sample and config.list_separator else ","


def shows_decimals(column: pa.Array, mark: str) -> bool:
    """Whether a value such as 0.125 or 1.5 shows that the mark stands before decimals."""
    fractions = column.filter(_matches(column, rf"[0-9]*[{mark}][0-9]+(?:[eE][+-]?[0-9]+)?"))
    return _matches(fractions, _grouped(mark)).false_count > 0


def is_numeric(column: pa.Array, mark: str) -> bool:
    """Whether a column of unknown role holds numbers, and not addresses or lists of ids."""
    column = column.filter(pc.match_substring_regex(column, "[0-9]"))
    numbers = _matches(column, rf"[0-9]+(?:[^0-9{mark}][0-9]+)?|{_grouped(mark)}").true_count
    lists = _matches(column, r"[0-9]{3}(?:,[0-9]{3})*").true_count
    return numbers >= _NUMERIC_SHARE * len(column) and lists < len(column)


def without_marks(column: pa.Array, mark: str) -> pa.Array:
    """A text column with the mark taken out of each number that has it between thousands."""
    plain = pc.replace_substring(column, mark, "")
    return pc.if_else(_matches(column, _grouped(mark)), plain, column)


def refuse_marks(column: pa.Array, mark: str) -> None:
    """Refuse a column with a number in which the mark may stand between thousands."""
    if len(found := column.filter(_matches(column, _grouped(mark)))):
        raise ValueError(
            f"{found[0].as_py()[:40]!r} is ambiguous: {mark!r} may stand between thousands, or "
            f"before decimals. {_ADVICE[mark]}"
        )


def _grouped(mark: str) -> str:
    decimal = "," if mark == "." else "."
    return rf"[1-9][0-9]{{0,2}}(?:[{mark}][0-9]{{3}})+(?:[{decimal}][0-9]+)?"


def _matches(column: pa.Array, number: str) -> pa.Array:
    return pc.match_substring_regex(column, rf"^\s*[-+−]?(?:{number})\s*$")
