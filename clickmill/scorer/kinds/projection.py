"""The learnt projection of vector features."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

#: Vectors of any length are scaled to this norm. With a smaller one, the weights learn too slowly
#: to find the few directions that matter.
_NORM = 4.0
#: The spread of an embedding's first values. Near zero, its products with others hardly learn.
_FIRST_SPREAD = 0.4


class Projection(nn.Module):
    """Maps each standardised vector to an embedding. A missing vector has one of its own."""

    def __init__(self, lengths: Sequence[int], dim: int) -> None:
        super().__init__()
        self.lengths, self.factors = [*lengths], [_NORM * length**-0.5 for length in lengths]
        self.linears = nn.ModuleList(nn.Linear(length, dim) for length in lengths)
        for name, weight in self.linears.named_parameters():
            if name.endswith("weight"):
                nn.init.normal_(weight, std=_FIRST_SPREAD / _NORM)
        self.missing = nn.Parameter(torch.zeros(len(lengths), dim))

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        vectors, embeddings = inputs["vector"].split(self.lengths, dim=1), []
        for number, linear in enumerate(self.linears):
            absent = torch.isnan(vectors[number].sum(dim=1, keepdim=True))
            values = vectors[number].masked_fill(absent, 0.0) * self.factors[number]
            embeddings.append(linear(values) + absent * self.missing[number])
        return torch.stack(embeddings, dim=1)
