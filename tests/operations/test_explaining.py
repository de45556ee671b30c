"""Feature importance and the intervals of a comparison, on rows whose truth is known."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from clickmill.modeling.evaluation.differences import Comparison
from clickmill.modeling.evaluation.meter import MetricSpec
from clickmill.operations.report.figures import importance
from clickmill.schema.columns import Schema
from clickmill.schema.rows import Rows


def sigmoid(logits):
    return (1 / (1 + np.exp(-logits))).astype(np.float32)


def test_the_interval_covers_the_true_difference_95_times_in_100():
    def draw(seed, count):
        random = np.random.default_rng(seed)
        truth, shared, first, second = random.normal(size=(4, count))
        labels = (random.random(count) < sigmoid(truth - 1)).astype(np.int8)
        return labels, (
            sigmoid(truth + shared + 0.7 * first),
            sigmoid(truth + shared + 0.4 * second),
        )

    labels, scores = draw(1000, 2_000_000)
    true = roc_auc_score(labels, scores[1]) - roc_auc_score(labels, scores[0])
    covered = 0
    for seed in range(200):
        labels, scores = draw(seed, 3000)
        rows = Rows(labels, np.empty((3000, 0)), np.empty((3000, 0)))
        low, high = Comparison(MetricSpec(), rows, scores).difference("auc").interval
        covered += low <= true <= high
    print(f"covered {covered} of 200")
    assert 184 <= covered <= 196


def test_importance_finds_each_kind_of_feature_in_its_place():
    schema = Schema.of("y", ["unused", "price"], ["noise", "item"], [("seen", 3)])
    random = np.random.default_rng(0)
    dense = random.normal(size=(8000, 2)).astype(np.float32)
    ids = random.integers(2, size=(8000, 5))

    def score(dense, ids):
        return sigmoid(0.3 * dense[:, 1] + 3.0 * ids[:, 1] + 1.5 * ids[:, 4] + 0.01 * ids[:, 0] - 2)

    labels = (random.random(8000) < score(dense, ids)).astype(np.int8)
    found = importance(score, Rows(labels, dense, ids), MetricSpec(schema))
    assert [*found][:3] == ["item", "seen", "price"]
    assert found["unused"]["auc_loss"] == 0
    assert found["noise"]["auc_loss"] == pytest.approx(0, abs=0.001)
