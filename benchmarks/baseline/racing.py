"""What the sides of the GPU benchmark train, and how their steps are timed."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.workload import WARM_UP_STEPS, Architecture


@dataclass(frozen=True)
class Race:
    """What every side trains."""

    model: Architecture
    table_rows: list[int]
    device: str
    bf16: bool
    #: A file of batches, each with its dense values, embedding indices and labels.
    batches: Path
    #: How many steps are timed on batches that are on the device, and how many make an epoch.
    steps: int
    epoch_steps: int


@dataclass(frozen=True)
class Rates:
    """Rows a second."""

    step: float
    epoch: float

    def __str__(self) -> str:
        return f"{self.step:,.0f} rows a second in a step, and {self.epoch:,.0f} in an epoch"


def steps_per_second(step: Callable[[], object], count: int, device: str) -> float:
    """Time so many steps, after those of the warm-up, until the device has finished them."""
    times = []
    for steps in (WARM_UP_STEPS, count):
        for _ in range(steps):
            step()
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter())
    return count / (times[1] - times[0])


def race_baseline(
    race: Race, as_batch: Callable[..., Any], train: Callable[[Iterator[Any]], object]
) -> Rates:
    """Time a baseline. Its epoch reads nothing: the batches lie in pinned memory, and repeat."""
    stored: Sequence[Sequence[Tensor]] = torch.load(race.batches)
    on_host = [[t.pin_memory() if race.device == "cuda" else t for t in each] for each in stored]
    on_device = [[t.to(race.device) for t in each] for each in stored]

    def rate(tensors: Sequence[Sequence[Tensor]], steps: int) -> float:
        batches = itertools.cycle([as_batch(*each) for each in tensors])
        return len(stored[0][0]) * steps_per_second(lambda: train(batches), steps, race.device)

    return Rates(rate(on_device, race.steps), rate(on_host, race.epoch_steps))
