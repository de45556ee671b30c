"""How the time and memory of preprocess plus features grow with ten times the rows.

    python -m benchmarks.scaling FOLDER [--rows 2000000]

FOLDER keeps the generated logs for the next time, and needs about 5 kB for each of ``--rows``.
"""

import argparse
import multiprocessing
import shutil
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.stages import run_stages
from clickmill.core.resources import cores
from clickmill.data.sources.synthetic import write_criteo
from clickmill.operations.recipes import load_recipe

MOST_TIME_RATIO, MOST_MEMORY_RATIO, MOST_MEMORY = 12, 1.25, 1.5e9


def prepare(log: Path, root: Path) -> tuple[float, float]:
    """Seconds and CPU seconds from the raw file to the vocabulary, without the imports."""
    import clickmill.data.shards.preprocess
    import clickmill.modeling.features.stage  # noqa: F401

    recipe = load_recipe(None, [str(log)])
    started, used = time.perf_counter(), time.process_time()
    run_stages(root, recipe, "features")
    return time.perf_counter() - started, time.process_time() - used


def measure(log: Path) -> tuple[float, float, int]:
    """The times, and the most anonymous memory that any one process held; shards are cache."""
    root, peak = log.with_name("store"), 0
    shutil.rmtree(root, ignore_errors=True)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        job = pool.submit(prepare, log, root)
        while not job.done():
            peak = max([peak, *map(_anonymous, psutil.Process().children(recursive=True))])
            time.sleep(0.02)
    shutil.rmtree(root, ignore_errors=True)
    return *job.result(), peak


def _anonymous(process: psutil.Process) -> int:
    with suppress(psutil.NoSuchProcess):
        memory = process.memory_info()
        return memory.rss - memory.shared
    return 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=2_000_000, help="rows of the smaller log")
    parser.add_argument("--repeats", type=int, default=3, help="0 only generates the logs")
    options = parser.parse_args()
    logs = {rows: options.folder / f"{rows}.tsv" for rows in (options.rows, 10 * options.rows)}
    for rows, log in logs.items():
        if not log.exists():
            write_criteo(log, rows)
    if not options.repeats:
        return

    results = []
    for rows, log in logs.items():
        runs = [measure(log.absolute()) for _ in range(options.repeats)]
        times, cpu, peaks = zip(*runs, strict=True)
        results.append((statistics.median(times), max(peaks)))
        spread = ", ".join(f"{seconds:.1f}" for seconds in times)
        print(
            f"{rows:>11,} rows on {cores()} cores: {spread} s, {statistics.median(cpu):.1f} CPU s, "
            f"at most {max(peaks) / 1e6:.0f} MB",
            flush=True,
        )
    (short, small), (long, large) = results
    print(f"time: {long / short:.1f}× (limit {MOST_TIME_RATIO}×)")
    print(f"memory: {large / small:.2f}× (limit {MOST_MEMORY_RATIO}×, {MOST_MEMORY / 1e9} GB)")
    met = long <= MOST_TIME_RATIO * short and large <= min(MOST_MEMORY_RATIO * small, MOST_MEMORY)
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
