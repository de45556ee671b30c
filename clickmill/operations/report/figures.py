"""The report's own measurements: a logistic baseline, unseen ids, and permutation importance."""

from dataclasses import replace
from typing import Any

import numba
import numpy as np
import torch

from clickmill.config.data import DataConfig
from clickmill.core.events import Events
from clickmill.data.quality.checked_days import days_of, samples_of
from clickmill.data.shards.days import RunDays
from clickmill.data.shards.row_sets import RowSet
from clickmill.metrics.counts import Metrics
from clickmill.metrics.evidence import FEWEST
from clickmill.modeling.evaluation.differences import Comparison
from clickmill.modeling.evaluation.measuring import LabelledRows, Score
from clickmill.modeling.evaluation.meter import MetricSpec
from clickmill.modeling.features.encoder import load_encoder
from clickmill.schema.rows import Rows
from clickmill.storage.store import Manifests

MOST_ROWS = 500_000
#: One-hot inputs share this many weights, which bounds memory whatever the tables' size.
_WEIGHTS = 2**22
_BATCH_ROWS = 256
_RATE = 0.05
#: About how many rows of each day are looked up in the vocabulary.
_UNSEEN_ROWS = 2**14
_FEWEST_PERMUTED, _MOST_PERMUTED = 2**11, 2**16
#: The scoring budget for all features together, as a share of the rows that were trained on.
_SHARE_OF_TRAINING = 0.1


def fit_baseline(manifests: Manifests, negative_weight: float) -> tuple[Score, int]:
    """Fit a logistic regression in one pass over the last training rows. Also counts them."""
    encoder = load_encoder(manifests.folders["features"])
    tables = encoder.slot_features().numpy()
    weights, squares, gradient = np.zeros(_WEIGHTS), np.ones(_WEIGHTS), np.zeros(_WEIGHTS)

    def inputs(dense: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's weight indices and their values. A dense value is a table of one row."""
        with torch.no_grad():
            scaled, indices = (x.numpy() for x in encoder(torch.tensor(dense), torch.tensor(ids)))
        values = np.hstack([indices >= 0, scaled, np.ones((len(indices), 1), np.float32)])
        slots = np.pad(indices, ((0, 0), (0, scaled.shape[1] + 1)))
        table = np.append(tables, len(tables) + np.arange(scaled.shape[1] + 1))
        return (slots + table * 2_654_435_761) & (_WEIGHTS - 1), values

    def score(dense: np.ndarray, ids: np.ndarray) -> np.ndarray:
        slots, values = inputs(dense, ids)
        logits = (weights[slots] * values).sum(axis=1).clip(-30, 30)
        return 1 / (1 + negative_weight * np.exp(-logits))

    train = RowSet.of(manifests, "train")
    used = min(train.rows, MOST_ROWS)
    for batch in train.batches(32 * _BATCH_ROWS, (train.rows - used, train.rows)):
        _adagrad(*inputs(batch.dense, batch.ids), batch.labels, weights, squares, gradient)
    return score, used


@numba.njit(nogil=True, cache=True)
def _adagrad(
    slots: np.ndarray,
    values: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    squares: np.ndarray,
    gradient: np.ndarray,
) -> None:
    """Take a step for each ``_BATCH_ROWS`` rows. ``gradient`` is all zeros before and after."""
    for start in range(0, len(labels), _BATCH_ROWS):
        stop = min(start + _BATCH_ROWS, len(labels))
        for row in range(start, stop):
            logit = 0.0
            for column, slot in enumerate(slots[row]):
                logit += weights[slot] * values[row, column]
            error = 1 / (1 + np.exp(-min(max(logit, -30.0), 30.0))) - labels[row]
            for column, slot in enumerate(slots[row]):
                gradient[slot] += error * values[row, column]
        for slot in slots[start:stop].ravel():
            if gradient[slot]:
                squares[slot] += gradient[slot] ** 2
                weights[slot] -= _RATE * gradient[slot] / np.sqrt(squares[slot])
                gradient[slot] = 0


def unseen_shares(preprocess: str, features: str, config: DataConfig) -> dict[str, float]:
    """By each day's key, the share of its sampled ids that are not in the vocabulary."""
    days = RunDays.of(Manifests({"preprocess": preprocess}), config)
    encoder, shares = load_encoder(features), {}
    for day, sample in samples_of(days.data.shards, days_of(days)):
        ids = sample.ids[:: max(len(sample) // _UNSEEN_ROWS, 1)]
        with torch.no_grad():
            found = np.concatenate([encoder.ids(part) for part in torch.tensor(ids).split(8192)])
        shares[day.key] = float((found[ids >= 0] == 0).sum() / max((ids >= 0).sum(), 1))
    return shares


def rows_to_permute(rows_trained: int, features: int, val: Metrics) -> int:
    """How many rows to score for each feature: few beside training, but enough for intervals."""
    rows = int(_SHARE_OF_TRAINING * rows_trained / features)
    for_intervals = 2 * FEWEST * val["rows"] // min(val["clicks"], val["rows"] - val["clicks"])
    return min(max(rows, for_intervals, _FEWEST_PERMUTED), _MOST_PERMUTED)


def importance(score: Score, rows: Rows, spec: MetricSpec) -> dict[str, dict[str, Any]]:
    """The main label's ``auc_loss`` and ``stderr`` when each feature is shuffled, worst first.

    ``stderr`` is None if the rows are too few for one.
    """
    order, schema = np.random.default_rng(0).permutation(len(rows)), spec.schema

    def scores(some: Rows) -> np.ndarray:
        return LabelledRows(lambda: [some], spec).scores(score, Events(), "")[1]

    original = scores(rows)
    found: dict[str, dict[str, Any]] = {}
    for name, feature in schema.layout.by_name.items():
        tensor = feature.kind.tensor
        permuted = replace(rows, **{tensor: getattr(rows, tensor).copy()})
        permuted.of(feature)[:] = rows.of(feature)[order]
        if difference := Comparison(spec, rows, (scores(permuted), original)).difference("auc"):
            found[name] = {"auc_loss": difference.change, "stderr": difference.stderr}
    return dict(sorted(found.items(), key=lambda entry: -entry[1]["auc_loss"]))
