"""Marks between thousands in delimited text: reading them, and refusing an ambiguous ``1.234``."""

import pyarrow as pa
import pyarrow.compute as pc

from clickmill.config.file_form import FileForm
from clickmill.scorer.values import grouped_number

#: In a column of unknown role, so many of the values must be numbers.
_NUMERIC_SHARE = 0.9
#: So many different values of a kind are no accident.
_SEVERAL = 3
#: By mark, the settings under which it stands between thousands, and those for decimals.
_SETTINGS = {
    ".": (
        'data.decimal = "," and data.thousands = "."',
        'data.decimal = "." and data.thousands = "none"',
    ),
    ",": ('data.thousands = ","', 'data.decimal = ","'),
}


def known_mark(config: FileForm, separator: str) -> str:
    """The mark between thousands that the settings give, or an empty string."""
    if config.thousands == "auto":
        return "." if (config.decimal, separator) == (",", ";") else ""
    return "" if config.thousands == "none" else config.thousands


def doubtful_marks(opening: pa.Array, config: FileForm, separator: str, is_sample: bool) -> str:
    """The marks that may stand between thousands, in a column that begins with these values.

    Spreadsheets write semicolons where a comma marks decimals, and there a point marks thousands.
    A value such as 0.125 or 1.5 shows that the mark stands before decimals.
    """
    if config.thousands != "auto" or known_mark(config, separator):
        return ""
    values = pc.unique(opening)
    if config.decimal == "," or separator == ";":
        marks = "."
    else:
        marks = "" if is_sample and config.list_separator else ","
        # What prints the fraction 1.234 and never 1.23 would print 999 as 999.000.
        if all(
            _matches(values, n).true_count >= _SEVERAL for n in ("[0-9]{1,3}", grouped_number("."))
        ):
            marks += "."
    return "".join(mark for mark in marks if not _has_plain_fraction(values, mark))


def is_numeric(column: pa.ChunkedArray, mark: str) -> bool:
    """Whether a column of unknown role holds numbers, and not addresses or lists of ids."""
    column = column.filter(pc.match_substring_regex(column, "[0-9]")).combine_chunks()
    numbers = _matches(column, rf"[0-9]+(?:[^0-9{mark}][0-9]+)?|{grouped_number(mark)}").true_count
    lists = _matches(column, r"[0-9]{3}(?:,[0-9]{3})*").true_count
    return numbers >= _NUMERIC_SHARE * len(column) and lists < len(column)


def without_marks(column: pa.Array, mark: str) -> pa.Array:
    """A text column with the mark taken out of each number that has it between thousands."""
    plain = pc.replace_substring(column, mark, "")
    return pc.if_else(_matches(column, grouped_number(mark)), plain, column)


def refuse_marks(column: pa.Array, mark: str) -> None:
    """Refuse a column with a number in which the mark may stand between thousands."""
    if len(found := column.filter(_matches(column, grouped_number(mark)))):
        value, (grouped, fraction) = found[0].as_py()[:40], _SETTINGS[mark]
        if value.count(".") + value.count(",") > 1:
            raise ValueError(f"{value!r} has {mark!r} between thousands. Set {grouped}")
        raise ValueError(
            f"{value!r} is ambiguous. If it is {value.replace(mark, '')}, set {grouped}; if it is "
            f"a fraction, set {fraction}"
        )


def _has_plain_fraction(values: pa.Array, mark: str) -> bool:
    fractions = values.filter(_matches(values, rf"[0-9]*[{mark}][0-9]+(?:[eE][+-]?[0-9]+)?"))
    return _matches(fractions, grouped_number(mark)).false_count > 0


def _matches(column: pa.Array, number: str) -> pa.Array:
    return pc.match_substring_regex(column, rf"^\s*[-+−]?(?:{number})\s*$")
