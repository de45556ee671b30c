"""The accuracy gate, and the search for the smallest model that passes it.

The gate measures what quantizing costs on as many rows as its verdict needs. In the search, only
sizes and scores decide, so the choice is reproducible. Latency is only reported.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import cast

import numpy as np
import torch
from torch import nn

from clickmill.config.export import QuantizeConfig
from clickmill.core.errors import UserError
from clickmill.core.events import Events
from clickmill.metrics.counts import Metrics
from clickmill.metrics.evidence import shortage
from clickmill.metrics.paired import sample_sizes
from clickmill.modeling.evaluation.differences import Comparison
from clickmill.modeling.evaluation.measuring import LabelledRows, Score
from clickmill.modeling.evaluation.meter import MetricSpec
from clickmill.modeling.evaluation.trained import CheckpointSample
from clickmill.modeling.networks.network import Network
from clickmill.modeling.quantization.dense_layers import Int8Linear, Peaks, convert
from clickmill.modeling.quantization.packing import PRECISIONS, pack, row_bytes, unpacker
from clickmill.modeling.quantization.quantized_model import Precisions, tables_module

#: A rare label's AUC moves by chance with any rounding. So a label other than the main one may
#: also lose this many of its AUC's standard errors.
_SLACK = 0.1
#: How many mixtures of precisions are tried, from the smallest tables towards exact ones.
_MIXTURES = 6
_TIMED_ROWS = 256


@dataclass(frozen=True)
class Cost:
    """Metrics before and after quantizing, on the same rows, which have both classes."""

    before: Metrics
    after: Metrics
    #: What ``after`` was estimated from, unless it was measured on all rows.
    sample: Comparison | None = None

    @property
    def auc_loss(self) -> float:
        return cast(float, self.before["auc"]) - cast(float, self.after["auc"])

    @property
    def calibration_shift(self) -> float:
        return cast(float, self.after["calibration"]) / cast(float, self.before["calibration"]) - 1

    def violation(self, config: QuantizeConfig) -> str | None:
        """The first limit that is exceeded, in words, or None.

        With too few clicks the AUC is not judged. The shift needs no labels, so it always is.
        """
        record = self.sample and self.sample.record
        basis = f", going by {record}" if record else ""
        for _, name, cost, most in self._by_label(config):
            if cost.after["auc"] is None:
                continue
            if cost.auc_loss > most and not shortage(cost.before):
                return (
                    f"costs {cost.auc_loss:.2g} of validation AUC{name and f' for {name}'} "
                    f"({cost.before['auc']:.6f} to {cost.after['auc']:.6f}), more than "
                    f"quantize.max_auc_loss = {config.max_auc_loss:g}{basis}"
                )
            if abs(cost.calibration_shift) > config.max_calibration_shift:
                return (
                    f"changes the predicted {name or 'clicks'} by a share of "
                    f"{cost.calibration_shift:+.2g}, more than quantize.max_calibration_shift = "
                    f"{config.max_calibration_shift:g}{basis}"
                )
        return None

    def is_conclusive(self, config: QuantizeConfig) -> bool:
        """Whether more rows would very likely give the same verdict."""
        if self.sample is None:
            return True
        limits = []
        for label, _, cost, most in self._by_label(config):
            if cost.after["auc"] is None:
                return False
            paired = self.sample.paired(label)
            shift = abs(cost.calibration_shift) - config.max_calibration_shift
            limits += [(cost.auc_loss - most, paired.auc_stderr), (shift, paired.shift_stderr)]
        return self.sample.paired().decides(*limits)

    def _by_label(self, config: QuantizeConfig) -> Iterator[tuple[int, str, "Cost", float]]:
        """For each label with both classes: its index, name or "", cost and AUC limit."""
        yield 0, "", self, config.max_auc_loss
        for label, (name, after) in enumerate(self.after.get("labels", {}).items(), 1):
            if (before := self.before["labels"][name])["auc"] is not None:
                most = config.max_auc_loss + _SLACK * (before["auc_stderr"] or 0)
                yield label, name, Cost(before, after), most


@dataclass(frozen=True)
class Gate:
    """Measures quantized models against the trained one."""

    config: QuantizeConfig
    val: LabelledRows
    #: The trained model's metrics on all of ``val``.
    before: Metrics
    #: Loads the checkpoint, which takes a pass over it. Only a close verdict needs that.
    trained: Callable[[], Score]
    events: Events

    def cost_of(self, quantized: Score) -> Cost:
        """Measure on all rows, or for a large split on a sample that grows until conclusive."""
        val, events, label = self.val, self.events, "quantize (val)"
        if (known := val.scored) is None:
            return Cost(self.before, val.measure(quantized, events, label).metrics())
        for size in sample_sizes(known.rows.rows):
            rows = val.sample(size)
            if rows.drawn_from is None:
                return Cost(self.before, val.measure(quantized, events, label).metrics())
            is_known = size == known.rows.rows
            before = known.scores if is_known else rows.scores(self.trained(), events, label)[1]
            paired = rows.beside(before, quantized, events, label)
            cost = Cost(self.before, paired.estimate(known.whole), paired)
            if cost.is_conclusive(self.config):
                return cost
        if cost.after["auc"] is None:
            raise UserError(
                f"The gate's sample of {size:,} validation rows has only one class. Leave most "
                "non-clicks out of the logs, and set data.logged_negatives."
            )
        events.note(
            "gate",
            f"What quantizing costs is too close to a limit for any sample to be sure, so the "
            f"estimate decides. It comes from {paired.record}.",
        )
        return cost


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
