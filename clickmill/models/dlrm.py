"""DLRM (arXiv 1906.00091): the dot product of every pair of features."""

import torch
from torch import Tensor, nn

from clickmill.models.config import ModelConfig
from clickmill.models.layers import logit_mlp, mlp
from clickmill.models.pairs import PairProducts


class DLRM(nn.Module):
    def __init__(self, config: ModelConfig, numbers: int, tables: int) -> None:
        super().__init__()
        self.bottom = mlp([numbers, *config.bottom_layers, config.embedding_dim])
        self.pairs = PairProducts(tables + 1)
        width = config.embedding_dim + self.pairs.size
        self.top = logit_mlp([width, *config.top_layers], config.dropout)

    def forward(self, dense: Tensor, embeddings: Tensor) -> Tensor:
        bottom = self.bottom(dense)
        pairs = self.pairs(torch.cat([bottom.unsqueeze(1), embeddings], dim=1))
        return self.top(torch.cat([bottom, pairs], dim=1)).squeeze(1)
