"""DLRM (arXiv 1906.00091): the dot product of every pair of features."""

import torch
from torch import Tensor, nn

from clickmill.models.config import ModelConfig
from clickmill.models.layers import logit_mlp, mlp


class DLRM(nn.Module):
    def __init__(self, config: ModelConfig, numbers: int, tables: int) -> None:
        super().__init__()
        self.bottom = mlp([numbers, *config.bottom_layers, config.embedding_dim])
        first, second = torch.triu_indices(tables + 1, tables + 1, offset=1)
        self.pairs = nn.Buffer(first * (tables + 1) + second, persistent=False)
        width = config.embedding_dim + len(self.pairs)
        self.top = logit_mlp([width, *config.top_layers], config.dropout)

    def forward(self, dense: Tensor, embeddings: Tensor) -> Tensor:
        bottom = self.bottom(dense)
        features = torch.cat([bottom.unsqueeze(1), embeddings], dim=1)
        products = torch.bmm(features, features.transpose(1, 2)).flatten(1)
        pairs = products.gather(1, self.pairs.expand(products.shape[0], -1))
        return self.top(torch.cat([bottom, pairs], dim=1)).squeeze(1)
