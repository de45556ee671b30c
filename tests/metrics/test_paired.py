"""The errors that samples state, against the spread of many samples, and the verdicts on them."""

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from clickmill.config.operations import PromotionConfig
from clickmill.metrics import paired
from clickmill.metrics.counts import metrics_of
from clickmill.metrics.paired import Paired
from clickmill.modeling.evaluation.differences import Comparison
from clickmill.modeling.evaluation.meter import MetricSpec
from clickmill.operations.promotion import judging
from clickmill.schema.rows import Rows

ROWS = 400_000


def two_models(noise, run=1):
    """Labels, and the scores of a true model and a noisy one. Runs of rows are copies."""
    random = np.random.default_rng(0)
    logits = random.normal(-1.5, 1, ROWS // run)
    true, noisy = (1 / (1 + np.exp(-x)) for x in (logits, random.normal(logits, noise)))
    labels = (random.random(len(true)) < true).astype(np.int8)
    return labels.repeat(run), *(each.astype(np.float32).repeat(run) for each in (true, noisy))


def drawn(models, rows):
    labels, *scores = (each[rows] for each in models)
    return Paired(labels, scores, drawn_from=ROWS if len(labels) < ROWS else None)


@pytest.mark.parametrize("run", [1, 16], ids=["independent", "in runs"])
def test_stated_errors_are_the_spread_of_many_samples(run):
    models, random = two_models(0.3, run), np.random.default_rng(1)
    blocks = np.arange(ROWS).reshape(-1, 32)
    samples = [drawn(models, blocks[random.choice(len(blocks), 256)].ravel()) for _ in range(150)]
    losses = [each.before["auc"] - each.after["auc"] for each in samples]
    shifts = [each.scores[1].sum() / each.scores[0].sum() for each in samples]
    for figures, name in ((losses, "auc_stderr"), (shifts, "shift_stderr")):
        stated = np.mean([getattr(each, name) for each in samples[:20]])
        assert stated == pytest.approx(np.std(figures), rel=0.2)


def test_an_estimate_is_far_closer_than_the_sample_s_own_figures():
    labels, true, rounded = models = two_models(0.01)
    sample = drawn(models, slice(None, None, 20))
    estimate, auc = sample.estimate(metrics_of(labels, true, 1)), roc_auc_score(labels, rounded)
    assert abs(estimate["auc"] - auc) < 3 * sample.auc_stderr < abs(sample.after["auc"] - auc)
    assert estimate["logloss"] == pytest.approx(log_loss(labels, rounded), abs=1e-4)
    assert estimate["calibration"] == pytest.approx(rounded.sum() / labels.sum(), abs=2e-4)


def test_a_sample_with_few_clicks_decides_nothing():
    models = two_models(0.01)
    assert drawn(models, slice(4000)).decides((-1, 0.1))
    assert not drawn(models, slice(400)).decides((-1, 0.1))


@pytest.fixture
def promote(monkeypatch):
    """The verdict on a candidate that loses a given AUC beyond the limit, and the sizes tried."""
    monkeypatch.setattr(judging, "_FIRST_SAMPLE_ROWS", 10_000)
    labels, true, noisy = models = two_models(0.3)
    loss = metrics_of(labels, true, 1)["auc"] - metrics_of(labels, noisy, 1)["auc"]

    def run(excess):
        limits, sizes = PromotionConfig(max_auc_loss=loss - excess, max_calibration_loss=0.5), []

        def compare(size):
            sizes.append(size)
            paired = drawn(models, slice(size))
            rows = Rows(paired.labels, *np.empty((2, len(paired.labels), 0)))
            return Comparison(MetricSpec(), rows, paired.scores, paired.drawn_from)

        return judging.judge(judging.compare_on_samples(compare, limits), limits), sizes

    return run


@pytest.mark.parametrize("excess", [-0.02, 0.009, -1e-5, 1e-5, 9e-4])
def test_promotion_on_samples_agrees_with_the_whole_split(promote, excess):
    verdict, sizes = promote(excess)
    assert bool(verdict.findings) == (excess > 1e-4)  # Less is within chance on all rows too.
    is_close = abs(excess) < 0.001
    assert sizes == ([10_000, 40_000, 160_000, 640_000] if is_close else [10_000])
    assert ("a sample of 10,000 of 400,000 rows" in verdict.figures) != is_close


def test_the_largest_sample_decides_and_is_named(promote, monkeypatch):
    monkeypatch.setattr(paired, "MOST_SAMPLE_ROWS", 30_000)
    verdict, sizes = promote(1e-5)
    assert sizes == [10_000, 30_000]
    assert "a sample of 30,000 of 400,000 rows" in verdict.figures
