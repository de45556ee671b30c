"""Multi-gate mixture of experts (Ma et al., KDD 2018). Each label mixes the experts its own way."""

import torch
from torch import Tensor, nn

from clickmill.config.model import ModelConfig
from clickmill.modeling.networks.layers import mlp


class MMoE(nn.Module):
    """Shared expert networks, with a gate and a tower for each label."""

    def __init__(self, config: ModelConfig, dense_width: int, tables: int) -> None:
        super().__init__()
        width = (tables + 1) * config.embedding_dim
        self.bottom = mlp([dense_width, *config.bottom_layers, config.embedding_dim])
        self.experts = nn.ModuleList(
            mlp([width, *config.top_layers], config.dropout) for _ in range(config.experts)
        )
        self.sizes = width, config.experts, config.top_layers[-1]
        self.main_label, self.other_labels = _Task(*self.sizes), nn.ModuleList()

    def add_label(self) -> None:
        self.other_labels.append(_Task(*self.sizes))

    def forward(self, dense: Tensor, embeddings: Tensor) -> Tensor:
        features = torch.cat([self.bottom(dense), embeddings.flatten(1)], dim=1)
        experts = torch.stack([expert(features) for expert in self.experts], dim=1)
        logits = self.main_label(features, experts)
        for task in self.other_labels:
            logits = torch.cat([logits, task(features, experts)], dim=1)
        return logits.squeeze(1)


class _Task(nn.Module):
    def __init__(self, width: int, experts: int, hidden: int) -> None:
        super().__init__()
        self.gate, narrow = nn.Linear(width, experts, bias=False), -(-hidden // 2)
        self.tower = nn.Sequential(*mlp([hidden, narrow]), nn.Linear(narrow, 1))

    def forward(self, features: Tensor, experts: Tensor) -> Tensor:
        shares = self.gate(features).softmax(dim=1)
        return self.tower((shares.unsqueeze(2) * experts).sum(dim=1))
