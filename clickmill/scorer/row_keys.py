"""Finding the keys of a caller's rows that stand in the place of a model's column.

A row may leave out a missing value, and it may carry keys that the model does not read. It is wrong
only where one such key has evidently taken the place of a column.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from .names import Names, fold_name

#: Only so much of a key is shown in a message, or compared with the columns' names.
_LONGEST_KEY = 100
#: Shorter names, such as x and y, are all one letter apart.
_FEWEST_LETTERS = 3


def shown(key: object) -> str:
    """A caller's name for a column, short enough for a message."""
    return repr(str(key)[:_LONGEST_KEY])


def misspelt_column(columns: Iterable[str], keys: Collection[Any]) -> tuple[Any, str] | None:
    """The first of the columns whose name one of the keys misspells, after that key."""
    for column in columns:
        for key in keys:
            if _is_misspelling(str(key)[:_LONGEST_KEY], column):
                return key, column
    return None


def misplaced_key(rows: Sequence[Mapping[Any, Any]], wanted: Names) -> tuple[int, Any, str] | None:
    """The index of a row with an unknown key in a column's place, that key, and the column.

    Other rows have the column, but none has both. And either the key misspells the column's name,
    or such keys are in half or more of the rows that lack the column.
    """
    # Rows with the same keys are looked at once.
    shapes: dict[tuple[Any, ...], list[int]] = defaultdict(list)
    for index, row in enumerate(rows):
        shapes[(*row,)].append(index)
    meanings = {key: wanted.meanings(key) for key in set().union(*shapes)}
    given = {column for columns in meanings.values() for column in columns}
    rows_without = dict.fromkeys(given, 0)
    # For each unknown key: its rows, and the columns that all of those lack.
    rows_with: dict[Any, list[int]] = defaultdict(list)
    never_with: dict[Any, set[str]] = {}
    for keys, indices in shapes.items():
        lacked = given.difference(*map(meanings.__getitem__, keys))
        for column in lacked:
            rows_without[column] += len(indices)
        for key in keys:
            if not meanings[key]:
                rows_with[key] += indices
                never_with[key] = never_with.get(key, lacked) & lacked
    stand_ins = {
        column: [key for key in rows_with if column in never_with[key]]
        for column in sorted(given, key=lambda column: (rows_without[column], column))
    }
    for column, others in stand_ins.items():
        if misspelt := misspelt_column([column], others):
            return rows_with[misspelt[0]][0], *misspelt
    for column, others in stand_ins.items():
        replaced = {index for key in others for index in rows_with[key]}
        if replaced and 2 * len(replaced) >= rows_without[column]:
            return rows_with[others[0]][0], others[0], column
    return None


@lru_cache(4096)  # Callers send the same keys in every request.
def _is_misspelling(key: str, column: str) -> bool:
    """Whether one letter is lost, added or changed, or two have changed places."""
    key, column = (fold_name(name).replace("_", "") for name in (key, column))
    # price_2 is another column than price_1.
    if [*filter(str.isdigit, key)] != [*filter(str.isdigit, column)]:
        return False
    if len(column) < _FEWEST_LETTERS:
        return key == column
    while key and key[0] == column[:1]:
        key, column = key[1:], column[1:]
    swapped = key[1:2] + key[:1] + key[2:]
    return column in (key[1:], swapped) or column[1:] in (key, key[1:])
