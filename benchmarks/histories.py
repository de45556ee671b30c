"""Histories at scale: time against the number of events, memory, and the cost of one more night."""

import argparse
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from benchmarks.comparison import Figure, report
from benchmarks.processes import in_new_process
from benchmarks.stages import run_stages
from clickmill.config.recipe import parse_recipe

_DAYS, _EVENTS_PER_USER, _ITEMS = 20, 20, 100_000
#: Only some nights renew the summary, so the figure is a mean over several.
_NIGHTS = 6
_FIRST_DAY = np.datetime64("2030-01-01")
_HISTORIES = {
    "seen": {"of": "item", "by": "user", "last": 30},
    "clicked": {"of": "item", "by": "user", "last": 30, "where": {"click": 1}},
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.histories", description=__doc__)
    parser.add_argument("--events", type=int, default=20_000_000, help="of the larger log")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    growth, memory, night = [], [], []
    for _ in range(arguments.rounds):
        small, _, _ = _first_run_and_nights(arguments.events // 10, 0)
        large, nights, peak = _first_run_and_nights(arguments.events, _NIGHTS)
        each = ", ".join(f"{seconds:.2f}" for seconds in nights)
        print(f"A tenth: {small:.1f} s. All: {large:.1f} s. Further nights: {each} s.")
        growth.append(large / small)
        memory.append(peak / 1e9)
        night.append(float(np.mean(nights)) / (large / _DAYS))
    return report(
        [
            Figure(f"Time of {arguments.events:,} events over a tenth's", growth, ".1f", most=12),
            Figure("Peak memory, GB", memory, ".2f", most=4),
            Figure("One more night over its share", night, ".2f", most=2),
        ]
    )


def write_day(folder: Path, day: int, events: int) -> None:
    """One day's file of a log with so many events in all. Items' popularity is skewed."""
    random, rows, date = np.random.default_rng(day), events // _DAYS, _FIRST_DAY + day
    columns = {
        "time": date + np.sort(random.integers(86_400_000, size=rows)).astype("timedelta64[ms]"),
        "user": random.integers(events // _EVENTS_PER_USER, size=rows),
        "item": (_ITEMS * random.random(rows) ** 3).astype(int),
        "click": (random.random(rows) < 0.25).astype(np.int8),
    }
    folder.mkdir(exist_ok=True)
    pyarrow.parquet.write_table(pa.table(columns), folder / f"{date}.parquet")


def preprocess(work: Path) -> tuple[float, int]:
    """The seconds of the preprocess stage, parsing included, and this process's peak memory.

    A tiny log goes first, so that loading the libraries is in no figure.
    """
    with tempfile.TemporaryDirectory() as tiny:
        for day in range(2):
            write_day(Path(tiny, "logs"), day, 20_000)
        _run(Path(tiny))
    started = time.perf_counter()
    _run(work)
    return time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _run(work: Path) -> None:
    data = {"paths": [str(work / "logs")], "label": "click", "time": "time"}
    data |= {"categories": ["user", "item"]}
    recipe = parse_recipe({"data": data, "features": {"histories": _HISTORIES}})
    run_stages(work / "store", recipe, "preprocess")


def _first_run_and_nights(events: int, nights_wanted: int) -> tuple[float, list[float], int]:
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        for day in range(_DAYS):
            write_day(work / "logs", day, events)
        first, peak = in_new_process("benchmarks.histories:preprocess", work)
        nights = []
        for day in range(_DAYS, _DAYS + nights_wanted):
            write_day(work / "logs", day, events)
            seconds, nights_peak = in_new_process("benchmarks.histories:preprocess", work)
            nights.append(seconds)
            peak = max(peak, nights_peak)
    return first, nights, peak


if __name__ == "__main__":
    sys.exit(main())
