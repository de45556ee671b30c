"""The report's figures that need no trained model: a logistic regression, and unseen ids."""

from typing import Any

import numpy as np
import torch

from clickmill.config.data import DataConfig
from clickmill.core.meter import MetricSpec
from clickmill.dataset.profiles import days_of, sample_of
from clickmill.dataset.shards import Shards
from clickmill.dataset.splits import RowSet
from clickmill.evaluation.scoring import measure
from clickmill.features.encoder import load_encoder
from clickmill.storage.store import Manifests

MOST_ROWS = 500_000
#: One-hot inputs share this many weights, which bounds memory whatever the tables' size.
_WEIGHTS = 2**22
_BATCH_ROWS = 256
_RATE = 0.05


def measure_baseline(
    preprocess: str, features: str, negative_weight: float, test_rows: int
) -> dict[str, Any]:
    """Fit one pass of Adagrad to the last training rows, and measure on a sample of test rows."""
    encoder = load_encoder(features)
    tables = encoder.slot_features().numpy()
    weights, squares = np.zeros(_WEIGHTS), np.ones(_WEIGHTS)

    def inputs(dense: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's weight indices and their values. A dense value is a table of one row."""
        with torch.no_grad():
            scaled, indices = (x.numpy() for x in encoder(torch.tensor(dense), torch.tensor(ids)))
        values = np.hstack([indices >= 0, scaled, np.ones((len(indices), 1))])
        slots = np.pad(indices, ((0, 0), (0, scaled.shape[1] + 1)))
        table = np.append(tables, len(tables) + np.arange(scaled.shape[1] + 1))
        return (slots + table * 2_654_435_761) % _WEIGHTS, values

    def probabilities(slots: np.ndarray, values: np.ndarray, others: float = 1) -> np.ndarray:
        return 1 / (1 + others * np.exp(-(weights[slots] * values).sum(axis=1).clip(-30, 30)))

    train = RowSet.open(preprocess, features, "train")
    used = min(train.rows, MOST_ROWS)
    for batch in train.batches(_BATCH_ROWS, (train.rows - used, train.rows)):
        slots, values = inputs(batch.dense, batch.ids)
        errors = probabilities(slots, values) - batch.labels
        touched, index = np.unique(slots, return_inverse=True)
        gradient = np.bincount(index.ravel(), (values * errors[:, None]).ravel())
        squares[touched] += gradient**2
        weights[touched] -= _RATE * gradient / np.sqrt(squares[touched])

    test = RowSet.open(preprocess, features, "test").sample(test_rows)
    schema = test.shards.schema
    counts = measure(
        lambda dense, ids: probabilities(*inputs(dense, ids), negative_weight),
        test.batches(8192),
        MetricSpec(
            schema.with_extras(filter(None, [schema.weight, schema.group])), negative_weight
        ),
    )
    return {"train_rows": used, "test": counts.metrics(), "drawn_from": test.drawn_from}


def unseen_shares(preprocess: str, features: str, config: DataConfig) -> dict[str, float]:
    """By each day's key, the share of its sampled ids that are not in the vocabulary."""
    manifests = Manifests({"preprocess": preprocess})
    shards, encoder, shares = Shards.of(manifests), load_encoder(features), {}
    for day in days_of(manifests, config):
        ids = sample_of(shards, day).ids
        with torch.no_grad():
            found = np.concatenate([encoder.ids(part) for part in torch.tensor(ids).split(8192)])
        shares[day.key] = float((found[ids >= 0] == 0).sum() / max((ids >= 0).sum(), 1))
    return shares
