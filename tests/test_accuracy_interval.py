import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from benchmarks.accuracy import paired_lead


def test_the_paired_interval_matches_a_bootstrap():
    random = np.random.default_rng(0)
    labels = (random.random(600) < 0.25).astype(int)
    shared = labels + random.normal(size=600)
    *ours, theirs = ((shared + s * random.normal(size=600)).round(1) for s in (0.3, 0.3, 0.6))

    def lead(rows):
        aucs = [roc_auc_score(labels[rows], scores[rows]) for scores in (*ours, theirs)]
        return np.mean(aucs[:-1]) - aucs[-1]

    found, margin = paired_lead(labels, ours, theirs)
    assert found == pytest.approx(lead(slice(None)))
    resampled = [lead(random.integers(600, size=600)) for _ in range(150)]
    assert margin == pytest.approx(1.96 * np.std(resampled), rel=0.15)
