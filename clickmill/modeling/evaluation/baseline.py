"""The logistic regression that a model is compared with, fitted on the rows that it has learnt."""

from dataclasses import dataclass, replace
from typing import Self

import numba
import numpy as np
import torch

from clickmill.core.events import Events
from clickmill.data.shards.row_sets import SAMPLED, RowSet, Selection, count_rows
from clickmill.modeling.evaluation.measuring import BATCH_ROWS, Score
from clickmill.modeling.features.encoder import Encoder
from clickmill.schema.rows import Rows
from clickmill.storage.store import Manifests

#: The rows are held in memory, with this many inputs in all: about 500,000 of Criteo's rows.
_MOST_INPUTS = 2**25
#: One-hot inputs share this many weights, which bounds memory whatever the number of ids. A prime.
_WEIGHTS = 2**22 - 3
#: Adagrad's rate in each pass. Each pass fits rare ids more closely, as a weaker penalty would, so
#: the validation rows choose the pass in place of a penalty.
_RATES = 0.02 * 1.6 ** np.arange(12)
_VALIDATION_ROWS = 2**15
#: Fitting ends after this many passes in a row without a lower validation loss.
_PATIENCE = 2


@dataclass(frozen=True)
class _Examples:
    """Rows as the regression's inputs, with their labels and their weights in the loss."""

    #: The weight of each one-hot input, or -1 after the end of a list.
    slots: np.ndarray
    #: The scaled dense values, whose weights follow those of the one-hot inputs.
    dense: np.ndarray
    labels: np.ndarray
    importances: np.ndarray

    @classmethod
    def of(cls, encoder: Encoder, rows: RowSet, negative_weight: float) -> Self:
        """All of the rows. A non-click counts ``negative_weight`` times."""
        slots, dense = (np.empty((rows.rows, x.shape[1]), x.dtype) for x in _blank(encoder, rows))
        labels, importances = np.empty((2, rows.rows))
        for number, batch in enumerate(rows.batches(BATCH_ROWS)):
            own = slice(number * BATCH_ROWS, number * BATCH_ROWS + len(batch))
            slots[own], dense[own] = _inputs(encoder, batch.dense, batch.ids)
            labels[own] = batch.labels
            importances[own] = batch.weights(rows.shards.schema, negative_weight)
        return cls(slots, dense, labels, importances / (importances.mean() or 1))

    def loss(self, weights: np.ndarray) -> float:
        logits = _logits(self.slots, self.dense, weights)
        return float(self.importances @ np.logaddexp(0, logits * (1 - 2 * self.labels)))


def learnt_rows(manifests: Manifests) -> RowSet:
    """The rows that the trained model and its ancestors learnt, as far as the run's files go."""
    rows, features = RowSet.of(manifests, SAMPLED), manifests.features
    if features.warm_start is None:
        return rows
    selection = Selection(features.trained_on, **features.sampling)
    counted = count_rows(rows.shards, {SAMPLED: selection}, Events())[SAMPLED]
    return replace(rows, selection=selection, counts=counted.counts)


def most_rows(encoder: Encoder, rows: RowSet) -> int:
    """How many rows of these columns a regression is fitted on at most."""
    return _MOST_INPUTS // sum(part.shape[1] for part in _blank(encoder, rows))


def fit_baseline(encoder: Encoder, learnt: RowSet, val: RowSet, logged_negatives: float) -> Score:
    """Fit the main label on the model's dense inputs, with each raw id and each bucket one-hot."""
    kept = learnt.selection.keep_negatives
    train = _Examples.of(encoder, learnt, 1)
    # Validation rows have all their non-clicks, so those count as if they had been sampled too.
    held_out = _Examples.of(encoder, val.sample(_VALIDATION_ROWS), kept)
    weights = np.zeros(_WEIGHTS + train.dense.shape[1], np.float32)
    squares, rate = np.ones_like(weights), train.importances @ train.labels / learnt.rows
    weights[-1] = np.log((rate + 1e-9) / (1 - rate + 1e-9))
    losses, best, mean = [], weights, weights
    for number, step in enumerate(_RATES):
        order = np.random.default_rng(number).permutation(learnt.rows)
        examples = train.slots, train.dense, train.labels, train.importances
        _adagrad(*examples, order, step, weights, squares)
        # Where a pass ends depends on its last rows. A running mean of the passes does less.
        mean = (mean + weights) / 2 if number else weights.copy()
        losses.append(held_out.loss(mean))
        if (since_best := number - int(np.argmin(losses))) == 0:
            best = mean
        elif since_best == _PATIENCE:
            break

    def score(dense: np.ndarray, ids: np.ndarray) -> np.ndarray:
        logits = _logits(*_inputs(encoder, dense, ids), best).clip(-30, 30)
        return 1 / (1 + np.exp(-logits) / (kept * logged_negatives))

    return score


def _inputs(encoder: Encoder, dense: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """``_Examples.slots`` and ``dense``, whose last column is the intercept's.

    The ids are raw, because on few rows those that the vocabulary lacks are worth 0.02 of AUC.
    """
    with torch.no_grad():
        scaled = encoder.numbers(torch.tensor(dense)).numpy()
        buckets = encoder.buckets(torch.tensor(dense)).numpy() if encoder.buckets else ids[:, :0]
        if encoder.vectors is not None:
            vectors = encoder.vectors(torch.tensor(dense[:, len(encoder.numbers.mean) :]))
            scaled = np.hstack([scaled, vectors.nan_to_num().numpy() * vectors.shape[1] ** -0.5])
    in_list = encoder.in_list.numpy()
    singles = int((~in_list).sum())
    sizes = [1] * singles + encoder.feature_slots[singles:]
    features = np.repeat(np.arange(len(sizes)), sizes)
    slots = ((np.hstack([ids, buckets]) + features * 2_654_435_761) % _WEIGHTS).astype(np.int32)
    slots[:, : len(in_list)][in_list & (ids < 0)] = -1
    return slots, np.pad(scaled, ((0, 0), (0, 1)), constant_values=1)


def _blank(encoder: Encoder, rows: RowSet) -> tuple[np.ndarray, np.ndarray]:
    """The inputs of one row, for their widths and types."""
    row = Rows.blank(rows.shards.schema, 1)
    return _inputs(encoder, row.dense, row.ids)


def _logits(slots: np.ndarray, dense: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return (weights[slots] * (slots >= 0)).sum(axis=1, dtype=float) + dense @ weights[_WEIGHTS:]


@numba.njit(nogil=True, cache=True, fastmath=True)
def _adagrad(
    slots: np.ndarray,
    dense: np.ndarray,
    labels: np.ndarray,
    importances: np.ndarray,
    order: np.ndarray,
    rate: float,
    weights: np.ndarray,
    squares: np.ndarray,
) -> None:
    """One pass, with a step for each row."""
    for row in order:
        logit = 0.0
        for slot in slots[row]:
            logit += weights[slot] if slot >= 0 else 0.0
        for column, value in enumerate(dense[row]):
            logit += weights[_WEIGHTS + column] * value
        error = importances[row] * (1 / (1 + np.exp(-min(max(logit, -30.0), 30.0))) - labels[row])
        for slot in slots[row]:
            if slot >= 0:
                squares[slot] += error**2
                weights[slot] -= rate * error / np.sqrt(squares[slot])
        for column, value in enumerate(dense[row]):
            slot = _WEIGHTS + column
            squares[slot] += (error * value) ** 2
            weights[slot] -= rate * error * value / np.sqrt(squares[slot])
