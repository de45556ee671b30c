"""Sending each rank the embedding indices of the tables that it holds.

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
    """Each table lies on a group of neighbouring ranks, among which its rows are divided evenly.

    A group is one rank for table-wise sharding, a node for table-row-wise, and all for row-wise.
    The result is TorchRec's, index for index.
    """

    def __init__(
        self,
        keys_by_group: Sequence[Sequence[str]],
        table_rows: Sequence[int],
        ragged: bool,
        device: torch.device,
    ) -> None:
        """``table_rows`` follows the keys. ``ragged`` says whether the bags' lengths vary."""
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
        #: By batch size, what is the same in every step: the received lengths, and the totals.
        self._known: dict[int, tuple[Tensor, list[int]]] = {}

    def forward(self, bags: rec.KeyedJaggedTensor) -> "_Later":
        """The pipeline waits twice: first the lengths travel, and then the indices."""
        if self._ranks == 1:
            return _Later(lambda: _Later(lambda: bags))
        rows, lengths, indices = bags.stride(), bags.lengths(), bags.values()
        if self._group_size > 1:
            # Unless asked for their sequence, FBGEMM places a bag's indices in any order.
            in_order = torch.are_deterministic_algorithms_enabled()
            lengths, indices, *_ = torch.ops.fbgemm.block_bucketize_sparse_features(
                lengths, indices, False, in_order, self._block_rows, self._group_size
            )
            if self._group_size < self._ranks:
                lengths, indices = _reorder(self._by_receiver, lengths, indices, rows)
        if rows in self._known:
            return _Later(lambda: self._send_indices(indices, rows, *self._known[rows]))
        sent = [count * rows for count in self._keys_per_rank]
        received, work = _all_to_all(lengths, sent, [len(self._keys) * rows] * self._ranks)

        def send_indices() -> _Later:
            work.wait()
            totals = torch.cat([lengths, received]).view(-1, rows).sum(dim=1).tolist()
            if self._constant:
                self._known[rows] = received, totals
            return self._send_indices(indices, rows, received, totals)

        return _Later(send_indices)

    def _send_indices(
        self, indices: Tensor, rows: int, lengths: Tensor, totals: list[int]
    ) -> "_Later":
        """``totals`` counts the indices of each key for each receiver, then from each sender."""
        keys, counts = len(self._keys), iter(totals)
        sent = [sum(itertools.islice(counts, count)) for count in self._keys_per_rank]
        by_sender = [[*itertools.islice(counts, keys)] for _ in range(self._ranks)]
        received, work = _all_to_all(indices, sent, [*map(sum, by_sender)])

        def arrived() -> rec.KeyedJaggedTensor:
            work.wait()
            own = _reorder(self._by_key, lengths, received, rows) if keys else (lengths, received)
            return rec.KeyedJaggedTensor(
                self._keys,
                values=own[1],
                lengths=own[0],
                stride=rows * self._ranks,
                length_per_key=[*map(sum, zip(*by_sender, strict=True))],
            )

        return _Later(arrived)


def _all_to_all(values: Tensor, sent: list[int], received: list[int]) -> tuple[Tensor, Any]:
    result = values.new_empty(sum(received))
    return result, dist.all_to_all_single(result, values, received, sent, async_op=True)


def _reorder(order: Tensor, lengths: Tensor, indices: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    # Without the total, the operator would read it back from the device.
    lengths, indices, _ = torch.ops.fbgemm.permute_2D_sparse_data(
        order, lengths.view(-1, rows), indices, None, len(indices)
    )
    return lengths.view(-1), indices


class _Later(rec.Awaitable):
    def __init__(self, finish: Callable[[], Any]) -> None:
        super().__init__()
        self._finish = finish

    def _wait_impl(self) -> Any:
        return self._finish()
