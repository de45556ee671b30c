"""A whole model in plain torch: encoder, tables, and the dense network that a recipe names."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from clickmill.modeling.features.encoder import Encoder
from clickmill.modeling.networks.network import Network

#: From embedding indices ``[batch, slots]`` to embeddings ``[batch, slots, dim]``.
Tables = Callable[[Tensor], Tensor]


class Predictor(nn.Module):
    """Maps raw ``dense`` and ``ids`` to predictions. This is the module that is exported."""

    def __init__(self, encoder: Encoder, tables: Tables, network: Network) -> None:
        super().__init__()
        self.encoder, self.tables, self.network = encoder, tables, network
        self.id_columns, self.dense_columns = len(encoder.in_list), encoder.dense_width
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
        dense = dense.float()
        scaled, indices = self.encoder(dense, ids)
        if self.has_lists:
            sums = self.pooling @ (self.tables(indices.clamp(min=0)) * (indices >= 0).unsqueeze(2))
        else:
            sums = self.tables(indices)
        inputs = self.encoder.network_inputs(scaled, sums, dense, ids)
        return self.network.outputs(self.network(inputs))
