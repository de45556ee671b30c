"""From a recipe's patterns to its sources.

Patterns are expanded to files, a schedule keeps those that are ready, the recipe chooses its days
among them, and each file that remains gets a digest.
"""

import glob
import os
import re
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from clickmill import storage
from clickmill.config.data import DataConfig
from clickmill.config.operations import ScheduleConfig
from clickmill.core import urls
from clickmill.core.errors import UserError
from clickmill.core.hashing import file_digest, fingerprint
from clickmill.core.manifests import Source
from clickmill.core.resources import cores
from clickmill.ingest import remote

# TorchRec's converters write three NumPy files for a day, which count as one source.
MULTI_HOT = "_sparse_multi_hot.npz"
#: Where a day has several, the first is read.
_IDS = ("_sparse.npy", "_sparse_contig_freq.npy", MULTI_HOT)
_OTHERS = ("_dense.npy", "_labels.npy")
_NAME = re.compile(f"(.*)({'|'.join(map(re.escape, (*_IDS, *_OTHERS)))})", re.DOTALL)
_DAY_KEYS = ("day", "date", "dt", "ds")
_MARKER = "_SUCCESS"
_EMPTY = "it is empty"


@dataclass(frozen=True)
class Survey:
    """The files that a scheduled run may read, and those that it must wait for."""

    #: Modification time by path, in the order of reading.
    ready: dict[str, float]
    #: The reason, by path.
    left_out: dict[str, str]


def find_sources(
    config: DataConfig,
    store_root: str,
    ready: Sequence[str] | None = None,
    warn: Callable[[str], None] = lambda message: None,
) -> tuple[Source, ...]:
    """The recipe's files in order: those of ``data.paths``, then validation, then test.

    ``ready`` stands in for the files of ``data.paths``; then there may also be none to read.
    """
    files = expand(config.paths) if ready is None else list(ready)
    val, test = (expand(paths) if paths else [] for paths in (config.val_paths, config.test_paths))
    if both := sorted({*val} & {*test}):
        raise UserError(f"{both[0]} is in data.val_paths and data.test_paths. Take it out of one.")
    for pattern in config.exclude:
        kept = [file for file in files if not is_named(file, pattern)]
        # No error, because an excluded day is deleted in the end, and a schedule must go on.
        if len(kept) == len(files):
            warn(f"data.exclude has {pattern!r}, which matches no file.")
        files = kept

    days: dict[str, list[str]] = {}
    held_out = {*val, *test}
    for file in files:
        if file not in held_out:
            days.setdefault(day_of(file), []).append(file)
    window = [file for day in [*days.values()][-(config.last_days or 0) :] for file in day]
    if not window and ready is not None:
        return ()
    if not window:
        raise UserError(
            "data.exclude, data.val_paths and data.test_paths leave no file of data.paths to "
            "train on. Narrow them."
        )
    roles = dict.fromkeys(window, "data") | dict.fromkeys(val, "val") | dict.fromkeys(test, "test")
    with ThreadPoolExecutor(cores()) as pool:
        sources = list(pool.map(lambda file: _identify(file, store_root), roles))
    # Parts without rows are often alike, so parts are compared once they have been parsed.
    refuse_copies((s.path, s.digest) for s in sources if s.size and day_of(s.path) == s.path)
    day_keys = {file: (role, day_of(file)) for file, role in roles.items()}
    numbers = {key: number for number, key in enumerate(dict.fromkeys(day_keys.values()))}
    return tuple(replace(s, day=numbers[day_keys[s.path]], role=roles[s.path]) for s in sources)


def expand(patterns: Sequence[str]) -> list[str]:
    """The files behind paths, folders and globs. Each pattern's files are in natural order."""
    if not patterns:
        raise UserError("There is no data to read. Give --data PATH, or data.paths in the recipe.")
    files: dict[str, None] = {}
    for pattern in urls.conceal(patterns):
        if not (matched := matches(pattern)):
            raise UserError(f"No file matches {pattern}. Check the path.")
        files |= dict.fromkeys(matched)
    return list(files)


def matches(pattern: str) -> list[str]:
    """The files behind one path, folder or glob, less hidden files and markers like _SUCCESS."""
    if urls.is_remote(pattern):
        found = [pattern] if urls.is_web(pattern) else remote.s3_matches(pattern)
        if any(map(is_array, found)):
            raise UserError(f"{pattern} has NumPy files, which are read from a disk. Copy them.")
        return sorted(found, key=_natural)
    hits = [pattern]
    if not os.path.exists(pattern):
        hits = [hit for hit in glob.glob(pattern, recursive=True) if not _is_marker(hit)]
    found = [os.path.abspath(file) for hit in hits for file in _files_under(hit)]
    return sorted(_one_for_each_day(found), key=_natural)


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


def _one_for_each_day(files: Sequence[str]) -> list[str]:
    """The local files, with one name in place of each day's arrays."""
    given = {*files}

    def name(file: str) -> str:
        if not (match := _NAME.fullmatch(file)):
            return file
        choices = [match[1] + suffix for suffix in _IDS]
        found = [each for each in choices if each in given] or [*filter(os.path.exists, choices)]
        # One that is not there yet is reported like any other missing file.
        return (found or choices)[0]

    return [*dict.fromkeys(map(name, files))]


