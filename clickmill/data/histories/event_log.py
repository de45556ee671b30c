"""A run's files as a log of events, and the keys of what is computed from those events."""

import posixpath
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Self

from clickmill import storage
from clickmill.core.hashing import fingerprint
from clickmill.data.histories.cuts import DAY, HOUR, Cuts
from clickmill.data.histories.groupings import Grouping, groupings_of
from clickmill.data.joins.added import FOR_PAST
from clickmill.formats.manifests import PreprocessManifest, Shard, from_record, to_record

#: Raise this when the same events would give other features, or other summaries.
_VERSION = 1
_FORMAT_VERSION = 1
_FILE = "events.json"
#: Rows that come later than this are taken for a correction, and not for every night's habit.
_USUAL_LATENESS = 7 * DAY


@dataclass(frozen=True)
class FileEvents:
    """One file's events."""

    digest: str
    #: A hash of the ids of the store's outputs that hold them.
    outputs: str
    first: int
    last: int


@dataclass(frozen=True)
class EventLog:
    """The events of all of a run's files, with those before ``data.last_days``."""

    #: The folder that the shards' paths are relative to.
    folder: str
    rows: PreprocessManifest
    #: In the order of their first events.
    files: tuple[FileEvents, ...]

    @classmethod
    def of(cls, folder: str, rows: PreprocessManifest) -> Self:
        files = map(_events_of, by_file(rows.shards).values())
        return cls(folder, rows, (*sorted(files, key=lambda file: (file.first, file.outputs)),))

    @classmethod
    def load(cls, folder: str) -> Self:
        """The log that ``save`` left in a preprocess output."""
        record = storage.read_required(storage.join(folder, _FILE), _FORMAT_VERSION)
        return from_record(cls, record | {"folder": folder})

    def save(self) -> None:
        record = to_record(replace(self, folder="")) | {"format_version": _FORMAT_VERSION}
        storage.write_json(storage.join(self.folder, _FILE), record)

    @cached_property
    def groupings(self) -> tuple[Grouping, ...]:
        return groupings_of(self.rows.schema)

    @cached_property
    def cuts(self) -> Cuts:
        clock, past = self.rows.schema.clock, self.rows.schema.past
        assert clock
        assert past
        return Cuts(clock.timezone, round(past.delay_hours * HOUR))

    def reach(self, file: FileEvents) -> int:
        """The time from which on no row of the file sees any event."""
        fresh = any(grouping.is_fresh for grouping in self.groupings)
        return file.last if fresh else self.cuts.at(file.last)

    def key_before(self, time: int) -> str:
        """A hash of the features' definitions, and of the files that hold events before a time."""
        return self._keys[bisect_left(self.files, time, key=lambda file: file.first)]

    def key_of(self, file: FileEvents) -> str:
        """A hash of all that the features of a file's rows depend on."""
        return fingerprint([self.key_before(self.reach(file)), file.outputs])

    def next_cut(self) -> int:
        """The earliest cut that the next night is likely to need.

        Its file is taken to be like the newest one: with rows as late, or with as much overlap.
        """
        newest = max(self.files, key=lambda file: (file.last, -file.first))
        near = (file for file in self.files if file.last >= newest.first)
        first = min(f.first for f in near if f is newest or self.reach(f) > newest.first)
        coming = first + DAY if newest.last - first <= _USUAL_LATENESS else newest.last + HOUR
        return min(self.cuts.at(coming), newest.last + 1 - self.cuts.delay)

    @cached_property
    def _keys(self) -> list[str]:
        defined = fingerprint([_VERSION, asdict(self.cuts), [*map(asdict, self.groupings)]])
        outputs = (file.outputs for file in self.files)
        return [*accumulate(outputs, lambda key, ids: fingerprint([key, ids]), initial=defined)]


def by_file(shards: Sequence[Shard]) -> dict[str, list[Shard]]:
    """Each file's shards, by its digest."""
    found: dict[str, list[Shard]] = {}
    for shard in shards:
        found.setdefault(shard.digest, []).append(shard)
    return found


def span_of(shard: Shard) -> tuple[int, int]:
    """The first and the last time of a shard's rows."""
    assert shard.times
    return shard.times


def _events_of(shards: Sequence[Shard]) -> FileEvents:
    # Joins keep the columns that histories read apart, so a change in the others costs nothing.
    joined = (path for shard in shards for path in shard.added if path.endswith(f"/{FOR_PAST}"))
    paths = (*(shard.path for shard in shards), *joined)
    outputs = fingerprint([posixpath.basename(posixpath.dirname(path)) for path in paths])
    firsts, lasts = zip(*map(span_of, shards), strict=True)
    return FileEvents(shards[0].digest, outputs, min(firsts), max(lasts))
