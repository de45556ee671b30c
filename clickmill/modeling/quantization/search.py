"""The search for the smallest model that passes the accuracy gate.

Only sizes and scores decide, so the choice is reproducible. Latency is only reported.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np
import torch
from torch import nn

from clickmill.config.export import QuantizeConfig
from clickmill.core.events import Events
from clickmill.modeling.evaluation.meter import MetricSpec
from clickmill.modeling.evaluation.trained import CheckpointSample
from clickmill.modeling.networks.network import Network
from clickmill.modeling.quantization.dense_layers import Int8Linear, Peaks, convert
from clickmill.modeling.quantization.gate import Cost
from clickmill.modeling.quantization.packing import PRECISIONS, pack, row_bytes, unpacker
from clickmill.modeling.quantization.quantized_model import Precisions, tables_module

#: How many mixtures of precisions are tried, from the smallest tables towards exact ones.
_MIXTURES = 6
_TIMED_ROWS = 256


@dataclass(frozen=True)
class Candidate:
    """A choice of precisions, with its size, its cost in accuracy and its latency."""

    plan: Precisions
    weight_bytes: int
    cost: Cost
    microseconds_per_row: float


def measure_candidates(
    sample: CheckpointSample, peaks: Peaks, config: QuantizeConfig, spec: MetricSpec, events: Events
) -> list[Candidate]:
    """The plans that the recipe allows, measured on the sample's rows, smallest first."""
    sizes = [table.rows for table in sample.checkpoint.tables]
    dim, slot_tables = sample.weight.shape[1], sample.model.encoder.slot_tables()
    precisions = PRECISIONS if config.precision == "auto" else (config.precision,)
    packed = {each: pack(sample.weight, each) for each in precisions}
    costs = np.outer(sizes, [row_bytes(each, dim) for each in precisions])
    mixtures = [(each,) * len(sizes) for each in precisions]
    if config.precision == "auto":
        rounded = [unpacker(each, packed[each], dim) for each in precisions]
        picks = list_mixtures(_sensitivity(sample, rounded), costs)
        mixtures += [tuple(precisions[number] for number in pick) for pick in picks]
    # bf16 is never chosen, because on a CPU without its instructions it is the slowest by far.
    denses = ("fp32", "int8") if config.dense_choice == "auto" else (config.dense_choice,)
    networks = {each: convert(sample.model.network, each, peaks, Int8Linear) for each in denses}

    metrics = partial(spec.metrics, sample.rows)
    before, candidates = metrics(sample.scores()), []
    plans = [Precisions(*each) for each in product(dict.fromkeys(mixtures), denses)]
    for done, plan in enumerate(plans, 1):
        tables = tables_module(packed, [0] * len(sizes), plan.tables, dim, slot_tables)
        network = networks[plan.dense]
        size = sum(n * row_bytes(each, dim) for n, each in zip(sizes, plan.tables, strict=True))
        size += sum(tensor.nbytes for tensor in network.state_dict().values())
        cost = Cost(before, metrics(sample.scores(tables, network)))
        latency = _microseconds_per_row(sample, tables, network)
        candidates.append(Candidate(plan, size, cost, latency))
        events.progress("quantize (search)", done, len(plans), "candidates")
    return sorted(candidates, key=lambda candidate: candidate.weight_bytes)


def list_mixtures(sensitivity: np.ndarray, costs: np.ndarray) -> list[tuple[int, ...]]:
    """The smallest mixtures of precisions that each about halve the error of the one before.

    Both arrays are ``[tables, precisions]``.
    """
    mixtures: list[tuple[int, ...]] = []
    tables, choice, most = np.arange(len(costs)), costs.argmin(axis=1), np.inf
    while len(mixtures) < _MIXTURES:
        if (error := sensitivity[tables, choice].sum()) <= most:
            mixtures.append(tuple(choice.tolist()))
            most = error / 2
        # Greedily make the upgrade that removes the most error for its bytes.
        removed = sensitivity[tables, choice, None] - sensitivity
        gains = removed / np.maximum(costs - costs[tables, choice, None], 1)
        table, precision = np.unravel_index(gains.argmax(), gains.shape)
        if not gains[table, precision] > 0:
            break
        choice[table] = precision
    return mixtures


def _sensitivity(sample: CheckpointSample, rounded: Sequence[nn.Module]) -> np.ndarray:
    """The KL divergence of the predictions for each table and precision, from the gradient.

    Unlike a change in AUC it needs no labels, so it is steady even for a small table.
    """
    slot_tables = sample.model.encoder.slot_tables()
    sensitivity = torch.zeros(int(slot_tables.max()) + 1, len(rounded), dtype=torch.float64)
    for part in sample.parts():
        places = sample.places[part]
        exact = sample.weight[places].requires_grad_()
        with torch.enable_grad():
            by_label = sample.forward(part, exact, sample.model.network).view(len(exact), -1).T
            gradients = [torch.autograd.grad(s.sum(), exact, retain_graph=True) for s in by_label]
        exact = exact.detach()
        errors = [rows(places.flatten()).view_as(exact) - exact for rows in rounded]
        for scores, (slopes,) in zip(by_label.detach(), gradients, strict=True):
            variances = (scores * (1 - scores)).clamp(min=1e-9)
            for column, error in enumerate(errors):
                moves = torch.zeros(len(exact), len(sensitivity))
                moves.index_add_(1, slot_tables, (slopes * error).sum(dim=2))
                sensitivity[:, column] += (moves**2 / (2 * variances[:, None])).sum(dim=0)
    return sensitivity.numpy()


def _microseconds_per_row(sample: CheckpointSample, tables: nn.Module, network: Network) -> float:
    part, threads, times = slice(_TIMED_ROWS), torch.get_num_threads(), []
    torch.set_num_threads(1)
    try:
        for _ in range(7):
            started = time.thread_time()
            scores = sample.forward(part, tables(sample.places[part]), network)
            times.append(time.thread_time() - started)
    finally:
        torch.set_num_threads(threads)
    return 1e6 * min(times) / len(scores)
