"""MLPerf's synthetic multi-hot features: a table row brings a fixed set of other rows along.

The reference stores those sets, or writes them into the data. Here they are a hash of the row, in
integer arithmetic that never overflows, so every runtime gives the same ones.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from clickmill.hashing import scramble


class MultiHot(nn.Module):
    """Gives each category its own row and then the synthetic ones. Lists pass unchanged."""

    def __init__(self, tensors: Mapping[str, Tensor], slots: Tensor) -> None:
        super().__init__()
        sizes = tensors["multi_hot_sizes"]
        copies = torch.tensor(sizes.tolist() + [1] * int(slots[len(sizes) :].sum()))
        self.sources = nn.Buffer(torch.repeat_interleave(copies))
        self.own = nn.Buffer(self.sources != torch.cat([torch.tensor([-1]), self.sources[:-1]]))
        rows = tensors["multi_hot_rows"].repeat_interleave(slots)
        self.table_rows = nn.Buffer(rows[self.sources])
        self.pareto, self.prime = bool(tensors["multi_hot_pareto"]), 2**31 - 1
        bits = scramble(np.arange(3 * len(self.sources)), "multi-hot") % np.uint64(self.prime)
        self.factors = nn.Buffer(torch.from_numpy(bits.astype(np.int64)).view(3, -1))

    def forward(self, rows: Tensor) -> Tensor:
        rows = rows.index_select(1, self.sources)
        draws = (rows * self.factors[0] + self.factors[1]) % self.prime
        draws = (draws * rows + self.factors[2]) % self.prime
        if self.pareto:
            # The reference's shape of 1/4 gives u^-4 - 1 for a uniform u. This has 15 bits after
            # the point, and keeps u above 1/257, which cuts the tail off at about 2^32.
            inverse = torch.full_like(draws, 257 * 8_388_608 * 32_768) // (draws + 8_388_608)
            square = inverse * inverse // 32_768
            draws = square * square // 1_073_741_824 - 1
        return torch.where(self.own, rows, draws % self.table_rows)
