"""The learnt projection of vector features."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Projection(nn.Module):
    """Maps each standardised vector to an embedding. A missing vector has one of its own."""

    def __init__(self, lengths: Sequence[int], dim: int) -> None:
        super().__init__()
        self.lengths = [*lengths]
        self.linears = nn.ModuleList(nn.Linear(length, dim) for length in lengths)
        self.missing = nn.Parameter(torch.zeros(len(lengths), dim))

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        vectors, embeddings = inputs["vector"].split(self.lengths, dim=1), []
        for number, linear in enumerate(self.linears):
            absent = torch.isnan(vectors[number].sum(dim=1, keepdim=True))
            values = vectors[number].masked_fill(absent, 0.0) * self.lengths[number] ** -0.5
            embeddings.append(linear(values) + absent * self.missing[number])
        return torch.stack(embeddings, dim=1)
