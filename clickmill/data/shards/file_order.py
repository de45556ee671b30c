"""Rows in the order of their files, for logs whose days come from the files' paths."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, groupby
from typing import ClassVar, Self

import numpy as np

from clickmill.data.shards.blocks import Shards
from clickmill.data.shards.row_sets import evenly_spaced
from clickmill.formats.manifests import ParsedFile
from clickmill.schema.rules import Box, RowRule


def whole_files(files: Iterable[ParsedFile]) -> RowRule:
    """The rule that selects every row of these files."""
    return RowRule({file.digest: [[0, file.rows]] for file in files})


@dataclass(frozen=True, eq=False)
class FileOrder:
    """A ``Chronology`` in which a row's moment is its number, counted through the files.

    ``only`` takes a subset of the rows. If that has parts of files, only ``rows`` and cuts apply.
    """

    by_time: ClassVar[bool] = False
    shards: Shards
    rule: RowRule
    #: By digest, oldest first.
    files: dict[str, ParsedFile]

    @classmethod
    def of(cls, shards: Shards, files: Iterable[ParsedFile]) -> Self:
        """Every row of these files."""
        by_digest = {file.digest: file for file in files}
        return cls(shards, whole_files(by_digest.values()), by_digest)

    @cached_property
    def rows(self) -> int:
        return sum(box[1] - box[0] for boxes in self.rule.ranges.values() for box in boxes)

    @property
    def clicks(self) -> int:
        return sum(file.clicks for file in self.files.values())

    @property
    def span(self) -> tuple[int, int]:
        return 0, self.rows - 1

    @property
    def dates(self) -> list[str]:
        return sorted({file.date for file in self.files.values() if file.date})

    @property
    def day_sizes(self) -> list[int]:
        return [day.rows for day in self.by_day()]

    def by_day(self) -> list[Self]:
        days = groupby(self.files.values(), lambda file: file.day)
        return [self.of(self.shards, files) for _, files in days]

    def day(self, date: str) -> Self:
        return self.of(self.shards, (file for file in self.files.values() if file.date == date))

    def only(self, rule: RowRule) -> Self:
        files = {digest: file for digest, file in self.files.items() if digest in rule.ranges}
        return replace(self, rule=rule.of_files(files), files=files)

    def cut_at(self, row: int) -> tuple[int, int]:
        return row, row

    def rule_between(self, since: int, until: int) -> RowRule:
        ranges: dict[str, list[Box]] = {}
        for digest, boxes in self.rule.ranges.items():
            for low, high, *others in sorted(boxes):
                first, last = low + max(since, 0), min(low + until, high)
                if first < last:
                    ranges.setdefault(digest, []).append([first, last, *others])
                since, until = since - (high - low), until - (high - low)
        return RowRule(ranges, self.rule.hashes)

    def blocks(self) -> np.ndarray:
        return np.concatenate([self.shards.blocks_by_file[digest] for digest in self.files])

    def blocks_to_sample(self, count: int) -> np.ndarray:
        return evenly_spaced(self.blocks(), count)

    def moments(self, block: int) -> np.ndarray:
        digest, positions = self.shards.origin(block)
        return self._rows_before[digest] + positions

    def hours(self, moments: np.ndarray) -> np.ndarray:
        """Without event times, 24 equal parts of a day's rows stand in for its hours."""
        return moments * 24 // self.rows

    @cached_property
    def _rows_before(self) -> dict[str, int]:
        starts = accumulate((file.rows for file in self.files.values()), initial=0)
        return dict(zip(self.files, starts, strict=False))