def is_array(path: str) -> bool:
    """Whether this is the name of one of TorchRec's NumPy files."""
    return _NAME.fullmatch(path) is not None


def members(path: str) -> list[str]:
    """The files behind a source: itself, or ids, dense values and labels."""
    if not (match := _NAME.fullmatch(path)):
        return [path]
    others = [match[1] + suffix for suffix in _OTHERS]
    for other in others:
        if os.path.exists(path) and not os.path.exists(other):
            raise UserError(f"{path} needs {os.path.basename(other)} beside it. Copy or link it.")
    return [path, *others]


def survey(patterns: Sequence[str], schedule: ScheduleConfig) -> Survey:
    """Expand the patterns now. No match at all is a feed that has not begun, not an error."""
    matched = {pattern: matches(pattern) for pattern in patterns}
    if any(matched.values()) and not all(matched.values()):
        empty = next(pattern for pattern, files in matched.items() if not files)
        raise UserError(f"No file matches {empty}, so part of the data is missing. Check the path.")
    found = Survey({}, {})
    for files in matched.values():
        unmarked = _unmarked_folders(files, schedule.success_marker)
        for file in files:
            # A writer may rename its temporary file between the listing and this look.
            with suppress(FileNotFoundError):
                size, changed = _size_and_time(file)
                if os.path.dirname(file) in unmarked:
                    found.left_out[file] = f"its folder has no {_MARKER}"
                elif abs(time.time() - changed) < schedule.quiet_minutes * 60:
                    found.left_out[file] = f"it changed within {schedule.quiet_minutes:g} minutes"
                elif size == 0:
                    found.left_out[file] = _EMPTY
                else:
                    found.ready[file] = changed
    unfinished = {day_of(file) for file, why in found.left_out.items() if why != _EMPTY}
    for file in [file for file in found.ready if day_of(file) in unfinished]:
        del found.ready[file]
        found.left_out[file] = "another part of its day is not ready"
    return found


def _size_and_time(file: str) -> tuple[int | None, float]:
    if not urls.is_remote(file):
        return os.path.getsize(file), os.path.getmtime(file)
    found = status(file)
    # A web server need not say how long a file is.
    return found.size or (None if urls.is_web(file) else 0), found.mtime_ns / 1e9


def _unmarked_folders(files: Sequence[str], rule: str) -> set[str]:
    folders = {os.path.dirname(file) for file in files} if rule != "ignored" else set()
    unmarked = {folder for folder in folders if not storage.exists(f"{folder}/{_MARKER}")}
    return set() if rule == "auto" and unmarked == folders else unmarked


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


def is_named(file: str, pattern: str) -> bool:
    """Whether the pattern is the end of the file's path, or of a folder above it."""
    pattern = pattern.rstrip("/") if "://" in pattern else os.path.normpath(pattern)
    if f"/{pattern.lstrip('/')}/" in f"/{file}/":
        return True
    parts, depth = file.split("/"), pattern.count("/") + 1
    runs = ("/".join(parts[start : start + depth]) for start in range(len(parts)))
    return any(fnmatchcase(run, pattern) for run in runs)


def _identify(path: str, store_root: str) -> Source:
    """A digest is cached by path, size and modification time."""
    now = status(path)
    stamp = [now.size, now.mtime_ns, now.version]
    # An address's query may choose the file, so it is part of what the cache goes by.
    query = urls.reveal(path).partition("?")[2]
    cache = storage.join(store_root, "digests", f"{fingerprint(path + query)}.json")
    known = storage.read_json(cache) if now.version and storage.exists(cache) else {}
    if known.get("stamp") == stamp:
        return Source(path, known["digest"], now.size, now.mtime_ns)
    with remote.local_file(path) as local:
        digests = [file_digest(file) for file in members(local)]
    digest = digests[0] if len(digests) == 1 else fingerprint(digests)
    source = Source(path, digest, now.size, now.mtime_ns)
    check_unchanged(source)
    storage.write_json(cache, {"format_version": 1, "stamp": stamp, "digest": source.digest})
    return source


def status(path: str) -> remote.Status:
    """A local or remote source's size, time and version."""
    if urls.is_remote(path):
        return remote.status(path)
    found = [_stat(file) for file in members(path)]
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


def check_unchanged(source: Source) -> None:
    """Raise if the file has changed. A remote one is checked by its digest, when it is fetched."""
    if not urls.is_remote(source.path):
        now = status(source.path)
        if (now.size, now.mtime_ns) != (source.size, source.mtime_ns):
            raise remote.changed(source.path)


def refuse_copies(files: Iterable[tuple[str, Hashable]]) -> None:
    """Raise if two of these paths come with the same mark of their content."""
    first: dict[Hashable, str] = {}
    for path, content in files:
        if first.setdefault(content, path) != path:
            raise UserError(
                f"{path} has the same content as {first[content]}, so training rows would leak "
                "into validation. Leave one of them out."
            )
