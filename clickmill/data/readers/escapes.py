"""Backslash escapes in delimited text, as ClickHouse, PostgreSQL, MySQL and Hive write them."""

import re

import pyarrow as pa
import pyarrow.compute as pc

#: With escapes, text that has one of these between its fields has no quoted fields.
UNQUOTED_SEPARATORS = "\t\x01"
_MEANINGS = dict(zip("0abfnrtv", "\0\a\b\f\n\r\t\v", strict=True))
#: ClickHouse escapes the items of an array, and not the array's text again.
_ARRAY = r"\[(?:(?:'(?:[^'\\]|\\.)*'|NULL), ?)*(?:'(?:[^'\\]|\\.)*'|NULL)\]"
_AS_WRITTEN = re.compile(rf"\\\\?N|{_ARRAY}", re.DOTALL)
#: Lists and bytes as JSON and Python print them, which have escapes of their own.
_PRINTED = re.compile(r"""\s*(?:(?:array\()?[\[{(].*[\]})]|b['"].*['"])\s*\Z""", re.DOTALL)
SPARK_QUOTES = "a quote inside a field must be doubled; give Spark the option escape='\"'"
_ESCAPED_TWICE = re.compile(
    r"""(?<!\\)\\\\(?:\\\\|u[0-9a-f]{4}|"[^,\]}\s])|^.\\'|^\{[^:]*(?<!\\)\\[nrt]"""
)


def unescaped(column: pa.Array) -> pa.Array:
    r"""A text column with its escapes resolved. ``\N`` stays, and is read as missing."""
    escaped = pc.match_substring(column, "\\")
    cells = column.filter(escaped).dictionary_encode()
    plain = [_unescaped(cell) for cell in cells.dictionary.to_pylist()]
    return pc.replace_with_mask(column, escaped, pa.array(plain, column.type).take(cells.indices))


def refuse_escapes(column: pa.Array, separator: str) -> None:
    r"""Refuse a column with a value that may be escaped, such as ``O\'Fallon`` or ``C:\temp``.

    A value with a backslash that no database writes, as in ``C:\Users``, is ordinary text.
    """
    letters = "0bfnrtv" if separator in f"{UNQUOTED_SEPARATORS}|" else ""
    escaped = re.compile(rf"(?:[^\\]|\\[\\'\"{letters}])*")
    for cell in pc.unique(column.filter(pc.match_substring(column, "\\"))).to_pylist():
        if _AS_WRITTEN.fullmatch(cell) or cell == r"\n":  # \N in lower case
            continue
        if _ESCAPED_TWICE.search(cell) if _PRINTED.match(cell) else escaped.fullmatch(cell):
            start = max(cell.index("\\") - 20, 0)
            shown = "".join(c if c.isprintable() else " " for c in cell[start : start + 40])
            raise ValueError(
                f"{shown} seems to hold backslash escapes, as ClickHouse, PostgreSQL, MySQL, "
                "Snowflake and Hive write them. Set data.escapes = true to read them, or "
                "data.escapes = false if a backslash is ordinary text"
            )


def refuse_quoted(column: pa.Array) -> None:
    """Refuse Spark's quoted fields in text that is read without quotes. They would keep them."""
    if pc.any(pc.match_substring_regex(column, r'^"(?:.*\\".*)?"$')).as_py():
        raise ValueError(f"its values are in quotes, as Spark writes them. There, {SPARK_QUOTES}")


def escapes_a_boundary(text: bytes, separator: str) -> bool:
    """Whether a backslash stands before a separator or a line break."""
    boundary = rb"\\[\r\n%b]" % re.escape(separator.encode())
    return b"\\" in text and re.search(boundary, text) is not None


def for_csv_module(line: str, separator: str) -> str:
    """A line from which the csv module will take only the escapes of separators and quotes."""
    taken = re.escape(separator if separator in UNQUOTED_SEPARATORS else f'{separator}"')
    others = rf"\\\\|\\(?![{taken}]|\n)"
    return re.sub(others, r"\g<0>\g<0>", line).replace("\r", r"\\r")


def without_escaped_separators(line: str, separator: str) -> str:
    """A line as it would be if no value held a separator or a quote, for counting its fields."""
    return re.sub(rf'\\[\\"{re.escape(separator)}]', "_", line)


def _unescaped(cell: str) -> str:
    if _AS_WRITTEN.fullmatch(cell):
        return cell
    return re.sub(r"\\(.)", lambda found: _MEANINGS.get(found[1], found[1]), cell, flags=re.DOTALL)
