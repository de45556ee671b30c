"""Row-wise Adagrad on CPU, fused into backward in place of FBGEMM's.

FBGEMM sorts all lookups before it updates a row, which on a CPU takes as long as a small dense
network does. Adding up each row's gradients in a hash table gives the same result much sooner.
"""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor, nn

from clickmill.training import rec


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
        states = (state.numpy() for (state,) in kernel.split_optimizer_states())
        weights = (weight.detach().numpy() for weight in kernel.split_embedding_weights())
        self._tables = [*zip(weights, states, strict=True)]
        self._columns = np.cumsum([0, *(weight.shape[1] for weight, _ in self._tables)]).tolist()
        #: Autograd only calls back for a function with an input that needs a gradient.
        self._anchor = torch.empty(0, requires_grad=True)

    def forward(self, indices: Tensor, offsets: Tensor, per_sample_weights: None) -> Tensor:
        return _Lookup.apply(self._anchor, self, indices, offsets)

    def update(self, indices: np.ndarray, offsets: np.ndarray, gradient: np.ndarray) -> None:
        rate, size, threads = self._rate(), len(gradient), torch.get_num_threads()

        def share(thread: int) -> None:
            for number in range(thread, len(self._tables), threads):
                weight, state = self._tables[number]
                bags = offsets[number * size : (number + 1) * size + 1]
                width, column = (0,) * (weight.shape[1] // 4), self._columns[number]
                _update(weight, state, indices, bags, gradient, column, rate, self._epsilon, width)

        others = [_pool(threads - 1).submit(share, thread) for thread in range(1, threads)]
        share(0)
        for other in others:
            other.result()


_pool = functools.cache(ThreadPoolExecutor)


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


@numba.njit(nogil=True, cache=True, fastmath={"reassoc", "contract"}, error_model="numpy")
def _update(
    weight: np.ndarray,
    state: np.ndarray,
    indices: np.ndarray,
    bags: np.ndarray,
    gradient: np.ndarray,
    column: int,
    rate: float,
    epsilon: float,
    width: tuple[int, ...],
) -> None:
    """``width`` has an item for every four columns: its length is known when this is compiled."""
    dim, most = 4 * len(width), min(bags[-1] - bags[0], len(weight))
    bits = 1
    while 1 << bits < 4 * most:
        bits += 1
    places = np.full(1 << bits, -1, np.int32)
    rows, sums, count = np.empty(most, np.int64), np.empty((most, dim), np.float32), 0
    for bag in range(len(bags) - 1):
        own = gradient[bag, column : column + dim]
        for row in indices[bags[bag] : bags[bag + 1]]:
            slot = np.int64(np.uint64(row) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(64 - bits))
            while places[slot] >= 0 and rows[places[slot]] != row:
                slot = (slot + 1) & (len(places) - 1)
            if places[slot] < 0:
                places[slot], rows[count] = count, row
                for i in range(dim):
                    sums[count, i] = own[i]
                count += 1
            else:
                total = sums[places[slot]]
                for i in range(dim):
                    total[i] += own[i]
    for place in range(count):
        row, total, squares = rows[place], sums[place], np.float32(0)
        for i in range(dim):
            squares += total[i] * total[i]
        state[row] += squares / np.float32(dim)
        step, target = np.float32(rate) / (np.sqrt(state[row]) + np.float32(epsilon)), weight[row]
        for i in range(dim):
            target[i] -= step * total[i]
