"""Tracks a Delta table's rows as they move between files.

A model records the rows that it has learnt by their source's digest and their positions, but
compacting a table moves rows to other files. So a source keeps the name, digest and row order that
it had when it was first seen. The store holds a hash of each of its rows, and a ledger of the files
that hold those rows now. A new file's other rows become a new source.
"""

import os
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import xxhash

from clickmill import storage
from clickmill.core import urls
from clickmill.core.errors import DamagedError, UserError
from clickmill.core.hashing import file_digest, fingerprint
from clickmill.core.resources import cores
from clickmill.data.files import remote
from clickmill.data.files.delta import Table
from clickmill.data.files.listing import status
from clickmill.data.files.partitions import hour_of
from clickmill.data.readers.columnar import without_views
from clickmill.data.sources.row_hashes import hashed_batches
from clickmill.formats.manifests import Source, from_record, to_record

FORMAT_VERSION = 1
_FOLDER = "tables"
#: Operations that leave every remaining row as it was.
_NO_NEW_VALUES = {"DELETE", "OPTIMIZE", "VACUUM START", "VACUUM END", "SET TBLPROPERTIES"}
_NO_MOVES = {"CREATE TABLE", "CREATE TABLE AS SELECT", "SET TBLPROPERTIES"}


@dataclass(frozen=True)
class Entry:
    """The ledger's record of one source."""

    name: str
    digest: str
    size: int
    mtime_ns: int
    #: The current files that hold its rows.
    files: list[str]
    #: Its sort key: when its rows, or the rows that they correct, were written.
    written: int
    #: As in ``Source``.
    replaces: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Partition:
    """The sources in a partition's files, at one version of the table."""

    version: int
    files: list[str]
    entries: list[Entry]


@dataclass(frozen=True)
class Ledger:
    """Maps a table's current files to sources, and keeps that mapping in the store."""

    table: Table
    store_root: str

    def sources(self, day: str, chosen: Sequence[str]) -> list[Source]:
        """The sources in one day's chosen files, ordered by hour and then by time of writing."""
        key = fingerprint([self.table.root, day])
        location = storage.join(self.store_root, _FOLDER, f"{key}.json")
        known: dict[str, Partition] = {}
        with suppress(FileNotFoundError), _explain_damage(location):
            stored = storage.read_versioned(location, FORMAT_VERSION)["partitions"]
            known = {folder: from_record(Partition, each) for folder, each in stored.items()}
        folders = dict.fromkeys(map(os.path.dirname, chosen))
        now = known | {folder: self._update(folder, known.get(folder)) for folder in folders}
        if now != known:
            stored = {folder: to_record(each) for folder, each in now.items()}
            storage.write_json(location, {"format_version": FORMAT_VERSION, "partitions": stored})
        wanted = {*chosen}
        entries = [e for f in folders for e in now[f].entries if wanted.intersection(e.files)]
        if not all(wanted.issuperset(entry.files) for entry in entries):
            raise UserError(
                f"The recipe takes only some files of a partition of the Delta table "
                f"{self.table.root}, which moves rows between them. Choose whole partitions."
            )
        hours = {folder: hour_of(f"{folder[len(self.table.root) :]}/") or 0 for folder in folders}
        entries.sort(key=lambda entry: (hours[os.path.dirname(entry.name)], entry.written))
        return [*map(self._source, entries)]

    @cached_property
    def was_rewritten(self) -> bool:
        """Whether the table may have replaced or removed files."""
        return self.table.version > 0 and bool(self.table.operations(-1) - _NO_MOVES)

    @cached_property
    def _files_by_folder(self) -> dict[str, list[str]]:
        folders: dict[str, list[str]] = {}
        for path in sorted(self.table.files, key=lambda path: self.table.files[path].mtime_ns):
            folders.setdefault(os.path.dirname(path), []).append(path)
        return folders

    def _update(self, folder: str, before: Partition | None) -> Partition:
        """Bring a partition's record up to date with the table's current files."""
        files, version = self._files_by_folder[folder], self.table.version
        if before and {*before.files} == {*files}:
            return before
        entries, known = (before.entries, {*before.files}) if before else ([], set())
        new = [path for path in files if path not in known]
        # Search again for each source that has lost a file, and for those that share its files.
        unsettled, moved = known - {*files}, entries[:0]
        while len(moved) < len(touched := [e for e in entries if unsettled.intersection(e.files)]):
            moved = touched
            unsettled |= {path for entry in moved for path in entry.files}
        kept = [entry for entry in entries if not unsettled.intersection(entry.files)]
        with ThreadPoolExecutor(cores()) as pool:
            if before and moved:
                paths = [*(path for path in files if path in unsettled), *new]
                scans = [*pool.map(_scan, paths)]
                return Partition(version, files, kept + self._follow(moved, scans, before))
            added = [*pool.map(lambda path: self._enter(_scan(path)), new)]
        if before is None and self.was_rewritten:
            # A model from another store may have learnt these rows in files that are gone.
            added = [replace(entry, replaces=[f"{folder}/"]) for entry in added]
        return Partition(version, files, kept + added)

    def _follow(self, moved: list[Entry], scans: list["_Scan"], before: Partition) -> list[Entry]:
        """Locate the moved sources that still have all their rows. Other rows become new ones."""
        found, lost = [], []
        for entry in moved:
            wanted = np.sort(_read_hashes(self._hashes(entry.digest)))
            claims = []
            for scan in scans:
                rows, wanted = scan.find(wanted)
                claims += [(scan, rows)] if len(rows) else []
            if len(wanted):
                lost.append((entry, [scan.path for scan, _ in claims]))
            elif claims:
                found.append(replace(entry, files=[scan.path for scan, _ in claims]))
                for scan, rows in claims:
                    scan.free[rows] = False

        names = {entry.name for entry in before.entries}
        unclaimed = [scan for scan in scans if scan.free.any()]
        added = [self._enter(scan, is_name_taken=scan.path in names) for scan in unclaimed]
        may_be_changed = lost and self.table.operations(before.version) - _NO_NEW_VALUES
        for entry, remaining_in in lost:
            descendants = [n for n, scan in enumerate(unclaimed) if scan.path in remaining_in]
            # A source with no unchanged row was either deleted, or changed in every row.
            if not descendants and may_be_changed and unclaimed:
                descendants = [0]
            for number in descendants:
                descendant = added[number]
                replaces = [*dict.fromkeys([*descendant.replaces, entry.name, *entry.replaces])]
                written = min(descendant.written, entry.written)
                added[number] = replace(descendant, replaces=replaces, written=written)
        return found + added

    def _enter(self, scan: "_Scan", is_name_taken: bool = False) -> Entry:
        """Record a new source, made of the file's rows that no other source has claimed."""
        content, file = scan.hashes[scan.free].tobytes(), self.table.files[scan.path]
        digest, size = scan.digest, file.size
        name = f"{scan.path}#{self.table.version}" if is_name_taken else scan.path
        if not scan.free.all():
            digest = xxhash.xxh3_128_hexdigest(content + os.path.dirname(name).encode())
            size = int(size * scan.free.mean()) + 1
            if "#" not in os.path.basename(name):
                name += "#rest"
        storage.write_checked(self._hashes(digest), content)
        return Entry(name, digest, size, file.mtime_ns, [scan.path], file.mtime_ns)

    def _source(self, entry: Entry) -> Source:
        is_moved = entry.files != [entry.name]
        # A file that is read in place is compared with the disk's own size and time.
        now = entry if is_moved or urls.is_remote(entry.name) else status(entry.name)
        source = Source(entry.name, entry.digest, now.size, now.mtime_ns, replaces=entry.replaces)
        if is_moved:
            return replace(source, held_in=entry.files, row_hashes=self._hashes(entry.digest))
        return source

    def _hashes(self, digest: str) -> str:
        return storage.join(self.store_root, _FOLDER, f"{digest}.rows")


