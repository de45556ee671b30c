"""Expands a path, a folder or a glob into data files, on a disk, in S3 or in a Delta table."""

import glob
import os
import re
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import takewhile

from clickmill.core import urls
from clickmill.core.errors import UserError
from clickmill.data.files import remote
from clickmill.data.files.delta import Table, column_names, open_table
from clickmill.data.files.partitions import is_hidden, natural, table_root

# TorchRec's converters write three NumPy files for a day, which count as one source.
MULTI_HOT = "_sparse_multi_hot.npz"
#: The endings of the ids' file. Where a day has several, the first is read.
_IDS = ("_sparse.npy", "_sparse_contig_freq.npy", MULTI_HOT)
_OTHERS = ("_dense.npy", "_labels.npy")
_NAME = re.compile(f"(.*)({'|'.join(map(re.escape, (*_IDS, *_OTHERS)))})", re.DOTALL)
SUCCESS = "_SUCCESS"
#: EMR and Glue leave an empty object with this ending beside each folder.
FOLDER_MARKER = "_$folder$"
#: For each table format, its metadata folder and a pattern for a file in that folder. A table in
#: several formats is read as the first.
_FORMATS = {
    "Delta": ("_delta_log", ".+"),
    "Hudi": (".hoodie", ".+"),
    "Iceberg": ("metadata", r".*\.metadata\.json(\.gz)?|snap-.*\.avro|.*-m[0-9]+\.avro"),
}
_TABLE_PART = re.compile(r"(.*)/(_delta_log|\.hoodie|metadata)/([^/]*)")


@dataclass(frozen=True)
class ListedFile:
    """A data file that a pattern matches."""

    path: str
    #: The file's metadata, if the listing had it.
    status: remote.RemoteStatus | None = None
    #: The Delta table that the file belongs to, if any.
    table: Table | None = None


