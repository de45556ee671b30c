"""A whole model in plain torch: encoder, tables, and the dense network that a recipe names."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from clickmill.config.model import ModelConfig
from clickmill.modeling.features.encoder import Encoder
from clickmill.modeling.networks import build_model
from clickmill.schema.columns import Schema
from clickmill.schema.table_specs import TableSpec

#: From embedding indices ``[batch, slots]`` to embeddings ``[batch, slots, dim]``.
Tables = Callable[[Tensor], Tensor]


class Network(nn.Module):
    """A model's logit on top of the base rate's, so that training starts out calibrated.

    With other labels, the logits have a last axis of labels. ``tables`` counts the embeddings
    that the model gets, so a shared table counts once for each feature.
    """

    def __init__(
        self,
        config: ModelConfig,
        dense_features: int,
        tables: int,
        click_rate: float = 0.5,
        other_rates: Sequence[float] = (),
    ) -> None:
        super().__init__()
        self.labels = 1 + len(other_rates)
        # The encoder gives each dense feature a value and a missing flag.
        self.model = build_model(config, 2 * dense_features, tables, self.labels)
        self.prior = nn.Buffer(torch.tensor(math.log(click_rate / (1 - click_rate))))
        self.other_labels = nn.ModuleList(map(_Prior, other_rates))

    @staticmethod
    def of(config: ModelConfig, schema: Schema, tables: Sequence[TableSpec]) -> "Network":
        """With the right shapes, to load weights into or to measure."""
        embeddings = sum(len(table.features) for table in tables)
        return Network(config, len(schema.dense), embeddings, 0.5, [0.5] * len(schema.labels[1:]))

    def forward(self, dense: Tensor, embeddings: Tensor) -> Tensor:
        logits = self.model(dense, embeddings).float()
        prior: Tensor = self.prior
        if self.labels > 1:
            logits = logits.unflatten(1, (logits.shape[1] // self.labels, self.labels))
            prior = torch.stack([prior] + [other.prior for other in self.other_labels])  # type: ignore[misc]
        if logits.dim() > 1 and not self.training:
            logits = logits.mean(dim=1)
        return logits + prior


class _Prior(nn.Module):
    def __init__(self, rate: float) -> None:
        super().__init__()
        self.prior = nn.Buffer(torch.tensor(math.log(rate / (1 - rate))))


class Predictor(nn.Module):
    """From raw ``dense`` and ``ids`` to click probabilities."""

    def __init__(self, encoder: Encoder, tables: Tables, network: nn.Module) -> None:
        super().__init__()
        self.encoder, self.tables, self.network = encoder, tables, network
        self.id_columns, self.dense_columns = len(encoder.in_list), len(encoder.numbers.mean)
        self.has_lists = encoder.has_lists
        #: Multiplying by this adds up the slots of each feature.
        self.pooling = nn.Buffer(nn.functional.one_hot(encoder.slot_features()).T.float())
        self.eval().requires_grad_(False)

    def forward(self, dense: Tensor, ids: Tensor) -> Tensor:
        # Without this, a single column would be broadcast to all of them, and score nonsense.
        if dense.dim() != 2 or dense.shape[1] != self.dense_columns:
            raise ValueError(f"dense must have the shape [batch, {self.dense_columns}]")
        if ids.dim() != 2 or ids.shape[1] != self.id_columns or ids.shape[0] != dense.shape[0]:
            raise ValueError(f"ids must have the shape [batch, {self.id_columns}]")
        if ids.dtype != torch.int64:
            raise ValueError("ids must be int64, because narrower types cannot hold every id")
        scaled, indices = self.encoder(dense.float(), ids)
        if self.has_lists:
            by_slot = self.tables(indices.clamp(min=0)) * (indices >= 0).unsqueeze(2)
            embeddings = self.pooling @ by_slot
            if self.encoder.averaging is not None:
                embeddings = self.encoder.averaging(embeddings, ids)
        else:
            embeddings = self.tables(indices)
        return torch.sigmoid(self.network(scaled, embeddings))
