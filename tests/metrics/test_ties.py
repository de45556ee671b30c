import numpy as np
import pytest
import torch

from clickmill.modeling.evaluation.measuring import scores_of


@pytest.mark.parametrize("rows", [1, 45, 500])
def test_equal_rows_keep_their_tie_wherever_they_stand(rows):
    score = scores_of(lambda dense, ids: torch.sigmoid(dense[:, 0]))
    for value in np.linspace(-4, 4, 200, dtype=np.float32):
        scores = score(np.full((rows, 1), value), np.zeros((rows, 0), np.int64))
        assert scores.tolist() == [scores[0]] * rows
