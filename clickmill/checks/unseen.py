"""How many of each day's ids the model has no table row for."""

import numpy as np
import torch

from clickmill.checks.profile import days_of, sample_of
from clickmill.data.shards import Shards
from clickmill.features.encoder import load_encoder


def unseen_shares(preprocess: str, features: str) -> dict[str, float]:
    """By each day's first digest, the share of its sampled ids that get the row of unseen ids."""
    shards, encoder, shares = Shards(preprocess), load_encoder(features), {}
    for day in days_of(preprocess):
        ids = sample_of(shards, day).ids
        with torch.no_grad():
            rows = np.concatenate([encoder.ids(part) for part in torch.tensor(ids).split(8192)])
        shares[day.digests[0]] = float(((rows == 0) & (ids >= 0)).sum() / max((ids >= 0).sum(), 1))
    return shares