@dataclass(frozen=True)
class _Scan:
    """A current file's rows, and which of them no source has claimed."""

    path: str
    digest: str
    hashes: np.ndarray
    free: np.ndarray

    @cached_property
    def _order(self) -> np.ndarray:
        return np.argsort(self.hashes, kind="stable").astype(np.min_scalar_type(len(self.hashes)))

    def find(self, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Match sorted hashes to unclaimed rows. Returns those rows, and the unmatched hashes."""
        rows = self._order[self.free[self._order]] if len(wanted) else self._order[:0]
        own = self.hashes[rows]
        # Equal rows are counted: the second that is wanted takes the second that is free.
        repeat = np.arange(len(wanted)) - np.searchsorted(wanted, wanted)
        places = np.searchsorted(own, wanted) + repeat
        met = places < np.searchsorted(own, wanted, "right")
        return rows[places[met]], wanted[~met]


def _scan(path: str) -> _Scan:
    with _opened(path) as local:
        parts = [hashes for _, hashes in hashed_batches(local, path)]
        hashes = np.concatenate([np.zeros(0, np.uint64), *parts])
        return _Scan(path, file_digest(local), hashes, np.ones(len(hashes), bool))


@contextmanager
def gathered(source: Source) -> Iterator[str]:
    """A local Parquet file with the rows of a source that has moved, in their original order."""
    assert source.row_hashes is not None
    wanted = _read_hashes(source.row_hashes)
    distinct, inverse = np.unique(wanted, return_inverse=True)
    places, tables, count = np.full(len(distinct), -1), [], 0
    for path in source.held_in:
        with _opened(path) as local:
            for batch, hashes in hashed_batches(local, path):
                at = np.searchsorted(distinct, hashes).clip(max=len(distinct) - 1)
                met = distinct[at] == hashes
                places[at[met]] = count + np.arange(met.sum())
                tables.append(pa.table(without_views(batch).take(np.flatnonzero(met))))
                count += len(tables[-1])
    if (places < 0).any():
        raise remote.changed(source.held_in[0])
    rows = pa.concat_tables(tables, promote_options="permissive").take(places[inverse])
    tables.clear()
    with (
        storage.explain_full_disk(tempfile.gettempdir()),
        tempfile.TemporaryDirectory(prefix="clickmill-") as folder,
    ):
        pyarrow.parquet.write_table(rows, path := f"{folder}/rows.parquet")
        del rows
        yield path


@contextmanager
def _opened(path: str) -> Iterator[str]:
    try:
        with remote.local_file(path) as local:
            yield local
    except FileNotFoundError:
        raise UserError(
            f"{path} is in its Delta table's log, but is gone. If the table was vacuumed just "
            "now, start a new run; otherwise restore the file."
        ) from None


def _read_hashes(location: str) -> np.ndarray:
    with _explain_damage(location):
        return np.frombuffer(storage.read_checked(location), np.uint64)


@contextmanager
def _explain_damage(location: str) -> Iterator[None]:
    # Not repaired automatically: files that the table has compacted since would count as new rows.
    try:
        yield
    except DamagedError:
        advice = f"Delete {os.path.dirname(location)}, which the next run makes again."
        raise DamagedError(f"{location} is missing or damaged. {advice}") from None
