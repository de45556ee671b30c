"""The input all-to-all: sending each rank the embedding indices of the tables that it holds.

TorchRec's own exchange allows for batches of any size, and waits for the device ten times in each
step for each kind of sharding. Our ranks' batches are equally large, which leaves at most one wait.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from clickmill.modeling.training.sharded import rec


class Exchange(nn.Module):
    """Replaces TorchRec's input dist for one sharding type, and gives the same indices.

    Each table's rows are divided evenly within a group of neighbouring ranks: one rank for
    table-wise sharding, a node for table-row-wise, and all ranks for row-wise.
    """

    def __init__(
        self,
        keys_by_group: Sequence[Sequence[str]],
        table_rows: Sequence[int],
        ragged: bool,
        device: torch.device,
    ) -> None:
        """``table_rows`` is in the keys' order. ``ragged`` says whether the bags' lengths vary."""
        super().__init__()
        self._ranks, groups = dist.get_world_size(), len(keys_by_group)
        self._group_size = size = self._ranks // groups
        self._keys = [*keys_by_group[dist.get_rank() // size]]
        self._keys_per_rank = [len(keys) for keys in keys_by_group for _ in range(size)]
        edges = itertools.pairwise([0, *itertools.accumulate(map(len, keys_by_group))])
        by_receiver = [
            block * len(table_rows) + key
            for first, last in edges
            for block in range(size)
            for key in range(first, last)
        ]
        # The pooled embeddings are first summed within a group, and then sent between the groups.
        senders = [group * size + place for place in range(size) for group in range(groups)]
        by_key = [
            rank * len(self._keys) + key for key in range(len(self._keys)) for rank in senders
        ]
        self._by_receiver, self._by_key = (
            torch.tensor(order, dtype=torch.int32, device=device) for order in (by_receiver, by_key)
        )
        self._block_rows = torch.tensor([-(-rows // size) for rows in table_rows], device=device)
        self._constant = size == 1 and not ragged
        #: With constant bag lengths, the received lengths and their totals, cached by batch size.
        self._cached: dict[int, tuple[Tensor, list[int]]] = {}

    def forward(self, bags: rec.KeyedJaggedTensor) -> "_Deferred":
        """Start the exchange. The pipeline waits twice: for the lengths, then for the indices."""
        if self._ranks == 1:
            return _Deferred(lambda: _Deferred(lambda: bags))
        rows, lengths, indices = bags.stride(), bags.lengths(), bags.values()
        if self._group_size > 1:
            # Unless asked for their sequence, FBGEMM places a bag's indices in any order.
            in_order = torch.are_deterministic_algorithms_enabled()
            lengths, indices, *_ = torch.ops.fbgemm.block_bucketize_sparse_features(
                lengths, indices, False, in_order, self._block_rows, self._group_size
            )
            if self._group_size < self._ranks:
                lengths, indices = _reorder(self._by_receiver, lengths, indices, rows)
        if rows in self._cached:
            return _Deferred(lambda: self._send_indices(indices, rows, *self._cached[rows]))
        sent = [count * rows for count in self._keys_per_rank]
        received, work = _all_to_all(lengths, sent, [len(self._keys) * rows] * self._ranks)

        def send_indices() -> _Deferred:
            work.wait()
            totals = torch.cat([lengths, received]).view(-1, rows).sum(dim=1).tolist()
            if self._constant:
                self._cached[rows] = received, totals
            return self._send_indices(indices, rows, received, totals)

        return _Deferred(send_indices)

    def _send_indices(
        self, indices: Tensor, rows: int, lengths: Tensor, totals: list[int]
    ) -> "_Deferred":
        """Send the indices. ``totals`` counts them per key: for each receiver, then each sender."""
        keys, counts = len(self._keys), iter(totals)
        sent = [sum(itertools.islice(counts, count)) for count in self._keys_per_rank]
        by_sender = [[*itertools.islice(counts, keys)] for _ in range(self._ranks)]
        received, work = _all_to_all(indices, sent, [*map(sum, by_sender)])

        def arrived() -> rec.KeyedJaggedTensor:
            work.wait()
            bag_lengths, values = lengths, received
            if keys:
                bag_lengths, values = _reorder(self._by_key, lengths, received, rows)
            return rec.KeyedJaggedTensor(
                self._keys,
                values=values,
                lengths=bag_lengths,
                stride=rows * self._ranks,
                length_per_key=[*map(sum, zip(*by_sender, strict=True))],
            )

        return _Deferred(arrived)


def _all_to_all(values: Tensor, sent: list[int], received: list[int]) -> tuple[Tensor, Any]:
    result = values.new_empty(sum(received))
    return result, dist.all_to_all_single(result, values, received, sent, async_op=True)


def _reorder(order: Tensor, lengths: Tensor, indices: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    # Without the total, the operator would read it back from the device.
    lengths, indices, _ = torch.ops.fbgemm.permute_2D_sparse_data(
        order, lengths.view(-1, rows), indices, None, len(indices)
    )
    return lengths.view(-1), indices


class _Deferred(rec.Awaitable):
    """An awaitable that calls ``finish`` when it is waited for."""

    def __init__(self, finish: Callable[[], Any]) -> None:
        super().__init__()
        self._finish = finish

    def _wait_impl(self) -> Any:
        return self._finish()
