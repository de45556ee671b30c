import numpy as np
import pytest
import torch

from clickmill.core.errors import DivergedError
from clickmill.metrics.counts import ScoreCounts
from clickmill.modeling.training.validation import DeviceCounts
from tests.metrics.test_metrics import sample


@pytest.mark.parametrize("most_scores", [100, 10_000], ids=["pooled", "exact"])
@pytest.mark.parametrize(("spread", "decimals"), [(0, 12), (1, 1), (1, 12), (30, 12)])
def test_the_counts_are_the_hosts_and_padding_is_left_out(most_scores, spread, decimals):
    labels, scores = sample(0, 3000, spread, decimals)
    weights = np.float32(np.arange(3000) % 7 < 6)
    expected = ScoreCounts(5.0, most_scores)
    expected.add(labels[weights > 0], scores[weights > 0])
    counts = DeviceCounts(torch.device("cpu"), 5.0, most_scores)
    for batch in torch.tensor(np.stack([labels, scores, weights])).split(64, dim=1):
        counts.add(*batch)
    assert counts.total().metrics() == pytest.approx(expected.metrics(), rel=1e-12)
    assert counts.total().curves() == expected.curves()


def test_no_row_gives_no_figure_and_a_score_that_is_not_finite_stops_the_run():
    counts = DeviceCounts(torch.device("cpu"))
    assert counts.total().metrics() == ScoreCounts().metrics()
    counts.add(torch.ones(2), torch.tensor([0.5, torch.nan]), torch.ones(2))
    with pytest.raises(DivergedError):
        counts.total()
