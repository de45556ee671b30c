"""Counts scores on the device that made them, so that a GPU need not wait for its host."""

import math

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from clickmill.core.errors import DivergedError
from clickmill.metrics.counts import MOST_SCORES, PROBABILITY_CLIP, ScoreCounts


class DeviceCounts:
    """``ScoreCounts`` in torch. It waits for the device only once in ``most_scores`` rows."""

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
