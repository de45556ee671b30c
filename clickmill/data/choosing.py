"""Which files a recipe reads, and the day and role of each."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from clickmill.data import array_files, urls
from clickmill.data.config import DataConfig
from clickmill.data.identity import identify
from clickmill.data.sources import Source, day_of, expand, matches
from clickmill.errors import UserError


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
        kept = [file for file in files if not _is_named(file, pattern)]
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
    numbers: dict[tuple[str, int], int] = {}
    sources = []
    for source in identify([*roles], store_root):
        day = numbers.setdefault((roles[source.path], source.day), len(numbers))
        sources.append(replace(source, day=day, role=roles[source.path]))
    return tuple(sources)


def implied_settings(config: DataConfig) -> dict[str, Any]:
    """What ``[data]`` leaves unsaid about TorchRec's files, if its first path has such."""
    files: list[str] = []
    with suppress(OSError):  # Reading them reports it.
        if config.paths and not urls.is_remote(config.paths[0]):
            files = matches(config.paths[0])
    files = [file for file in files if not any(_is_named(file, each) for each in config.exclude)]
    if not files or not all(map(array_files.is_array, files)):
        return {}
    implied: dict[str, Any] = {"format": "torchrec"}
    if files[0].endswith(array_files.MULTI_HOT) and not config.lists:
        from clickmill.data.arrays import open_arrays

        with open_arrays(files[0]) as arrays:
            implied["lists"] = arrays.lists
    return implied


def _is_named(file: str, pattern: str) -> bool:
    """Whether the pattern is the end of the file's path, or of a folder above it."""
    pattern = pattern.rstrip("/") if "://" in pattern else os.path.normpath(pattern)
    if f"/{pattern.lstrip('/')}/" in f"/{file}/":
        return True
    parts, depth = file.split("/"), pattern.count("/") + 1
    runs = ("/".join(parts[start : start + depth]) for start in range(len(parts)))
    return any(fnmatchcase(run, pattern) for run in runs)
