import math

import numpy as np
import pytest
import torch

from clickmill.config.recipe import BUILT_IN
from clickmill.core.errors import UserError
from clickmill.modeling.features.fitting import fit_dense
from clickmill.operations.recipes import load_recipe
from tests import made_up


def test_the_kaggle_recipe_has_the_buckets_of_bars():
    values = np.unique(np.r_[-2:300, np.geomspace(300, 5e6, 3000).astype(int)]).astype(np.float32)
    (boundaries,) = fit_dense(values[None], load_recipe("kaggle").features)["boundaries"]
    ours = (values[:, None] > boundaries).sum(axis=1).tolist()
    theirs = [("log", math.floor(math.log(x) ** 2)) if x > 2 else x for x in values.tolist()]
    assert len(set(ours)) == len(set(theirs)) == len(set(zip(ours, theirs, strict=True))) > 200


def test_log_squared_buckets_are_not_cut_short():
    with pytest.raises(UserError, match="set number_buckets = 256"):
        load_recipe(settings=["features.bucket_edges=log_squared"])


@pytest.mark.parametrize("name", sorted(path.stem for path in BUILT_IN.glob("*.toml")))
def test_every_built_in_recipe_loads_under_its_own_name(name):
    assert load_recipe(name).name.endswith(name)


@pytest.mark.parametrize("rows", [1, 500])
def test_training_on_a_cpu_finds_the_buckets_that_exports_do(rows):
    encoder = made_up.encoder("vocabulary")
    dense, ids = made_up.raw_rows(rows)
    dense[0, :3] = torch.tensor([torch.inf, -torch.inf, encoder.buckets.boundaries[2, 4]])
    assert torch.equal(encoder.train()(dense, ids)[1], encoder.eval()(dense, ids)[1])
