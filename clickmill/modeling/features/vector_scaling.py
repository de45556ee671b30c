"""Standardising vector features, so that neither their scale nor their offset matters."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from clickmill.data.shards.row_sets import RowSet

#: The encoder's tensors, with a value for each slot of the vectors.
MEAN, SCALE = "vector_mean", "vector_scale"
_SAMPLE_ROWS, _ROWS_AT_ONCE = 2**14, 2**10
#: A value that varies by less than this share of its mean varies only by float32's rounding.
_ROUNDING = 1e-6


class VectorScaling(nn.Module):
    """Standardises each value of the vectors. A missing vector stays NaN."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.mean, self.scale = nn.Buffer(tensors[MEAN]), nn.Buffer(tensors[SCALE])

    def forward(self, vectors: Tensor) -> Tensor:
        # Far beyond the training range the network's answer means nothing, and could overflow.
        standard = ((vectors - self.mean) * self.scale).nan_to_num().clamp(-16.0, 16.0)
        return torch.where(torch.isnan(vectors), vectors, standard)


def fit_vectors(rows: RowSet, inherited: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The encoder's tensors for the vector features, from a sample of the rows.

    A warm start keeps its parent's, which are ``inherited``, for each value that varied there.
    """
    if not (features := rows.shards.schema.layout.own_layer_features):
        return {}
    if inherited and inherited[SCALE].all():
        return {key: inherited[key] for key in (MEAN, SCALE)}
    sample = rows.sample(_SAMPLE_ROWS)
    dense = np.concatenate([batch.dense for batch in sample.batches(_ROWS_AT_ONCE)])
    moments = np.hstack([_moments(dense[:, feature.place]) for feature in features])
    fitted = dict(zip((MEAN, SCALE), moments.astype(np.float32), strict=True))
    if inherited:
        return {key: np.where(inherited[SCALE], inherited[key], fitted[key]) for key in fitted}
    return fitted


def _moments(vectors: np.ndarray) -> np.ndarray:
    """Each value's mean, and the factor that standardises it, which is 0 if it never varies."""
    vectors = vectors[~np.isnan(vectors[:, 0])]
    if not len(vectors):
        return np.zeros((2, vectors.shape[1]))
    mean, spread = vectors.mean(axis=0, dtype=np.float64), vectors.std(axis=0, dtype=np.float64)
    varies = spread > np.maximum(_ROUNDING * np.abs(mean), np.finfo(np.float32).tiny)
    return np.array([mean, np.divide(1, spread, out=np.zeros_like(spread), where=varies)])
