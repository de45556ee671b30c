"""Measure clickmill beside its baselines, and fail if a target is missed."""

import argparse
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from benchmarks import accuracy, idle_run, parsing, pipeline, sharing, sweep, time_to_auc
from benchmarks.comparison import Comparison, Figure, report
from clickmill.core.resources import bf16_instructions, cores

_LEAST_ROWS = 100_000
_PARTS: dict[str, Callable[[argparse.Namespace], Sequence[Comparison | Figure]]] = {
    "parsing": lambda options: parsing.compare(options.rounds),
    "pipeline": lambda options: pipeline.compare(options.rounds, options.rows),
    "sharing": lambda options: sharing.compare(options.rounds),
    "rivals": lambda options: time_to_auc.compare(options.rounds),
    "sweep": lambda options: sweep.compare(options.real) if options.real else [],
    "accuracy": lambda options: [accuracy.compare(options.real)] if options.real else [],
    "idle": lambda options: [idle_run.compare(options.rounds)],
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--rows", type=int, default=5_000_000, help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=3, help="report the median of this many")
    parser.add_argument("--only", nargs="*", choices=_PARTS, default=[*_PARTS])
    parser.add_argument("--real", type=Path, help="a file of real rows, for the accuracy line")
    options = parser.parse_args()
    if options.rows < _LEAST_ROWS or options.rounds < 1:
        parser.error(f"give at least {_LEAST_ROWS} rows and one round")
    bf16 = ", ".join(bf16_instructions()) or "none"
    print(f"{options.rows:,} rows, {cores()} cores, BF16 instructions: {bf16}", flush=True)

    started, others = time.perf_counter(), _cpu_seconds_of_others()
    lines = [line for part in options.only for line in _PARTS[part](options)]
    if not options.real:
        print("The accuracy and sweep lines need real rows: give --real FILE.")
    busy = (_cpu_seconds_of_others() - others) / (time.perf_counter() - started)
    print(
        f"Other processes took {max(busy, 0):.2f} cores. Trust the ratios only if that is near 0."
    )
    return report(lines)


def _cpu_seconds_of_others() -> float:
    machine = psutil.cpu_times()
    return machine.user + machine.nice + machine.system + machine.steal - sum(os.times()[:4])
