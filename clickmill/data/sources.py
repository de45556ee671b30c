"""Finding the input files, and knowing each by its content."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from clickmill import storage
from clickmill.errors import UserError
from clickmill.resources import cores
from clickmill.store import fingerprint


@dataclass(frozen=True)
class Source:
    """An input file, as it was when the run began."""

    path: str
    digest: str
    size: int
    mtime_ns: int

    def check_unchanged(self) -> None:
        if _stamp(self.path) != (self.size, self.mtime_ns):
            raise UserError(
                f"{self.path} changed after this run began. Start a new run once it is complete."
            )


def expand(patterns: Sequence[str]) -> list[str]:
    """The files behind paths, folders and globs. Each pattern's files are in natural order."""
    if not patterns:
        raise UserError("There is no data to read. Give --data PATH, or data.paths in the recipe.")
    files: dict[str, None] = {}
    for pattern in patterns:
        matched = matches(pattern)
        if not matched:
            raise UserError(f"No file matches {pattern}. Check the path.")
        files |= dict.fromkeys(matched)
    return list(files)


def matches(pattern: str) -> list[str]:
    """The files behind one path, folder or glob, less hidden files and markers like _SUCCESS."""
    if os.path.exists(pattern) and not os.path.isdir(pattern):
        return [os.path.abspath(pattern)]
    if os.path.isdir(pattern):
        found = list(_files_under(pattern))
    else:
        hits = [hit for hit in glob.glob(pattern, recursive=True) if not _is_marker(hit)]
        found = [file for hit in hits for file in _files_under(hit)]
    return sorted({os.path.abspath(file) for file in found}, key=_natural)


def identify(files: Sequence[str], store_root: str) -> tuple[Source, ...]:
    """Digest the files. A digest is cached by path, size and modification time."""
    with ThreadPoolExecutor(cores()) as pool:
        sources = tuple(pool.map(lambda file: _identify(file, store_root), files))
    first: dict[str, str] = {}
    for source in sources:
        if source.size and first.setdefault(source.digest, source.path) != source.path:
            raise UserError(
                f"{source.path} has the same content as {first[source.digest]}, so training rows "
                "would leak into validation. Leave one of them out."
            )
    return sources


def _identify(path: str, store_root: str) -> Source:
    size, mtime_ns = _stamp(path)
    # The change time catches a rewrite that keeps the size and puts the old date back.
    stamp = [size, mtime_ns, os.stat(path).st_ctime_ns]
    cache = storage.join(store_root, "digests", f"{fingerprint(path)}.json")
    if storage.exists(cache) and (known := storage.read_json(cache))["stamp"] == stamp:
        return Source(path, known["digest"], size, mtime_ns)
    source = Source(path, storage.digest(path), size, mtime_ns)
    source.check_unchanged()
    storage.write_json(cache, {"format_version": 1, "stamp": stamp, "digest": source.digest})
    return source


def _stamp(path: str) -> tuple[int, int]:
    if not os.path.isfile(path):
        raise UserError(f"{path} is gone, or is not a regular file. Give a file that stays put.")
    if not os.access(path, os.R_OK):
        raise UserError(f"{path} may not be read by this user. Check its permissions.")
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


def _files_under(path: str) -> Iterator[str]:
    if not os.path.isdir(path):
        yield path
        return
    for name in os.listdir(path):
        if not _is_marker(name):
            yield from _files_under(os.path.join(path, name))


def _is_marker(path: str) -> bool:
    return os.path.basename(path.rstrip("/")).startswith((".", "_"))


def _natural(path: str) -> tuple[list[str | int], str]:
    parts = re.split(r"([0-9]+)", path)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], path
