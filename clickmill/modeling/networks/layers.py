"""Layers that several models share."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn


def mlp(widths: Sequence[int], dropout: float = 0.0) -> nn.Sequential:
    """Linear layers between the widths, each followed by a ReLU."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        # Dropout is there even at 0, so that the rate does not change the weights' names.
        layers += [nn.Linear(inputs, outputs), nn.ReLU(inplace=True), nn.Dropout(dropout)]
    return nn.Sequential(*layers)


def logit_mlp(widths: Sequence[int], dropout: float) -> nn.Sequential:
    return nn.Sequential(*mlp(widths, dropout), Logit(widths[-1]))


class Logit(nn.Linear):
    """A model's last layer, with one output for each label."""

    def __init__(self, width: int) -> None:
        super().__init__(width, 1)
        self.other_labels = nn.ModuleList()

    def add_label(self) -> None:
        self.other_labels.append(nn.Linear(self.in_features, 1))

    def forward(self, input: Tensor) -> Tensor:
        logits = nn.functional.linear(input, self.weight, self.bias)
        for other in self.other_labels:
            logits = torch.cat([logits, other(input)], dim=1)
        return logits


class PairProducts(nn.Module):
    """Maps ``[batch, count, dim]`` to the upper triangle of the products, row after row."""

    def __init__(self, count: int) -> None:
        super().__init__()
        first, second = torch.triu_indices(count, count, offset=1)
        self.size = len(first)
        self.places = nn.Buffer(first * count + second, persistent=False)
        # For each entry of the square, its pair. The diagonal has one past the last.
        pair = torch.full((count, count), self.size)
        pair[first, second] = pair[second, first] = torch.arange(self.size)
        self.pair = nn.Buffer(pair.flatten(), persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        if not torch.jit.is_scripting() and self.training:
            return _Symmetric.apply(features, self.places, self.pair)
        return _products(features, self.places)


def _products(features: Tensor, places: Tensor) -> Tensor:
    square = torch.bmm(features, features.transpose(1, 2)).flatten(1)
    return square.gather(1, places.expand(square.shape[0], -1))


class _Symmetric(torch.autograd.Function):
    """``_products`` with one multiplication in backward. Autograd would make two."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, places: Tensor, pair: Tensor) -> Tensor:
        ctx.save_for_backward(features, pair)
        return _products(features, places)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        features, pair = ctx.saved_tensors
        rows, count, _ = features.shape
        square = nn.functional.pad(gradients[0], (0, 1)).gather(1, pair.expand(rows, -1))
        return torch.bmm(square.view(rows, count, count).to(features.dtype), features), None, None
