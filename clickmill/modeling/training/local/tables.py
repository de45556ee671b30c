"""All tables as one matrix on one device, and the lookups in it."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from clickmill.config.train import TrainConfig
from clickmill.modeling.checkpoints.tensors import TablePart
from clickmill.modeling.features.encoder import Encoder
from clickmill.modeling.training.initial_tables import padded_width
from clickmill.modeling.training.placement.capacity import (
    RESERVED_SHARE,
    Capacity,
    Placement,
    TablePlacement,
)
from clickmill.schema.table_specs import TableSpec

#: Dummy rows after the last table, which take the writes of unused slots and are never read. There
#: are many, because a GPU's writes to one address wait for each other.
SPARE_ROWS = 1024


class LocalTables:
    """All tables' weights and Adagrad's sums. A *row* is an index into the joint matrix."""

    def __init__(
        self,
        config: TrainConfig,
        tables: Sequence[TableSpec],
        encoder: Encoder,
        device: torch.device,
    ) -> None:
        self.specs, self.dim = tables, tables[0].dim
        #: Each table's first row, and then the first spare row.
        self.starts = [0, *itertools.accumulate(table.rows for table in tables)]
        rows = self.starts[-1] + SPARE_ROWS
        self.weights = _zeros(rows, self.dim, device)
        #: Sums of squared gradients: one per row (row-wise Adagrad), one per value, or none (SGD).
        self.sums = _zeros(rows, config.table_state_values(self.dim), device)
        self._rowwise = config.table_optimizer == "rowwise_adagrad"
        #: What a sum of squared gradients is divided by. FBGEMM's mean counts its padding too.
        self.divisor = padded_width(tables[0]) if self._rowwise else 1
        #: The table that each of the encoder's slots reads, and the feature that it belongs to.
        self.slot_tables = encoder.slot_tables().to(device)
        self.slot_features = encoder.slot_features().to(device)
        self.has_lists = encoder.has_lists
        self._slot_starts = torch.tensor(self.starts, device=device)[self.slot_tables]
        first_slots = [0, *itertools.accumulate(encoder.feature_slots)][:-1]
        self._first_slots = torch.tensor(first_slots, device=device)

    def rows(self, indices: Tensor) -> Tensor:
        """Turn the encoder's indices ``[batch, slots]`` into rows. An empty slot stays -1."""
        rows = indices + self._slot_starts
        return rows.masked_fill(indices < 0, -1) if self.has_lists else rows

    def look_up(self, rows: Tensor) -> Tensor:
        """Each feature's sum of embeddings, as ``[batch, features, dim]``."""
        if not self.has_lists:
            return nn.functional.embedding(rows, self.weights)
        size, slots = rows.shape
        offsets = torch.arange(size, device=rows.device).unsqueeze(1) * slots + self._first_slots
        rows = rows.flatten()
        sums = nn.functional.embedding_bag(
            rows.clamp(min=0),
            self.weights,
            offsets.flatten(),
            mode="sum",
            per_sample_weights=(rows >= 0).float(),
        )
        return sums.view(size, -1, self.dim)

    def parts(self) -> list[TablePart]:
        """A view of each table."""
        sums = self.sums[:, 0] if self._rowwise else self.sums
        parts = []
        for number, table in enumerate(self.specs):
            rows_of_table = slice(self.starts[number], self.starts[number + 1])
            state = sums[rows_of_table] if sums.numel() else None
            parts.append(TablePart(table.name, number, 0, 0, self.weights[rows_of_table], state))
        return parts


def most_distinct_rows(tables: Sequence[TableSpec], batch_size: int) -> int:
    """An upper bound on the number of distinct table rows that one batch reads."""
    return sum(min(table.rows, table.lookups * batch_size) for table in tables)


def place_locally(
    config: TrainConfig, tables: Sequence[TableSpec], batch_size: int, capacity: Capacity
) -> Placement:
    """Put every table on the one rank, or raise if they do not fit beside a batch's lookups."""
    dim = tables[0].dim
    stored = dim + config.table_state_values(dim)
    work = 0
    if capacity.device == "cuda":
        # The update holds a gradient for each lookup, and several copies of each distinct row.
        lookups = batch_size * sum(table.lookups for table in tables)
        copies = 6 if config.table_optimizer == "adagrad" else 4
        work = (lookups + copies * most_distinct_rows(tables, batch_size)) * dim
    pooled = 2 * batch_size * sum(len(table.features) for table in tables) * dim
    needed = 4 * (sum(table.rows for table in tables) * stored + pooled + work)
    if needed > capacity.free_bytes * (1 - RESERVED_SHARE):
        raise capacity.exceeded_by(tables)
    places = [TablePlacement("table_wise", [(0, table.rows, dim)]) for table in tables]
    return Placement(places, work_bytes=4 * work)


def _zeros(rows: int, columns: int, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.zeros(rows, columns, device=device)
    # NumPy asks for huge pages, and torch does not. Align the start to a 64-byte cache line.
    values = np.zeros(rows * columns + 16, np.float32)
    start = -values.ctypes.data % 64 // 4
    return torch.from_numpy(values[start : start + rows * columns].reshape(rows, columns))
