"""DLRM (arXiv 1906.00091), with pairwise dot products or TorchRec's projection interaction."""

import torch
from torch import Tensor, nn

from clickmill.config.model import ModelConfig
from clickmill.modeling.networks.layers import PairProducts, logit_mlp, mlp


class DLRM(nn.Module):
    """The top network reads the dot product of every pair of features."""

    def __init__(self, config: ModelConfig, dense_width: int, tables: int) -> None:
        super().__init__()
        self.bottom = mlp([dense_width, *config.bottom_layers, config.embedding_dim])
        self.pairs = PairProducts(tables + 1)
        width = config.embedding_dim + self.pairs.size
        self.top = logit_mlp([width, *config.top_layers], config.dropout)

    def forward(self, dense: Tensor, embeddings: Tensor) -> Tensor:
        bottom = self.bottom(dense)
        pairs = self.pairs(torch.cat([bottom.unsqueeze(1), embeddings], dim=1))
        return self.top(torch.cat([bottom, pairs], dim=1)).squeeze(1)


class ProjectionDLRM(nn.Module):
    """The top network reads the dot products of two learnt projections of the features."""

    def __init__(self, config: ModelConfig, dense_width: int, tables: int) -> None:
        super().__init__()
        self.dim = dim = config.embedding_dim
        first, second = config.projection_layers_1, config.projection_layers_2
        self.first_vectors, self.second_vectors = first[-1] // dim, second[-1] // dim
        self.bottom = mlp([dense_width, *config.bottom_layers, dim])
        self.first = mlp([(tables + 1) * dim, *first])
        self.second = mlp([(tables + 1) * dim, *second])
        width = dim + self.first_vectors * self.second_vectors
        self.top = logit_mlp([width, *config.top_layers], config.dropout)

    def forward(self, dense: Tensor, embeddings: Tensor) -> Tensor:
        bottom = self.bottom(dense)
        features = torch.cat([bottom, embeddings.flatten(1)], dim=1)
        products = torch.bmm(
            self.first(features).unflatten(1, (self.first_vectors, self.dim)),
            self.second(features).unflatten(1, (self.dim, self.second_vectors)),
        )
        return self.top(torch.cat([bottom, products.flatten(1)], dim=1)).squeeze(1)
