"""Telling a row whose trailing tabs were stripped from one that lost a field in its middle.

Both are short. After a lost field, each value is like those of the next column and not its own.
"""

import functools
import math
import re
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from clickmill.scorer.values import NO_NUMBER, NUMBER

#: A row of a stripped file is bad if a lost field is so much likelier, as log-odds.
_LOST = 12.0
#: For a file to count as stripped, its median short row must be below the first log-odds. If so
#: many of its rows are short that damage is unlikely, the second is enough.
_EVIDENT, _PLAUSIBLE, _MANY_SHORT = -1.0, 1.5, 0.1
#: The chance of any one new value of a familiar kind.
_NEW_VALUE = 0.05
_LONG_HEX = re.compile(r"[0-9a-fA-F]{8,}")
_PREFIXED = re.compile(r"([^\W\d]{1,12}-?)[0-9]+")


class _Column:
    """The values that one column has in a file's whole rows."""

    def __init__(self, cells: Sequence[str]) -> None:
        cells = [cell for cell in cells if _kind(cell)]
        self.values, self.kinds = Counter(cells), Counter(map(_kind, cells))
        self.kinds["whole"] += self.kinds["fraction"]  # Spreadsheets write 12.0 as 12.
        self.lengths, self.total = Counter(map(len, cells)), len(cells) + 1
        rare = sum(count == 1 for count in self.kinds.values())
        self.new_kind = min((rare + self.total**-3) / self.total, 1)
        self.new_value = _NEW_VALUE * (len(self.values) + 1) / self.total

    def log_chance(self, cell: str, kind: str) -> float:
        familiar = self.kinds.get(kind, 0) / self.total or self.new_kind
        length = self.lengths.get(len(cell), 0) / self.total + 0.02
        seen = self.values.get(cell, 0) / self.total
        return math.log(seen + self.new_value * familiar * length)


@dataclass(frozen=True)
class Stripped:
    """What the first rows of a file without trailing tabs show of its columns."""

    columns: list[_Column]
    #: How many rows have each number of fields.
    widths: Counter[int]

    def lost_a_field(self, row: Sequence[str]) -> bool:
        """Whether a short row's values, and the rarity of its width, show that it is damaged."""
        rarity = math.log((self.widths[len(row) + 1] + 1) / (self.widths[len(row)] + 1))
        return self.log_odds_of_loss(row) + max(rarity, 0) > _LOST

    def log_odds_of_loss(self, row: Sequence[str]) -> float:
        """How much likelier a short row is with its last values moved right than as it stands."""
        columns, absent = self.columns, len(self.columns) - len(row)
        cells = [(at, cell, kind) for at, cell in enumerate(row) if (kind := _kind(cell))][::-1]
        here = [columns[at].log_chance(cell, kind) for at, cell, kind in cells]
        best = -math.inf
        for shift in {1, min(2, absent)}:
            moved = [columns[at + shift].log_chance(cell, kind) for at, cell, kind in cells]
            gains = (new - old for new, old in zip(moved, here, strict=True))
            best = max(best, max(accumulate(gains), default=0))
        return best


def find_stripped(rows: Sequence[Sequence[str]], width: int) -> Stripped | None:
    """Judge a file's first rows, of which none ends in a tab. None unless they were stripped."""
    rows = [row for row in rows if width / 2 < len(row) <= width]
    longest = max(map(len, rows), default=0)
    short = [row for row in rows if len(row) < longest]
    # One short row is more likely damage than an editor's work.
    if len(short) < max(2, len(rows) / 100):
        return None
    whole = [row for row in rows if len(row) == longest]
    columns = [*map(_Column, zip(*whole, strict=True))]
    columns += [_Column(()) for _ in range(width - longest)]
    # Short rows may have a placeholder of their own, such as the user "guest" who has no city.
    repeated = Counter((at, cell) for row in short for at, cell in enumerate(row))
    for (at, cell), count in repeated.items():
        if count > 1 and not any(cell in each.values for each in columns[at : at + 3]):
            columns[at].values[cell] = count
    found = Stripped(columns, Counter(map(len, rows)))
    limit = _PLAUSIBLE if len(short) >= _MANY_SHORT * len(rows) else _EVIDENT
    return found if statistics.median(map(found.log_odds_of_loss, short)) < limit else None


@functools.lru_cache(maxsize=2**14)
def _kind(cell: str) -> str:
    """What sort of value this is, or an empty string for a missing one."""
    if _LONG_HEX.fullmatch(cell):
        return "code"
    if NUMBER.fullmatch(number := cell.strip().replace(",", ".")):
        return "fraction" if "." in number else "whole"
    if number.lower() in NO_NUMBER:
        return ""
    if prefixed := _PREFIXED.fullmatch(cell):
        return f"{prefixed[1]}#"
    return "text with digits" if re.search("[0-9]", cell) else "text"
