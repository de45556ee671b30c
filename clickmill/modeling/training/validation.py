"""Measuring the model on held-out rows, during training and at its end."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from clickmill.core.errors import DivergedError
from clickmill.core.events import Events
from clickmill.data.shards.row_sets import RowSet
from clickmill.formats.manifests import TrainManifest
from clickmill.metrics.counts import MOST_SCORES, PROBABILITY_CLIP, Metrics, ScoreCounts
from clickmill.modeling.checkpoints.tensors import Checkpoint
from clickmill.modeling.evaluation.measuring import metric_spec, over_all_ranks
from clickmill.modeling.evaluation.meter import Meter
from clickmill.modeling.evaluation.stored_scores import held_out_sample, write_scores
from clickmill.modeling.evaluation.unseen import UnseenMeter, sliced_columns, unseen_metrics
from clickmill.modeling.training.batches import Batch, Targets, validation_batches
from clickmill.modeling.training.learner import Learner
from clickmill.storage.store import Spec

_LEAST_BATCH = 2048


class Validator:
    """Scores held-out rows. Every rank makes the same calls, and gets the metrics of all rows."""

    def __init__(self, spec: Spec, learner: Learner, events: Events) -> None:
        self._spec, self._learner, self._events = spec, learner, events
        self._rows = {split: RowSet.of(spec.manifests, split) for split in ("val", "test")}
        #: False during catch-up, which trains on the held-out rows and validates on none.
        self.has_rows = self._rows["val"].rows > 0
        parts = learner.world.size * learner.plan.config.micro_batches
        self._batch_size = max(-(-learner.plan.batch_size // parts), _LEAST_BATCH)
        self._targets = Targets.of(spec)
        #: The fp32 validations by step. If one of these steps is the result, they are reused.
        self._fp32_metrics: dict[int, Metrics] = {}
        self._samples = {split: held_out_sample(spec.manifests, split) for split in self._rows}
        #: This rank's latest fp32 scores of each split that is small enough to be its own sample.
        self._scores: dict[str, list[Tensor]] = {}

    def validate(self, step: int) -> Metrics:
        """Measure the validation split in training's precision, or after the last step in fp32."""
        plan = self._learner.plan
        fp32 = plan.precision == "fp32" or step == plan.steps
        metrics, _ = self._measure("val", fp32)
        if fp32:
            self._fp32_metrics[step] = metrics
        return metrics

    def probe(self) -> Metrics:
        """Measure a small, fixed sample of validation rows, only for the training curve."""
        rows, batches = self._probe_sample
        return self._count_scored(rows, self._learner.score(iter(batches), fp32=True)).metrics()

    @cached_property
    def _probe_sample(self) -> tuple[RowSet, list[Batch]]:
        """The sample and its batches, cached because its few rows lie in many blocks."""
        learner = self._learner
        trained = learner.plan.steps * learner.plan.batch_size
        rows = self._rows["val"].sample(min(max(trained // 500, 2**11), 2**18))
        return rows, [*validation_batches(rows, self._batch_size, learner.world, self._targets)]

    def measure_result(self, result: TrainManifest) -> TrainManifest:
        """Add the result's metrics on both splits. The learner is left with its weights."""
        compact = self._learner.plan.config.compact_checkpoint
        if compact or result.result_step != result.steps:
            kept = Checkpoint.open(self._spec.path(result.checkpoint))
            self._learner.load(kept, with_state=False, events=self._events)
            self._scores.clear()
        known = None if compact else self._fp32_metrics.get(result.result_step)
        val = known or self._measure("val", fp32=True)[0]
        test, counts = self._measure("test", fp32=True)
        self._save_sample_scores()
        return replace(result, val=val, test=test, curves=counts.curves())

    def _save_sample_scores(self) -> None:
        """Store the samples' scores for later stages."""
        world, by_split = self._learner.world, {}
        for split, rows in self._samples.items():
            scores = self._scores.get(split) or [each for _, each, _ in self._scored(rows, True)]
            start, stop = rows.share(world.rank, world.size)
            unpadded = torch.cat(scores)[: stop - start]
            by_split[split] = np.concatenate(world.gather(unpadded.cpu().numpy()))
        if world.rank == 0:
            write_scores(self._spec.folder, by_split)

    def _measure(self, split: str, fp32: bool) -> tuple[Metrics, ScoreCounts | Meter]:
        """A split's metrics and their counts. In fp32, they have the slices of unseen ids."""
        rows, world = self._rows[split], self._learner.world
        columns, spec = sliced_columns(self._spec), metric_spec(rows, self._spec.recipe)
        share = rows.share(world.rank, world.size)
        unseen = UnseenMeter(columns if fp32 else [], self._learner.encoder, spec, rows, share)

        def scored() -> Iterator[tuple[Tensor, ...]]:
            for batch in self._scored(rows, fp32, split):
                unseen.add(batch[1])
                yield batch

        metrics = (counts := self._count_scored(rows, scored())).metrics()
        if slices := unseen_metrics(world.gather(unseen.counts())):
            metrics["unseen"] = slices
        return metrics, counts

    def _count_scored(
        self, rows: RowSet, scored: Iterator[tuple[Tensor, ...]]
    ) -> ScoreCounts | Meter:
        """Accumulate metrics: on the device for one plain label, and otherwise on the host."""
        world, spec = self._learner.world, metric_spec(rows, self._spec.recipe)
        if spec.is_plain:
            counts = DeviceCounts(world.device, spec.negative_weight)
            for batch in scored:
                counts.add(*batch)
            return counts.total()
        # If one rank raised alone, the others would wait for it, so all agree first.
        meter, diverged = Meter(spec), False
        share = rows.share(world.rank, world.size)
        batches = rows.without_features().batches(self._batch_size, share)
        for _, scores, _ in scored:
            if real := next(batches, None):
                meter.add(real, scores[: len(real)].cpu().nan_to_num(0.5).numpy())
                diverged = diverged or not bool(scores.isfinite().all())
        if any(world.any(diverged)):
            raise DivergedError("The model's scores are not finite")
        return over_all_ranks(meter)

    def _scored(self, rows: RowSet, fp32: bool, split: str = "") -> Iterator[tuple[Tensor, ...]]:
        """Score the rows. Given a ``split``, also report progress and keep its fp32 scores."""
        learner, size = self._learner, self._batch_size
        batches = validation_batches(rows, size, learner.world, self._targets)
        self._scores.pop(split, None)
        for number, batch in enumerate(learner.score(batches, fp32), 1):
            yield batch
            if split:
                if fp32 and self._samples[split].rows == rows.rows:
                    self._scores.setdefault(split, []).append(batch[1])
                done = min(number * size * learner.world.size, rows.rows)
                self._events.progress(f"measure ({split})", done, rows.rows)


class DeviceCounts:
    """``ScoreCounts`` on the scores' device, which it waits for once in ``most_scores`` rows."""

    def __init__(
        self, device: torch.device, negative_weight: float = 1.0, most_scores: int = MOST_SCORES
    ) -> None:
        self._negative_weight, self._most_scores = negative_weight, most_scores
        self._waiting: list[Tensor] = []
        self._waiting_rows = self._dropped_bits = 0
        #: A row for each distinct score: its bits, its clicks and its non-clicks.
        self._table = torch.zeros(0, 3, dtype=torch.int64, device=device)
        #: The sums of the log losses and of the scores.
        self._sums = torch.zeros(2, dtype=torch.float64, device=device)

    def add(self, labels: Tensor, probabilities: Tensor, weights: Tensor) -> None:
        """Count a batch of float32 values. Rows of weight 0 are padding."""
        self._waiting.append(torch.stack([labels, probabilities, weights], dim=1))
        self._waiting_rows += len(labels)
        if self._waiting_rows > self._most_scores:
            self._count_waiting()

    def total(self) -> ScoreCounts:
        """The counts on the host. In a process group every rank must call this, and gets all."""
        self._count_waiting()
        if dist.is_initialized() and dist.get_world_size() > 1:
            self._add_other_ranks()
        loss_sum, score_sum = self._sums.tolist()
        if not math.isfinite(loss_sum):
            raise DivergedError("The model's scores are not finite")
        counts = ScoreCounts(
            self._negative_weight, self._most_scores, loss_sum, score_sum, self._dropped_bits
        )
        bits, clicks, others = self._table.cpu().numpy().T
        counts.add_counted(bits.astype(np.uint32), clicks, others)
        return counts

    def _count_waiting(self) -> None:
        if not self._waiting:
            return
        rows = torch.cat(self._waiting)
        self._waiting, self._waiting_rows = [], 0
        labels, scores, _ = rows[rows[:, 2] > 0].T.contiguous()
        clicked, exact = labels == 1, scores.double()
        clipped = exact.clamp(PROBABILITY_CLIP, 1 - PROBABILITY_CLIP)
        losses = -torch.where(clicked, clipped, 1 - clipped).log()
        both = torch.stack([losses, exact])
        self._sums += torch.where(clicked, both, both * self._negative_weight).sum(dim=1)
        lines = [scores.view(torch.int32), clicked, ~clicked]
        self._merge(torch.stack([column.long() for column in lines], dim=1))

    def _merge(self, lines: Tensor) -> None:
        table = torch.cat([self._table, lines])
        while True:
            pooled = table[:, 0] >> self._dropped_bits << self._dropped_bits
            bits, group = pooled.unique(return_inverse=True)
            counts = table.new_zeros(len(bits), 2).index_add_(0, group, table[:, 1:])
            table = torch.cat([bits.unsqueeze(1), counts], dim=1)
            if len(table) <= self._most_scores:
                break
            self._dropped_bits += 1
        self._table = table

    def _add_other_ranks(self) -> None:
        """Merge the counts of all ranks. They arrive one rank at a time, to bound memory."""
        own, shapes = self._table, self._table.new_zeros(dist.get_world_size(), 2)
        shapes[dist.get_rank()] = own.new_tensor([len(own), self._dropped_bits])
        dist.all_reduce(shapes)
        dist.all_reduce(self._sums)
        lengths, dropped = shapes.T.tolist()
        self._table, self._dropped_bits = own[:0], max(dropped)
        for rank, length in enumerate(lengths):
            if length:
                lines = own if rank == dist.get_rank() else own.new_empty(length, 3)
                dist.broadcast(lines, src=rank)
                self._merge(lines)
