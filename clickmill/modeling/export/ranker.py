"""The exported model's second method, for the candidates of one request."""

import torch
from torch import Tensor

from clickmill.modeling.networks.predictor import Predictor


class Ranker(Predictor):
    """Looks up and pools once the ids that all rows share, such as a user's history."""

    @torch.jit.export
    def rank(self, dense: Tensor, ids: Tensor, own: Tensor) -> Tensor:
        """As ``forward``, for rows whose ``ids`` differ only in the slots ``own``."""
        dense, varying = dense.float(), ids.index_select(1, own)
        indices = self.encoder.ids.of_slots(varying, own)
        indices = indices.masked_fill(self.encoder.in_list[own] & (varying < 0), -1)
        if self.encoder.buckets is not None:
            indices = torch.cat([indices, self.encoder.buckets(dense)], dim=1)
            buckets = torch.arange(self.id_columns, self.pooling.shape[1], device=own.device)
            own = torch.cat([own, buckets])
        first = self.encoder(dense[:1], ids[:1])[1].index_fill(1, own, -1)
        shared = self.tables(first.clamp(min=0)) * (first >= 0).unsqueeze(2)
        found = self.tables.of_slots(indices.clamp(min=0), own)  # type: ignore[attr-defined]
        embeddings = self.pooling.index_select(1, own) @ (found * (indices >= 0).unsqueeze(2))
        embeddings += self.pooling @ shared
        inputs = self.encoder.network_inputs(self.encoder.numbers(dense), embeddings, dense, ids)
        return self.network.outputs(self.network(inputs))


def with_rank(model: Predictor) -> Predictor:
    """The model with the method ``rank``, if it has lists. Other lookups are too cheap to share."""
    if model.has_lists and model.encoder.multi_hot is None:
        return Ranker(model.encoder, model.tables, model.network)
    return model
