"""The tables' optimizers as tensor operations of fixed shapes, which a CUDA graph can replay.

The number of distinct rows in a batch depends on the data. So the lookups are sorted, each run of
equal rows gets a slot for its gradient, and the slots that are left over point at spare rows.
"""

import torch
from torch import Tensor

from clickmill.config.train import TrainConfig
from clickmill.modeling.training.local.tables import SPARE_ROWS, LocalTables, most_distinct_rows


class StaticUpdate:
    """Applies SGD, Adagrad or row-wise Adagrad to the tables, without waiting for the device."""

    def __init__(
        self, tables: LocalTables, config: TrainConfig, epsilon: float, compiled: bool
    ) -> None:
        self._tables, self._optimizer, self._epsilon = tables, config.table_optimizer, epsilon
        self._new = torch.compile(self._new_values, dynamic=False) if compiled else self._new_values

    @torch.no_grad()
    def __call__(self, rows: Tensor, gradient: Tensor, lr: Tensor) -> None:
        """Update ``rows``, given the pooled embeddings' gradient. ``lr`` is on the device."""
        updated, slots = self._slots(rows)
        # The writes stay outside the compiled code. To tune a kernel, the compiler first copies
        # whatever it writes to, which here would be all tables.
        values = self._new(updated, slots, gradient, lr)
        for target, new in zip((self._tables.weights, self._tables.sums), values, strict=False):
            target.index_copy_(0, updated, new)

    def _new_values(
        self, updated: Tensor, slots: Tensor, gradient: Tensor, lr: Tensor
    ) -> list[Tensor]:
        """Compute each slot's new weights and, for Adagrad, its new sums of squared gradients."""
        tables = self._tables
        if tables.has_lists:
            gradient = gradient.index_select(1, tables.slot_features)
        totals = tables.weights.new_zeros(len(updated), tables.dim)
        # Add in the batch's order. If sorted, a frequent row's atomic additions would collide.
        totals.index_add_(0, slots, gradient.reshape(-1, tables.dim).float())
        weights = tables.weights.index_select(0, updated)
        if self._optimizer == "sgd":
            return [weights - lr * totals]
        squares = totals.square()
        if self._optimizer == "rowwise_adagrad":
            squares = squares.sum(dim=1, keepdim=True) / tables.divisor
        sums = tables.sums.index_select(0, updated) + squares
        return [weights - lr / (sums.sqrt() + self._epsilon) * totals, sums]

    def _slots(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the row that each slot updates, and the slot of each lookup's gradient."""
        tables, lookups = self._tables, rows.flatten()
        numbers = torch.arange(len(lookups), device=rows.device)
        spare = tables.starts[-1] + numbers % SPARE_ROWS
        count = most_distinct_rows(tables.specs, len(rows))
        if tables.has_lists:
            lookups, count = torch.where(lookups < 0, spare, lookups), count + SPARE_ROWS
        ordered, order = lookups.sort()
        runs = (ordered != torch.cat([ordered[:1], ordered[:-1]])).cumsum(0)
        return spare[:count].index_copy(0, runs, ordered), numbers.index_copy(0, order, runs)