class Lister:
    """Expands patterns, and caches what it learns about the folders that it visits."""

    def __init__(self) -> None:
        #: The ``_$folder$`` objects that were skipped.
        self.folder_markers: list[str] = []
        #: The date from which the listing is complete, if a window cut it short.
        self.since = ""
        self._tables: dict[str, Table | None] = {}
        self._objects: remote.Objects = {}
        self._listed: set[str] = set()
        self._table_metadata: dict[str, list[str]] = {}
        self._markers: dict[str, float | None] = {}

    def files(
        self, pattern: str, window: remote.DateWindow | None = None, root: str = ""
    ) -> list[ListedFile]:
        """The pattern's files in natural order, without hidden files and markers like _SUCCESS.

        With a window, S3's older folders are not listed. Their dates are read below ``root``.
        """
        is_remote = urls.is_remote(pattern)
        if urls.is_web(pattern):
            found = [ListedFile(pattern)]
        elif table := self._table_at(fixed_folder(pattern)):
            found = _in_table(table, pattern)
        else:
            paths = self._in_s3(pattern, window, root) if is_remote else _on_disk(pattern)
            self.folder_markers += [path for path in paths if path.endswith(FOLDER_MARKER)]
            paths = [path for path in paths if not path.endswith(FOLDER_MARKER)]
            tables = {path: self._table_at(path.rpartition("/")[0]) for path in paths}
            found = [ListedFile(p, self._objects.get(p)) for p in paths if not tables[p]]
            for table in filter(None, dict.fromkeys(tables.values())):
                found += _in_table(table, pattern)
        if is_remote and any(is_array(file.path) for file in found):
            raise UserError(f"{pattern} has NumPy files, which are read from a disk. Copy them.")
        return sorted(found, key=lambda file: natural(file.path))

    def success_time(self, folder: str) -> float | None:
        """When the folder's _SUCCESS was written, if it has one."""
        if folder not in self._markers:
            marker = f"{folder}/{SUCCESS}"
            self._markers[folder] = None
            # The rights on a bucket may not reach above the data.
            with suppress(FileNotFoundError, UserError):
                if known := self._objects.get(marker):
                    self._markers[folder] = known.mtime_ns / 1e9
                elif not (urls.is_web(folder) or self._was_listed(folder)):
                    self._markers[folder] = status(marker).mtime_ns / 1e9
        return self._markers[folder]

    def table_columns(self, path: str) -> list[str]:
        """The columns of the Delta table that a file lies in. Empty for any other file."""
        folders = () if urls.is_web(path) else folders_up(os.path.dirname(_absolute(path)))
        root = next((each for each in folders if self._format_of(each) == "Delta"), None)
        return column_names(root) if root else []

    def _in_s3(self, pattern: str, window: remote.DateWindow | None, root: str) -> list[str]:
        folder = fixed_folder(pattern)
        if window:
            objects, since = remote.recent(folder, root, window)
            self.since = max(self.since, since or "")
        else:
            objects = dict(remote.entries(folder))
        if not objects and folder == pattern and pattern.count("/") > 2:
            with suppress(FileNotFoundError):
                self._objects[pattern] = remote.status(pattern)
                return [pattern]
        self._objects |= objects
        self._listed.add(folder)
        for match in filter(None, map(_TABLE_PART.match, objects)):
            self._table_metadata.setdefault(f"{match[1]}/{match[2]}", []).append(match[3] or "/")
        # As on a disk, a name that exists is taken literally, and not as a glob.
        named = re.compile(f"{re.escape(_absolute(pattern))}(/.*)?", re.DOTALL)
        wanted = named if any(map(named.fullmatch, objects)) else _as_regex(pattern)
        found = filter(wanted.fullmatch, objects)
        return [p for p in found if not any(map(is_hidden, p[len(folder) + 1 :].split("/")))]

    def _was_listed(self, folder: str) -> bool:
        return any(each in self._listed for each in folders_up(folder))

    def _table_at(self, folder: str) -> Table | None:
        """The Delta table that a folder is, or lies in. Other tables are refused."""
        if folder in ("", "s3:/"):
            return None
        if folder not in self._tables:
            table = self._table_at(folder.rpartition("/")[0])
            kind = None if table else self._format_of(folder)
            if kind and kind != "Delta":
                raise UserError(
                    f"{folder} is an Apache {kind} table. Its files include rows that were "
                    "replaced or deleted, so clickmill does not read it. Export its current rows "
                    "to a new folder, as Parquet or as a Delta table, and give that folder."
                )
            self._tables[folder] = open_table(folder) if kind else table
        return self._tables[folder]

    def _format_of(self, folder: str) -> str | None:
        for kind, (name, content) in _FORMATS.items():
            inner = f"{folder}/{name}"
            names = self._table_metadata.get(inner, [])
            with suppress(OSError, UserError):  # The rights may not reach above the data.
                if not urls.is_remote(folder):
                    names = os.listdir(inner)
                elif not self._was_listed(folder):
                    first_page = remote.entries(inner, most_pages=1, Delimiter="/")
                    names = [address[len(inner) + 1 :] for address, _ in first_page]
            if any(re.fullmatch(content, each) for each in names):
                return kind
        return None


def matches(pattern: str) -> list[str]:
    """The paths of the data files behind one path, folder or glob."""
    return [file.path for file in Lister().files(pattern)]


def fixed_folder(pattern: str) -> str:
    """The absolute pattern, cut at the last slash before its first wildcard."""
    fixed = re.split(r"[*?[]", pattern)[0]
    if fixed == pattern or urls.is_web(pattern) or os.path.exists(pattern):
        return _absolute(pattern)
    if not urls.is_remote(pattern):
        return _absolute(os.path.dirname(fixed))
    if fixed.count("/") < 3:
        raise UserError(f"{pattern} has a wildcard in the bucket's name. Name one bucket.")
    return fixed.rpartition("/")[0]


def common_root(patterns: Sequence[str], files: Sequence[str] = ()) -> str:
    """The patterns' common folder. Dates are read below it: one above it dates a copy or a run."""
    given = {*files}
    folders = [fixed_folder(pattern) for pattern in patterns]
    parts = [folder.split("/")[: -1 if folder in given else None] for folder in folders]
    shared = takewhile(lambda names: len({*names}) == 1, zip(*parts, strict=False))
    return table_root("/".join(names[0] for names in shared))


def folders_up(folder: str) -> Iterator[str]:
    """The folder and its ancestors."""
    while folder not in ("", "s3:/"):
        yield folder
        folder = folder.rpartition("/")[0]


def _absolute(pattern: str) -> str:
    return (pattern if urls.is_remote(pattern) else os.path.abspath(pattern)).rstrip("/")


