"""Finding the input files, and telling whether one has changed."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from clickmill.data import array_files, remote, urls
from clickmill.errors import UserError

_DAY_KEYS = ("day", "date", "dt", "ds")


@dataclass(frozen=True)
class Source:
    """An input file, as it was when the run began."""

    #: Its lasting name: an absolute path, or an address without credentials.
    path: str
    digest: str
    size: int
    mtime_ns: int
    #: Counted from 0 over the run's files.
    day: int = 0
    #: "data", or "val" or "test" for a file that is given as that split.
    role: str = "data"

    def check_unchanged(self) -> None:
        """A remote file is checked against its digest instead, when it is downloaded."""
        if not urls.is_remote(self.path):
            now = status(self.path)
            if (now.size, now.mtime_ns) != (self.size, self.mtime_ns):
                raise remote.changed(self.path)


def expand(patterns: Sequence[str]) -> list[str]:
    """The files behind paths, folders and globs. Each pattern's files are in natural order."""
    if not patterns:
        raise UserError("There is no data to read. Give --data PATH, or data.paths in the recipe.")
    files: dict[str, None] = {}
    for pattern in urls.conceal(patterns):
        matched = matches(pattern)
        if not matched:
            raise UserError(f"No file matches {pattern}. Check the path.")
        files |= dict.fromkeys(matched)
    return list(files)


def matches(pattern: str) -> list[str]:
    """The files behind one path, folder or glob, less hidden files and markers like _SUCCESS."""
    if urls.is_remote(pattern):
        found = [pattern] if urls.is_web(pattern) else remote.s3_matches(pattern)
        if any(map(array_files.is_array, found)):
            raise UserError(f"{pattern} has NumPy files, which are read from a disk. Copy them.")
        return sorted(found, key=_natural)
    if os.path.exists(pattern) and not os.path.isdir(pattern):
        found = [pattern]
    elif os.path.isdir(pattern):
        found = list(_files_under(pattern))
    else:
        hits = [hit for hit in glob.glob(pattern, recursive=True) if not _is_marker(hit)]
        found = [file for hit in hits for file in _files_under(hit)]
    return sorted(array_files.one_for_each_day([*map(os.path.abspath, found)]), key=_natural)


def day_of(path: str) -> str:
    """What a file's day is called: its Hive partition, its Spark folder, or its own path."""
    *folders, name = path.split("/")
    partitions = []
    while folders and re.match(r"\w+=", folders[-1]):
        partitions.append("/".join(folders))
        if folders.pop().partition("=")[0].lower() in _DAY_KEYS:
            return partitions[-1]
    if partitions:
        return partitions[0]
    return "/".join(folders) if re.match(r"part[-_.]([mr]-)?[0-9]", name) else path


def status(path: str) -> remote.Status:
    if urls.is_remote(path):
        return remote.status(path)
    found = [_stat(file) for file in array_files.members(path)]
    # The change time catches a rewrite that keeps the size and puts the old date back.
    version = " ".join(str(each.st_ctime_ns) for each in found)
    size, modified = sum(each.st_size for each in found), max(each.st_mtime_ns for each in found)
    return remote.Status(size, modified, version)


def _stat(path: str) -> os.stat_result:
    if not os.path.isfile(path):
        raise UserError(f"{path} is gone, or is not a regular file. Give a file that stays put.")
    if not os.access(path, os.R_OK):
        raise UserError(f"{path} may not be read by this user. Check its permissions.")
    return os.stat(path)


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
