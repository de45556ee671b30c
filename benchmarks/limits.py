"""How fast training could be if it did nothing but multiply matrices."""

import time
from dataclasses import asdict

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.workload import Architecture, Training
from clickmill.config.model import ModelConfig
from clickmill.modeling.networks.network import Network
from clickmill.schema.columns import CRITEO


def most_rows_per_second(model: Architecture, like: Training) -> float:
    numbers, tables = len(CRITEO.dense), len(CRITEO.sparse)
    network = Network(ModelConfig(**asdict(model)), numbers, tables)
    with FlopCounterMode(display=False) as counter:
        network(network.zero_inputs(1)).sum().backward()
    return _peak(like) / counter.get_total_flops()


def _peak(like: Training) -> float:
    """Operations per second in the fastest of some large products."""
    size = 8192 if like.device == "cuda" else 2048
    dtype = torch.bfloat16 if like.precision == "bf16" else torch.float32
    matrix, times = torch.randn(size, size, device=like.device).to(dtype), []
    for _ in range(10):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)
