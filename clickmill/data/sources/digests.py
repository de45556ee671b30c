"""Knowing an input file by its content: its digest, and that it stays as it was."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

from clickmill import storage
from clickmill.config.data import DataConfig
from clickmill.core import urls
from clickmill.core.errors import UserError
from clickmill.core.hashing import file_digest, fingerprint
from clickmill.core.resources import cores
from clickmill.data.files import remote
from clickmill.data.files.listing import ListedFile, members, status
from clickmill.data.files.partitions import partition_values
from clickmill.formats.manifests import Source


def identify(files: Sequence[ListedFile], store_root: str, feed: Any) -> dict[str, Source]:
    """The files' sources, by path. A digest is cached by path, size and modification time.

    Each file has a record in the store. One more repeats those of the ``feed``'s last files, so
    that a run with nothing new reads only that.
    """

    def location(key: str) -> str:
        return storage.join(store_root, "digests", f"{key}.json")

    def one(file: ListedFile) -> Source:
        # A table's log has other times than the disk, with which a local file is compared later.
        path = file.path
        now = file.status if file.status and urls.is_remote(path) else status(path)
        # An address's query may choose the file, so it is part of the key.
        key = fingerprint(path + urls.reveal(path).partition("?")[2])
        stamp, known = [now.size, now.mtime_ns, now.version], recent.get(key, {})
        if known.get("stamp") != stamp:
            known = storage.read_optional(location(key), 1)
        if not (now.version and known.get("stamp") == stamp):
            known = {"format_version": 1, "stamp": stamp, "digest": _digest(path)}
            check_unchanged(Source(path, known["digest"], now.size, now.mtime_ns))
            storage.write_json(location(key), known)
        latest[key] = known
        table = file.table.root if file.table else None
        return Source(path, known["digest"], now.size, now.mtime_ns, table=table)

    def explained(file: ListedFile) -> Source:
        try:
            return one(file)
        except (FileNotFoundError, UserError):
            if not file.table or storage.exists(file.path):
                raise
            raise UserError(
                f"{file.path} is in its Delta table's log, but is gone. If the table was vacuumed "
                "just now, start a new run; otherwise restore the file."
            ) from None

    of_feed = location(fingerprint(["feed", feed]))
    recent = storage.read_optional(of_feed, 1).get("files", {})
    latest: dict[str, dict[str, Any]] = {}
    with ThreadPoolExecutor(cores()) as pool:
        sources = {source.path: source for source in pool.map(explained, files)}
    if latest != recent:
        storage.write_json(of_feed, {"format_version": 1, "files": latest})
    return sources


def unused_records(store_root: str, digests: Set[str]) -> Iterator[str]:
    """The locations of the store's cached records that describe no file with these digests."""
    for name in storage.names(folder := storage.join(store_root, "digests")):
        if re.fullmatch(r"[0-9a-f]+\.json", name):
            record = storage.read_optional(location := storage.join(folder, name), 1)
            described = [record, *record.get("files", {}).values()]
            if digests.isdisjoint(each.get("digest") for each in described):
                yield location


def rewritten_folders(gone: Iterable[str], sources: Sequence[Source]) -> tuple[str, ...]:
    """The folders of Delta tables, with slashes, whose files may hold the rows of former files.

    Rows stay in their partition, unless the table has since been partitioned by other keys.
    """
    in_tables = {f"{os.path.dirname(s.path)}/": f"{s.table}/" for s in sources if s.table}
    keys = {root: [*partition_values(folder)] for folder, root in in_tables.items()}
    folders = {f"{os.path.dirname(path)}/" for path in gone}
    repartitioned = {
        root
        for root, now in keys.items()
        if any(each.startswith(root) and [*partition_values(each)] != now for each in folders)
    }
    return (*repartitioned, *(folders & in_tables.keys()))


def _digest(path: str) -> str:
    with remote.local_file(path) as local:
        digests = [file_digest(file) for file in members(local)]
    return digests[0] if len(digests) == 1 else fingerprint(digests)


def local_source(source: Source, config: DataConfig) -> AbstractContextManager[str]:
    """A path on this machine with the source's rows."""
    return remote.local_file(config.address_of(source.path), source.digest)


def is_on_disk(source: Source) -> bool:
    """Whether the source can be read at its path, with nothing to fetch."""
    return not urls.is_remote(source.path)


def is_unchanged(source: Source) -> bool:
    """Whether the file is still there, with the size and time that it had."""
    try:
        now = status(source.path)
    except (UserError, FileNotFoundError):
        return False
    return (now.size, now.mtime_ns) == (source.size, source.mtime_ns)


def check_unchanged(source: Source) -> None:
    """Raise if the file has changed. Any other source is checked when it is fetched."""
    if is_on_disk(source) and not is_unchanged(source):
        status(source.path)  # It says why a file cannot be read at all.
        raise remote.changed(source.path)
