"""Which files the flags mean, and how their rows are split."""

import glob
import os
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from clickmill.data.array_files import MULTI_HOT
from clickmill.data.sources import day_of, expand
from clickmill.errors import UserError

_WAYS = ("in_memory_binary_criteo_path", "synthetic_multi_hot_criteo_path", "data", "random_data")
#: Batches of each split where random data has no limit, as in ``dlrm_main.py``.
_RANDOM_BATCHES = 10
#: With fewer rows, a split could lack clicks.
_LEAST_RANDOM_ROWS = 2000


def data_paths(flags: Namespace, scratch: Path, ranks: int) -> list[str]:
    """Generated files are only named here; ``generate`` writes them."""
    given = [f"--{way}" for way in _WAYS if getattr(flags, way)]
    if not given:
        raise UserError(
            "There is no data to read. Give --in_memory_binary_criteo_path FOLDER or --data PATH, "
            "or --random_data to try the command on generated rows."
        )
    if len(given) > 1:
        raise UserError(f"Give either {given[0]} or {given[1]}.")
    if flags.random_data:
        return [str(path) for path, _ in _random_days(flags, scratch, ranks)]
    if flags.data:
        return flags.data

    # Kaggle's folder also holds its test rows, which have no labels.
    stem = "train" if flags.dataset_name == "criteo_kaggle" else "day_*"
    if folder := flags.synthetic_multi_hot_criteo_path:
        return [os.path.join(glob.escape(folder), stem + MULTI_HOT)]
    folder = flags.in_memory_binary_criteo_path
    for name in (f"{stem}_sparse*.npy", f"{stem}.txt"):
        if glob.glob(pattern := os.path.join(glob.escape(folder), name)):
            return [pattern]
    return [folder]


def holds_out_last_day(flags: Namespace, paths: list[str]) -> bool:
    if flags.random_data:
        return True
    days = {*map(day_of, expand([os.path.expanduser(path) for path in paths]))}
    return flags.dataset_name == "criteo_1tb" and len(days) > 1


def generate(flags: Namespace, scratch: Path, ranks: int) -> None:
    from clickmill.data.synthetic import write_criteo

    for day, (path, rows) in enumerate(_random_days(flags, scratch, ranks)):
        if not path.exists():
            write_criteo(path, rows, day=day)


def _random_days(flags: Namespace, scratch: Path, ranks: int) -> Iterator[tuple[Path, int]]:
    def rows(limit: int | None, size: int) -> int:
        return max((limit or _RANDOM_BATCHES) * size * ranks, _LEAST_RANDOM_ROWS)

    limits = (flags.limit_val_batches, flags.limit_test_batches)
    held_out = max(rows(limit, flags.test_batch_size or flags.batch_size) for limit in limits)
    for day, count in enumerate((rows(flags.limit_train_batches, flags.batch_size), 2 * held_out)):
        yield scratch / f"day_{day}_{count}_rows.tsv", count
