"""Whether the first row of a text file with unknown columns is a header."""

import math
import re
from collections.abc import Sequence

from clickmill.scorer.values import parse_number

#: A column with two values in so many rows has no third.
_ENOUGH_ROWS = 10


def is_header(first: Sequence[str], rows: Sequence[Sequence[str]]) -> bool:
    """Whether ``first`` names the columns of ``rows``. A name may be a number."""
    if are_numbered(first):
        return True
    rows = [row for row in rows if len(row) == len(first) and row != first]
    columns = [{row[place].strip() for row in rows} for place in range(len(first))]
    cells = [(cell, values) for cell, values in zip(first, columns, strict=True) if cell]
    recurring = sum(cell in values for cell, values in cells)
    words = [(cell, values) for cell, values in cells if _number(cell) is None]
    if any(values and {*map(_number, values)} <= {0, 1, -1} for _, values in words):
        return len(words) == len(cells) or len({*first}) == len(first)
    if all(math.isnan(number) for cell, _ in cells if (number := _number(cell)) is not None):
        return recurring < max(2, len(cells) / 2)
    if recurring or any(re.fullmatch(r"-?[0-9]*[.,][0-9]+", cell) for cell in first):
        return False
    has_two_values = any(len(values - {""}) == 2 for _, values in cells)
    return (has_two_values and len(rows) >= _ENOUGH_ROWS) or any(
        values - {""} and None not in map(_number, values) for _, values in words
    )


def are_numbered(names: Sequence[str]) -> bool:
    """Whether these are the names that Spark, pandas or Polars give to unnamed columns."""
    first = re.fullmatch(r"([^0-9]*)([01])", names[0].strip()) if len(names) > 3 else None
    return first is not None and all(
        name.strip() == f"{first[1]}{number}" for number, name in enumerate(names, int(first[2]))
    )


def _number(cell: str) -> float | None:
    """A cell's number, NaN if it is missing, or None for other text."""
    try:
        return parse_number(cell.replace(",", "."))
    except ValueError:
        return None