def _as_regex(pattern: str) -> re.Pattern[str]:
    """A regex for the paths that the pattern names, and for everything under them."""
    folder = fixed_folder(pattern)
    marks = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    words = re.split(r"(\*\*/|\*\*|\*|\?|\[!?[^]/]+\])", _absolute(pattern)[len(folder) :])
    words[::2] = map(re.escape, words[::2])
    words[1::2] = [marks.get(wildcard) or _as_set(wildcard) for wildcard in words[1::2]]
    return re.compile(f"{re.escape(folder)}{''.join(words)}(/.*)?", re.DOTALL)


def _as_set(word: str) -> str:
    members = "-".join(map(re.escape, word[1:-1].removeprefix("!").split("-")))
    return f"[^/{members}]" if word[1] == "!" else f"[{members}]"


def _in_table(table: Table, pattern: str) -> list[ListedFile]:
    """The table's files that a pattern matches. It may choose partitions, but not file names."""
    chosen = {*filter(_as_regex(pattern).fullmatch, table.files)}
    folders = {os.path.dirname(path) for path in chosen}
    is_partial = any(os.path.dirname(path) in folders for path in table.files.keys() - chosen)
    is_one_file = _absolute(pattern) in chosen
    if (is_partial and not is_one_file) or (not chosen and os.path.isfile(pattern)):
        raise UserError(
            f"{pattern} picks files of the Delta table {table.root} by their names, and those are "
            "not its current rows. Give the table's folder, or whole partitions of it."
        )
    return [ListedFile(path, table.files[path], table) for path in chosen]


def _on_disk(pattern: str) -> list[str]:
    hits = [pattern]
    if not os.path.exists(pattern):
        hits = glob.glob(pattern, recursive=True)
        hits = [hit for hit in hits if not is_hidden(os.path.basename(hit.rstrip("/")))]
    files = dict.fromkeys(file for hit in hits for file in _files_under(os.path.abspath(hit)))
    return [*dict.fromkeys(_source_name(file, files) for file in files)]


def _files_under(path: str) -> Iterator[str]:
    if not os.path.isdir(path):
        yield path
        return
    for name in os.listdir(path):
        if not is_hidden(name):
            yield from _files_under(os.path.join(path, name))


def _source_name(file: str, listed: Container[str]) -> str:
    """The file itself, or for any of a day's TorchRec files, the one with the ids."""
    if not (match := _NAME.fullmatch(file)):
        return file
    choices = [match[1] + suffix for suffix in _IDS]
    found = [each for each in choices if each in listed] or [*filter(os.path.exists, choices)]
    # An ids file that is not there yet is reported like any other missing file.
    return (found or choices)[0]


def is_array(path: str) -> bool:
    """Whether this is the name of one of TorchRec's NumPy files."""
    return _NAME.fullmatch(path) is not None


def members(path: str) -> list[str]:
    """The files that make up a source: the file itself, or TorchRec's ids, dense and labels."""
    if not (match := _NAME.fullmatch(path)):
        return [path]
    others = [match[1] + suffix for suffix in _OTHERS]
    for other in others:
        if os.path.exists(path) and not os.path.exists(other):
            raise UserError(f"{path} needs {os.path.basename(other)} beside it. Copy or link it.")
    return [path, *others]


def is_named(file: str, pattern: str) -> bool:
    """Whether the pattern is the end of the file's path, or of a folder above it."""
    pattern = pattern.rstrip("/") if "://" in pattern else os.path.normpath(pattern)
    if f"/{pattern.lstrip('/')}/" in f"/{file}/":
        return True
    parts, depth = file.split("/"), pattern.count("/") + 1
    runs = ("/".join(parts[start : start + depth]) for start in range(len(parts)))
    return any(fnmatchcase(run, pattern) for run in runs)


def status(path: str) -> remote.RemoteStatus:
    """A local or remote source's size, time and version."""
    if urls.is_remote(path):
        return remote.status(path)
    found = [_stat(file) for file in members(path)]
    # The change time catches a rewrite that keeps the size and puts the old date back.
    version = " ".join(str(each.st_ctime_ns) for each in found)
    size, modified = sum(each.st_size for each in found), max(each.st_mtime_ns for each in found)
    return remote.RemoteStatus(size, modified, version)


def _stat(path: str) -> os.stat_result:
    if not os.path.isfile(path):
        raise UserError(f"{path} is gone, or is not a regular file. Give one that stays in place.")
    if not os.access(path, os.R_OK):
        raise UserError(f"{path} may not be read by this user. Check its permissions.")
    return os.stat(path)
