import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import auc, log_loss, roc_auc_score

from clickmill.core.errors import DivergedError
from clickmill.metrics.auc import auc_of
from clickmill.metrics.counts import ScoreCounts


def sample(seed, rows, spread=1.0, decimals=12):
    random = np.random.default_rng(seed)
    logits = (random.normal(size=rows) * spread).round(decimals) - 1
    scores = (1 / (1 + np.exp(-logits))).astype(np.float32)
    labels = (random.random(rows) < scores).astype(np.int8)
    labels[:2] = 0, 1
    return labels, scores


def counted(labels, scores, parts=1, **settings):
    ranks = [ScoreCounts(**settings) for _ in range(parts)]
    for index, rows in enumerate(np.array_split(np.arange(len(labels)), 7)):
        ranks[index % parts].add(labels[rows], scores[rows])
    return ranks[0] if parts == 1 else ScoreCounts.merge(ranks)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.integers(0, 999),
    st.integers(2, 3000),
    st.sampled_from([0, 1e-5, 1, 30]),
    st.sampled_from([0, 12]),
    st.integers(1, 4),
)
def test_matches_scikit_learn(seed, rows, spread, decimals, ranks):
    labels, scores = sample(seed, rows, spread, decimals)
    metrics = counted(labels, scores, ranks).metrics()
    loss = log_loss(labels, scores)
    assert metrics["auc"] == pytest.approx(roc_auc_score(labels, scores), abs=1e-9)
    assert metrics["logloss"] == pytest.approx(loss, abs=1e-5)
    constant = log_loss(labels, np.full(rows, labels.mean()))
    assert metrics["normalized_entropy"] == pytest.approx(loss / constant, rel=1e-5)
    assert metrics["calibration"] == pytest.approx(scores.sum(dtype=float) / labels.sum())


def test_auc_takes_any_real_scores_and_skips_unlabelled_rows():
    labels, scores = sample(0, 3000, decimals=1)
    scores = 1e12 * (scores.astype(float) - 0.3)
    expected = roc_auc_score(labels[5:], scores[5:])
    labels[:5], scores[scores == scores.min()] = -1, -np.inf
    assert auc_of(labels, scores) == pytest.approx(expected, abs=1e-12)
    assert auc_of(np.ones(3), np.arange(3)) == 0.5


def test_downsampled_logs_give_the_metrics_of_the_whole_traffic():
    labels, scores = sample(0, 3000)
    weights = np.where(labels == 1, 1, 4.0)
    metrics = counted(labels, scores, parts=2, negative_weight=4.0).metrics()
    assert metrics["logloss"] == pytest.approx(log_loss(labels, scores, sample_weight=weights))
    assert metrics["calibration"] == pytest.approx((weights * scores).sum() / labels.sum())


def test_memory_is_bounded_at_no_visible_cost():
    labels, scores = sample(0, 500_000)
    counts = counted(labels, scores, most_scores=20_000)
    assert len(counts.compact()[0]) <= 20_000
    assert counts.metrics()["auc"] == pytest.approx(roc_auc_score(labels, scores), abs=1e-5)


def test_the_standard_error_is_the_spread_over_samples():
    measured = [counted(*sample(seed, 2000)).metrics() for seed in range(300)]
    spread = np.std([metrics["auc"] for metrics in measured])
    assert measured[0]["auc_stderr"] == pytest.approx(spread, rel=0.15)


def test_curves_agree_with_the_metrics():
    labels, scores = sample(0, 50_000)
    curves = counted(labels, scores).curves()
    area = auc(curves["roc"]["fpr"], curves["roc"]["tpr"])
    assert area == pytest.approx(roc_auc_score(labels, scores), abs=1e-3)
    assert sum(curves["calibration"]["rows"]) == 50_000
    assert curves["calibration"]["observed"] == pytest.approx(
        curves["calibration"]["predicted"], abs=0.035
    )


def test_one_class_has_no_auc_and_nan_is_an_error():
    assert counted(np.zeros(9), np.full(9, 0.1)).metrics()["auc"] is None
    with pytest.raises(DivergedError):
        ScoreCounts().add(np.zeros(1), np.array([np.nan]))
