"""Criteo TSV to shards: beside Polars on one core, and on two cores beside one."""

import argparse
import gzip
import multiprocessing
import os
import pkgutil
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.comparison import Comparison, report

ROWS = 2_000_000
# Import paths, so that no library counts the cores before its process has been given them.
_OURS, _POLARS = "benchmarks.parsing:_to_shards", "benchmarks.baseline.polars_script:convert"
#: What is run, on which file, and on how many cores.
_SIDES = {
    "Polars": (_POLARS, "day_0", 1),
    "clickmill": (_OURS, "day_0", 1),
    "clickmill, two cores": (_OURS, "day_0", 2),
    "clickmill, two cores, gzip": (_OURS, "day_0.gz", 2),
}


def compare(rounds: int, rows: int = ROWS) -> list[Comparison]:
    from clickmill.data.sources.synthetic import write_criteo

    cpus = sorted(os.sched_getaffinity(0))
    sides = {name: side for name, side in _SIDES.items() if side[2] <= len(cpus)}
    rates: dict[str, list[float]] = {name: [] for name in sides}
    with tempfile.TemporaryDirectory(prefix="clickmill-bench-") as root, ExitStack() as stack:
        write_criteo(Path(root, "day_0.gz"), rows)
        with gzip.open(Path(root, "day_0.gz")) as packed, open(Path(root, "day_0"), "wb") as plain:
            shutil.copyfileobj(packed, plain)
        pools = {name: stack.enter_context(_on(cpus[: side[2]])) for name, side in sides.items()}
        # The first round pays for imports and for memory that was never touched.
        for counted in [False] + [True] * rounds:
            for name, (function, file, _) in sides.items():
                wall, cpu = pools[name].submit(_timed, function, Path(root, file)).result()
                if counted:
                    print(f"{name}: {wall:.2f} s, {cpu:.2f} s of CPU time")
                    rates[name].append(rows / wall)
        copy, parse, size = pools["clickmill"].submit(_limit, Path(root, "day_0")).result()
    stage = statistics.median(rates["clickmill"]) * size / rows
    print(
        f"On one core, a memory copy of the text takes {copy / 1e9:.1f} GB/s, the parser alone "
        f"{parse / 1e9:.2f} GB/s ({copy / parse:.0f}× slower), and the whole stage "
        f"{stage / 1e9:.2f} GB/s ({copy / stage:.0f}× slower)."
    )
    one, two = rates["clickmill"], rates.get("clickmill, two cores")
    lines = [Comparison("Criteo TSV to shards, one core", rates["Polars"], one, target=2)]
    return lines + ([Comparison("The same, two cores against one", one, two, 1.7)] if two else [])


@contextmanager
def _on(cpus: list[int]) -> Iterator[ProcessPoolExecutor]:
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, os.sched_setaffinity, (0, cpus)) as pool:
        yield pool


def _timed(function: str, log: Path) -> tuple[float, float]:
    convert, folder = pkgutil.resolve_name(function), log.with_name("out")
    os.sync()  # What the last side left unwritten is not this side's to wait for.
    wall, cpu = time.perf_counter(), time.process_time()
    convert(log, folder)
    seconds = time.perf_counter() - wall, time.process_time() - cpu
    shutil.rmtree(folder)
    return seconds


def _to_shards(log: Path, folder: Path) -> None:
    """The preprocess stage of a new work folder, with the file's digest and every fsync."""
    from benchmarks.stages import run_stages
    from clickmill.config.recipe import parse_recipe

    run_stages(folder, parse_recipe({"data": {"paths": [str(log)]}}), "preprocess")


def _limit(log: Path) -> tuple[float, float, int]:
    """Bytes per second of a copy and of the parser, on text too large for the cache."""
    import numpy as np

    from clickmill.data.readers.criteo import parse_clean
    from clickmill.data.readers.text import PIECE_BYTES, pieces

    with open(log, "rb") as file:
        texts = [*pieces(file, log.name, PIECE_BYTES, quoted=False)]
    target = np.ones(max(map(len, texts)), np.uint8)

    def rate(work: Callable[[bytes], object]) -> float:
        started = time.thread_time()
        for text in texts:
            work(text)
        return log.stat().st_size / (time.thread_time() - started)

    copy = rate(lambda text: np.copyto(target[: len(text)], np.frombuffer(text, np.uint8)))
    return copy, rate(lambda text: parse_clean(text, "\t", labelled=True)), log.stat().st_size


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.parsing", description=__doc__)
    parser.add_argument("--rows", type=int, default=ROWS, help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=3, help="report the median of this many")
    options = parser.parse_args()
    if options.rows < 1 or options.rounds < 1:
        parser.error("give at least one row and one round")
    return report(compare(options.rounds, options.rows))


if __name__ == "__main__":
    sys.exit(main())
