"""Run each stage's code on full-size metadata, and project its cost to a cluster."""

import argparse
import logging
import resource
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.table import Column, Table

from benchmarks.comparison import Figure, report
from benchmarks.scale import data
from benchmarks.scale.growth import MOST_GROWTH, Growth
from clickmill.core.resources import cores

Line = Figure | Growth
_PARTS = ("data", "reader", "model", "projection")
#: What one of 8 GPUs takes, if an epoch lasts 8 minutes.
_TRAINING_RATE = 1_100_000


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=_PARTS)
    options = parser.parse_args()
    # The libraries' warnings about their own internals would bury the results.
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    started, lines = time.perf_counter(), []
    with tempfile.TemporaryDirectory(prefix="clickmill-bench-") as root:
        for line in _measure(Path(root), options.only):
            if isinstance(line, Growth):
                costs = zip(line.seconds, line.sizes, strict=True)
                shown = ", ".join(f"{seconds:.3f} s for {size:,}" for seconds, size in costs)
                print(f"{line.name}: {shown} {line.unit}", flush=True)
                name = f"Growth of {line.name}, for ten times the {line.unit}"
                line = Figure(name, [line.factor], ".1f", most=MOST_GROWTH)
            lines.append(line)
    whose = (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    peak = sum(resource.getrusage(each).ru_maxrss for each in whose) * 1024 / 1e9
    minutes = (time.perf_counter() - started) / 60
    lines.append(Figure("Minutes of this benchmark", [minutes], ".1f", most=15))
    lines.append(Figure("Its peak memory with a child's, in GB", [peak], ".1f", most=16))
    return report(lines)


def _measure(root: Path, parts: list[str]) -> Iterator[Line]:
    if {"data", "reader"} & {*parts}:
        linked = data.full_shards(root / "shards")
    if "data" in parts:
        yield from data.measure_growth(root / "data", linked)
    if "reader" in parts:
        for batch_size, ranks in ((data.BATCH_SIZE, 8), (data.BATCH_SIZE, 32), (2048, 1)):
            name = f"The reader for one of {ranks} rank(s), batches of {batch_size:,}"
            rate = data.reader_rate(linked[1], batch_size, ranks)
            yield Figure(name, [rate], ",.0f", least=2_000_000)
        rate = data.pooled_rate(linked[1], cores()) / cores()
        yield Figure("One GPU's reader processes, for each core", [rate], ",.0f", least=2_000_000)
        slowdown = data.step_slowdown(linked[1], 8, _TRAINING_RATE)
        yield Figure("What the reader adds to a step's host time", [slowdown], ".0%", most=0.1)
    if "model" in parts:
        from benchmarks.scale import model

        checkpoints = model.small_chunks(root / "chunks")
        yield from model.measure_growth(root / "model", checkpoints)
    if "projection" in parts:
        yield from _project(root)


def _project(root: Path) -> Iterator[Line]:
    from benchmarks import saving
    from benchmarks.scale import model, projection

    costs, rates = saving.measure(root / "saving"), model.measure_rates(root / "rates")
    for name in saving.WORKS:
        yield Growth(f"train: {name}", "chunks", costs.chunks, getattr(costs, name))
    name = f"Quantizing on {cores()} cores, as a share of {cores()} times one"
    yield Figure(name, [rates.quantizing_efficiency], ".0%", least=0.5)
    print(
        f"One core scores {rates.scoring:,.0f} rows/s, verifies {rates.verifying / 1e9:.1f} GB/s, "
        f"quantizes {rates.quantizing / 1e9:.2f} GB/s, and saves and loads an export at "
        f"{rates.saving / 1e9:.2f} and {rates.loading / 1e9:.2f} GB/s."
    )
    both = [projection.project(gpus, costs, rates) for gpus in (8, 32)]
    columns = (Column(f"{each.gpus} GPUs", justify="right") for each in both)
    table = Table("A projection for mlperf, in seconds", *columns, box=None)
    table.add_row("Training", *(f"{each.training_seconds:.0f}" for each in both))
    table.add_row("Stalled by saves", *(f"{each.saves.stall_seconds:.1f}" for each in both))
    for part in both[0].parts:
        table.add_row(part, *(f"{each.parts[part]:.0f}" for each in both))
    table.add_row("After the last step", *(f"{sum(each.parts.values()):.0f}" for each in both))
    Console(width=110).print(table)
    print("It assumes:", *projection.assumptions(both[0]), sep="\n- ")
    stalled, minutes = both[0].saves.stall_share, sum(both[0].parts.values()) / 60
    yield Figure("Projected for 8 GPUs: stalled by saves", [stalled], ".1%", most=0.05)
    yield Figure("Projected for 8 GPUs: minutes to a version", [minutes], ".1f", most=15)


if __name__ == "__main__":
    sys.exit(main())
