"""DCNv2 (arXiv 2008.13535): low-rank cross layers under the top network, as in MLPerf."""

import torch
from torch import Tensor, nn

from clickmill.config.model import ModelConfig
from clickmill.models.layers import logit_mlp, mlp


class DCN(nn.Module):
    def __init__(self, config: ModelConfig, numbers: int, tables: int) -> None:
        super().__init__()
        width, rank = (tables + 1) * config.embedding_dim, config.cross_rank
        self.bottom = mlp([numbers, *config.bottom_layers, config.embedding_dim])
        self.cross = nn.ModuleList(
            nn.Sequential(nn.Linear(width, rank, bias=False), nn.Linear(rank, width))
            for _ in range(config.cross_layers)
        )
        self.top = logit_mlp([width, *config.top_layers], config.dropout)

    def forward(self, dense: Tensor, embeddings: Tensor) -> Tensor:
        features = torch.cat([self.bottom(dense), embeddings.flatten(1)], dim=1)
        crossed = features
        for layer in self.cross:
            crossed = torch.addcmul(crossed, features, layer(crossed))
        return self.top(crossed).squeeze(1)
