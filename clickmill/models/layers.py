"""Layers that several models share."""

from collections.abc import Sequence
from itertools import pairwise

from torch import nn


def mlp(widths: Sequence[int], dropout: float = 0.0) -> nn.Sequential:
    """Linear layers between the widths, each followed by a ReLU."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        # Dropout is there even at 0, so that the rate does not change the weights' names.
        layers += [nn.Linear(inputs, outputs), nn.ReLU(inplace=True), nn.Dropout(dropout)]
    return nn.Sequential(*layers)


def logit_mlp(widths: Sequence[int], dropout: float) -> nn.Sequential:
    return nn.Sequential(*mlp(widths, dropout), nn.Linear(widths[-1], 1))
