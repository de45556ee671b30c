import numpy as np
import pytest

from clickmill.modeling.features.counting import tally


@pytest.mark.parametrize("dtype", [np.uint32, np.int64])
@pytest.mark.parametrize("length", [0, 1, 1000, 300_000])
def test_counts_are_numpys(dtype, length):
    draw, most = np.random.default_rng(length), np.iinfo(dtype).max
    pool = np.append([0, most], draw.integers(most, size=200_000)).astype(dtype)
    ids = pool[(draw.random(length) ** 3 * len(pool)).astype(int)]
    for ours, theirs in zip(tally(ids), np.unique(ids, return_counts=True), strict=True):
        np.testing.assert_array_equal(ours, theirs)
