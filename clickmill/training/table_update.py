"""Row-wise Adagrad on CPU, fused into backward in place of FBGEMM's.

FBGEMM sorts all lookups before it updates a row, which on a CPU takes as long as a small dense
network does. Adding up each row's gradients in a hash table gives the same result much sooner.
"""

from collections import defaultdict
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor, nn

from clickmill.core.intrinsics import prefetch
from clickmill.training import rec

#: Memory is asked for this many rows before they are needed.
_AHEAD = 12
_compiled = numba.njit(
    nogil=True, cache=True, fastmath={"reassoc", "contract"}, error_model="numpy"
)


def replace_cpu_update(tables: nn.Module, epsilon: float) -> None:
    """The sharded collection's kernels keep their weights, state and forward."""
    # TorchRec keeps the lookups out of the tree of modules.
    for lookup in tables._lookups:  # type: ignore[union-attr]
        for kernel in lookup.modules():
            if isinstance(kernel, rec.SplitTableBatchedEmbeddingBagsCodegen):
                kernel.forward = _Kernel(kernel, epsilon).forward


class _Kernel:
    def __init__(self, kernel: Any, epsilon: float) -> None:
        self.look_up, self._rate, self._epsilon = kernel.forward, kernel.get_learning_rate, epsilon
        self._weights = kernel.weights_host.detach().numpy()
        self._states = kernel.momentum1_host.detach().numpy()
        by_width, column, readers = defaultdict(list), 0, [*kernel.feature_table_map]
        tables = zip(kernel.split_embedding_weights(), kernel.split_optimizer_states(), strict=True)
        for number, (weight, (state,)) in enumerate(tables):
            features = readers.index(number), readers.count(number)  # They are neighbours.
            place = (
                *features,
                len(weight),
                weight.storage_offset(),
                state.storage_offset(),
                column,
            )
            by_width[(0,) * (weight.shape[1] // 4)].append(place)
            column += weight.shape[1] * features[1]
        self._groups = [(width, np.array(places)) for width, places in by_width.items()]
        #: Autograd only calls back for a function with an input that needs a gradient.
        self._anchor = torch.empty(0, requires_grad=True)

    def forward(self, indices: Tensor, offsets: Tensor, per_sample_weights: None) -> Tensor:
        return _Lookup.apply(self._anchor, self, indices, offsets)

    def update(self, indices: np.ndarray, offsets: np.ndarray, gradient: np.ndarray) -> None:
        step = (indices, offsets, gradient, self._rate(), self._epsilon)
        for width, tables in self._groups:
            _update(self._weights, self._states, tables, width, *step)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, kernel: _Kernel, indices: Tensor, offsets: Tensor) -> Tensor:
        ctx.kernel, ctx.bags = kernel, (indices.numpy(), offsets.numpy())
        # This also checks the indices against the tables' sizes.
        return kernel.look_up(indices=indices, offsets=offsets)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, ...]:
        ctx.kernel.update(*ctx.bags, gradients[0].contiguous().numpy())
        return None, None, None, None


@_compiled
def _update(
    weights: np.ndarray,
    states: np.ndarray,
    tables: np.ndarray,
    width: tuple[int, ...],
    indices: np.ndarray,
    offsets: np.ndarray,
    gradient: np.ndarray,
    rate: float,
    epsilon: float,
) -> None:
    """``width`` has an item for every four columns: its length is known when this is compiled."""
    dim, size = 4 * len(width), len(gradient)
    for first, features, length, first_weight, first_state, column in tables:
        bags = offsets[first * size : (first + features) * size + 1]
        rows, places = _distinct(indices[bags[0] : bags[-1]], length)
        sums = np.zeros((len(rows), dim), np.float32)
        for feature in range(features):
            ends, start = bags[feature * size :], column + feature * dim
            for bag in range(size):
                _fetch(gradient[min(bag + _AHEAD, size - 1), start:], dim)
                own = gradient[bag, start:]
                for lookup in range(ends[bag] - bags[0], ends[bag + 1] - bags[0]):
                    total = sums[places[lookup]]
                    for i in range(dim):
                        total[i] += own[i]
        weight, state = weights[first_weight:], states[first_state:]
        for place, row in enumerate(rows):
            coming = rows[min(place + _AHEAD, len(rows) - 1)]
            _fetch(weight[coming * dim :], dim)
            _fetch(state[coming:], 1)
            total, target, squares = sums[place], weight[row * dim :], np.float32(0)
            for i in range(dim):
                squares += total[i] * total[i]
            state[row] += squares / np.float32(dim)
            step = np.float32(rate) / (np.sqrt(state[row]) + np.float32(epsilon))
            for i in range(dim):
                target[i] -= step * total[i]


@_compiled
def _distinct(lookups: np.ndarray, table_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The distinct embedding indices, and each lookup's place among them."""
    bits = 1
    while 1 << bits < 8 * min(len(lookups), table_rows):
        bits += 1
    slots = np.full(1 << bits, -1, np.int32)
    rows, places, count = np.empty(len(lookups) + 1, np.int64), np.empty(len(lookups), np.uint32), 0
    for lookup, row in enumerate(lookups):
        slot = np.uint64(row) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(64 - bits)
        # An empty slot's -1 reads the last item. Whether a row is new then takes no branch.
        rows[-1] = rows[count] = row
        while rows[slots[slot]] != row:
            slot = (slot + np.uint64(1)) & np.uint64(len(slots) - 1)
        new = slots[slot] < 0
        slots[slot] = places[lookup] = count if new else slots[slot]
        count += new
    return rows[:count], places


@numba.njit(inline="always")
def _fetch(values: np.ndarray, count: int) -> None:
    for byte in range(0, 4 * count, 64):
        prefetch(values.ctypes.data + np.uint64(byte))
