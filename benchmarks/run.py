"""Measure clickmill beside the baseline, and fail if a target is missed."""

import argparse
import logging
import multiprocessing
import os
import pkgutil
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import psutil

from benchmarks.comparison import Comparison, report
from benchmarks.workload import DAYS, Training, Workload
from clickmill.doctor import bf16_instructions
from clickmill.resources import cores

T = TypeVar("T")

# Import paths, so that neither side's libraries are loaded in the other's process.
_PREPROCESS = {
    "baseline": "benchmarks.baseline.preprocess:preprocess",
    "clickmill": "benchmarks.product:preprocess",
}
_TRAIN = {"baseline": "benchmarks.baseline.train:train", "clickmill": "benchmarks.product:train"}
_WARM_UP_ROWS = 100 * DAYS


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--rows", type=int, default=1_056_000, help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=1, help="report the median of this many")
    options = parser.parse_args()
    if options.rows < _WARM_UP_ROWS or options.rounds < 1:
        parser.error(f"give at least {_WARM_UP_ROWS} rows and one round")
    bf16 = bf16_instructions()
    print(f"{options.rows:,} rows, {cores()} cores, BF16 instructions: {', '.join(bf16) or 'none'}")

    started, others = time.perf_counter(), _cpu_seconds_of_others()
    preparing: dict[str, list[float]] = {side: [] for side in _PREPROCESS}
    training: dict[str, list[Training]] = {side: [] for side in _TRAIN}
    with tempfile.TemporaryDirectory(prefix="clickmill-bench-") as root:
        workload = Workload(Path(root, "logs"), options.rows)
        workload.generate()
        for _ in range(options.rounds):
            with tempfile.TemporaryDirectory(dir=root) as folder:
                for side in preparing:
                    rate = _in_new_process(_preprocess, side, workload, Path(folder, side))
                    preparing[side].append(rate)
                for side in training:
                    result = _in_new_process(_train, side, workload, Path(folder, side))
                    training[side].append(result)

    busy = (_cpu_seconds_of_others() - others) / (time.perf_counter() - started)
    print(
        f"Other processes took {max(busy, 0):.2f} cores. Trust the ratios only if that is near 0."
    )
    baseline, ours = training["baseline"], training["clickmill"]
    if (baseline[0].rows, baseline[0].device) != (ours[0].rows, ours[0].device):
        sys.exit(f"The two sides did different work:\n  {baseline[0]}\n  {ours[0]}")
    return report(
        [
            Comparison(
                "Raw files to shards and vocabulary",
                preparing["baseline"],
                preparing["clickmill"],
                target=15,
            ),
            Comparison(
                f"Training DLRM, dim {workload.embedding_dim}",
                [result.rate for result in baseline],
                [result.rate for result in ours],
                target=2 if bf16 and ours[0].device == "cpu" else 1,
            ),
        ]
    )


def _cpu_seconds_of_others() -> float:
    machine = psutil.cpu_times()
    return machine.user + machine.nice + machine.system + machine.steal - sum(os.times()[:4])


def _in_new_process(function: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _quieten) as pool:
        return pool.submit(function, *arguments).result()


def _quieten() -> None:
    """TorchRec's warnings about its own internals would bury the results."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


def _preprocess(side: str, workload: Workload, folder: Path) -> float:
    # A first pass over a few other rows takes imports and other one-off costs out of the time.
    small = replace(workload, logs=folder.with_suffix(".logs"), rows=_WARM_UP_ROWS)
    small.generate()
    started = time.perf_counter()
    preprocess = pkgutil.resolve_name(_PREPROCESS[side])
    preprocess(small, folder.with_suffix(".warm"))
    warm = time.perf_counter()
    preprocess(workload, folder)
    seconds = time.perf_counter() - warm
    print(f"{side:>9} preprocessed in {seconds:.2f} s, after {warm - started:.1f} s of start-up")
    return workload.rows / seconds


def _train(side: str, workload: Workload, folder: Path) -> Training:
    result: Training = pkgutil.resolve_name(_TRAIN[side])(workload, folder)
    print(
        f"{side:>9} trained on {result.rows:,} rows in {result.seconds:.1f} s ({result.device}, "
        f"{result.precision}, {result.table_rows:,} table rows), "
        f"validation AUC {result.val_auc:.4f}"
    )
    return result
