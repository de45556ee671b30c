"""Cross networks: DCNv2 (arXiv 2008.13535), and FCN, first called DCNv3 (arXiv 2407.13349)."""

import torch
from torch import Tensor, nn

from clickmill.config.model import ModelConfig
from clickmill.modeling.networks.layers import Logit, logit_mlp, mlp


class DCN(nn.Module):
    """Low-rank cross layers under the top network, as in MLPerf."""

    def __init__(self, config: ModelConfig, dense_width: int, tables: int) -> None:
        super().__init__()
        width, rank = (tables + 1) * config.embedding_dim, config.cross_rank
        self.bottom = mlp([dense_width, *config.bottom_layers, config.embedding_dim])
        self.cross = nn.ModuleList(
            nn.Sequential(nn.Linear(width, rank, bias=False), nn.Linear(rank, width))
            for _ in range(config.cross_layers)
        )
        self.top = logit_mlp([width, *config.top_layers], config.dropout)

    def forward(self, dense: Tensor, embeddings: Tensor) -> Tensor:
        features = torch.cat([self.bottom(dense), embeddings.flatten(1)], dim=1)
        crossed = features
        for layer in self.cross:
            crossed = _crossed(crossed, features, layer(crossed), self.training)
        return self.top(crossed).squeeze(1)


class FCN(nn.Module):
    """Two cross networks. Each linear layer multiplies by the input, which raises the order of the
    interactions by one. Each exponential layer multiplies by its own input, which doubles it.
    """

    def __init__(self, config: ModelConfig, dense_width: int, tables: int) -> None:
        super().__init__()
        self.bottom = mlp([dense_width, *config.bottom_layers, config.embedding_dim])
        width = (tables + 1) * config.embedding_dim
        self.linear, self.exponential = (
            nn.ModuleList(_Cross(width, config.dropout) for _ in range(config.cross_layers))
            for _ in range(2)
        )
        self.linear_logit, self.exponential_logit = Logit(width), Logit(width)

    def forward(self, dense: Tensor, embeddings: Tensor) -> Tensor:
        features = torch.cat([self.bottom(dense).unsqueeze(1), embeddings], dim=1)
        # Half of each feature meets the plain half of a layer's output, and half the masked one.
        features = features.transpose(1, 2).flatten(1)
        slow, fast = features, features
        for layer in self.linear:
            slow = layer(slow, features)
        for layer in self.exponential:
            fast = layer(fast, fast)
        return torch.cat([self.linear_logit(slow), self.exponential_logit(fast)], dim=1)


class _Cross(nn.Module):
    """Computes half of the cross vector; the other half is that with its weak entries masked."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.width, half = width, (width + 1) // 2
        self.project, self.norm = nn.Linear(width, half, bias=False), nn.LayerNorm(half)
        self.bias = nn.Parameter(torch.rand(width))
        self.dropout = nn.Dropout(dropout)

    def forward(self, crossed: Tensor, anchor: Tensor) -> Tensor:
        half = self.project(crossed)
        both = torch.cat([half, half * self.norm(half).relu()], dim=1)[:, : self.width]
        return self.dropout(_crossed(crossed, anchor, both + self.bias, self.training))


def _crossed(base: Tensor, first: Tensor, second: Tensor, training: bool) -> Tensor:
    """``base + first * second``. The fused operator's backward makes two needless passes."""
    return (first * second).add_(base) if training else torch.addcmul(base, first, second)
