"""A pre-norm transformer whose tokens are the features: one for each table, and one dense."""

import torch
from torch import Tensor, nn

from clickmill.config.model import HEAD_SIZE, ModelConfig
from clickmill.modeling.networks.layers import logit_mlp, mlp

#: As a key's bias, this leaves its token no share of any attention.
MUTED = -1e4


class Transformer(nn.Module):
    """Transformer blocks over the features, under the top network."""

    def __init__(self, config: ModelConfig, dense_width: int, tables: int) -> None:
        super().__init__()
        dim, width = config.embedding_dim, config.transformer_width
        self.bottom = mlp([dense_width, *config.bottom_layers, dim])
        self.embed = nn.Linear(dim, width, bias=False)
        self.positions = nn.Parameter(0.1 * torch.randn(tables + 1, width))
        self.blocks = nn.ModuleList(
            Block(width, tables + 1, config.dropout) for _ in range(config.transformer_layers)
        )
        self.top = logit_mlp([(tables + 1) * width, *config.top_layers], config.dropout)

    def forward(self, dense: Tensor, embeddings: Tensor) -> Tensor:
        features = torch.cat([self.bottom(dense).unsqueeze(1), embeddings], dim=1)
        tokens = self.embed(features) + self.positions
        for block in self.blocks:
            tokens = block(tokens)
        return self.top(tokens.flatten(1)).squeeze(1)


class Block(nn.Module):
    """Attention, then a feed-forward network. Tensor parallelism splits its layers by name."""

    def __init__(self, width: int, tokens: int, dropout: float) -> None:
        super().__init__()
        self.attention_norm, self.attention = nn.LayerNorm(width), Attention(width, tokens)
        self.feed_forward_norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.activation, self.dropout = nn.ReLU(), nn.Dropout(dropout)

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.dropout(self.attention(self.attention_norm(tokens)))
        hidden = self.activation(self.up(self.feed_forward_norm(tokens)))
        return tokens + self.dropout(self.down(hidden))


class Attention(nn.Module):
    """Multi-head self-attention."""

    def __init__(self, width: int, tokens: int) -> None:
        super().__init__()
        self.head_size = HEAD_SIZE
        # Softmax cancels a key's bias, and Adam would blow its gradient's rounding errors up.
        self.query, self.key = nn.Linear(width, width), nn.Linear(width, width, bias=False)
        self.value, self.output = nn.Linear(width, width), nn.Linear(width, width)
        #: Zero, but ``MUTED`` for a column that a warm start added, which would else change scores.
        self.key_bias = nn.Buffer(torch.zeros(tokens))

    def forward(self, tokens: Tensor) -> Tensor:
        query = self._heads(self.query(tokens)) * self.head_size**-0.5
        scores = query @ self._heads(self.key(tokens)).transpose(2, 3)
        shares = (scores + self.key_bias.to(scores.dtype)).softmax(dim=3)
        return self.output((shares @ self._heads(self.value(tokens))).transpose(1, 2).flatten(2))

    def _heads(self, values: Tensor) -> Tensor:
        # Under tensor parallelism a rank has only some heads, so the tensor says how many.
        heads = values.shape[2] // self.head_size
        return values.unflatten(2, (heads, self.head_size)).transpose(1, 2)
