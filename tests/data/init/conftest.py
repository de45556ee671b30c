import numpy as np
import pytest

from tests.data.init.test_strangers import Log


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path)


@pytest.fixture
def random():
    return np.random.default_rng(0)
