"""Finding the keys of a caller's rows that stand in the place of a model's column.

A row may leave out a missing value, and it may carry keys that the model does not read. It is wrong
only where one such key has evidently taken the place of a column.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, reduce
from operator import or_
from typing import Any

from .names import Names, fold_name

#: Only so much of a key is shown in a message, or compared with the columns' names.
_LONGEST_KEY = 100
#: Shorter names, such as x and y, are all one letter apart.
_FEWEST_LETTERS = 3
#: Gives a JSON object as a tuple of all its keys and values, repeated keys too. It skips numbers.
PAIRS = json.JSONDecoder(object_pairs_hook=tuple, parse_int=bool, parse_float=bool)


def shown(key: object) -> str:
    """A caller's name for a column, short enough for a message."""
    return repr(str(key)[:_LONGEST_KEY])


def misspellings(columns: Iterable[str], keys: Iterable[Any]) -> Iterator[tuple[Any, str]]:
    """Each key that misspells the name of one of the columns, with that column."""
    by_stem = _by_stem((*columns,))
    for key in keys:
        letters = _letters(str(key)[:_LONGEST_KEY])
        near = {column for stem in _stems(letters) for column in by_stem.get(stem, ())}
        yield from ((key, c) for c in sorted(near) if _is_misspelling(letters, _letters(c)))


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
    # A set of columns is the bits of a number, which stays small for a wide model.
    bits = {column: 1 << number for number, column in enumerate(wanted.wanted)}
    rows_with: Counter[str] = Counter()
    # For each unknown key: its first row, and the columns that some row with it has.
    first: dict[Any, int] = {}
    beside: dict[Any, int] = defaultdict(int)
    for keys, indices in shapes.items():
        columns = {column for key in keys for column in meanings[key]}
        rows_with.update(dict.fromkeys(columns, len(indices)))
        had = sum(map(bits.__getitem__, columns))
        for key in (key for key in keys if not meanings[key]):
            first.setdefault(key, indices[0])
            beside[key] |= had
    for key, column in misspellings(wanted.wanted, first):
        if rows_with[column] and not beside[key] & bits[column]:
            return first[key], key, column
    # The rows, counted by the columns that some key of theirs is never beside.
    apart: Counter[int] = Counter()
    for keys, indices in shapes.items():
        apart[reduce(or_, (~beside[key] for key in keys if key in first), 0)] += len(indices)
    for column in sorted(rows_with, key=lambda column: (-rows_with[column], column)):
        replaced = sum(count for columns, count in apart.items() if columns & bits[column])
        if replaced and 2 * replaced >= len(rows) - rows_with[column]:
            key = next(key for key in first if not beside[key] & bits[column])
            return first[key], key, column
    return None


@lru_cache(8)
def _by_stem(columns: tuple[str, ...]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for column in columns:
        for stem in _stems(_letters(column)):
            found[stem].append(column)
    return found


def _letters(name: str) -> str:
    return fold_name(name).replace("_", "")[:_LONGEST_KEY]


def _stems(name: str) -> set[str]:
    """The name, and what is left of it without any one letter. A misspelling shares one of them."""
    # Digits stay, as price_2 is another column than price_1.
    return {name, *(name[:at] + name[at + 1 :] for at, c in enumerate(name) if not c.isdigit())}


def _is_misspelling(key: str, column: str) -> bool:
    """Of names that share a stem: whether one letter is lost, added or changed, or two swapped."""
    if len(column) < _FEWEST_LETTERS:
        return key == column
    while key and key[0] == column[:1]:
        key, column = key[1:], column[1:]
    swapped = key[1:2] + key[:1] + key[2:]
    return column in (key[1:], swapped) or column[1:] in (key, key[1:])
