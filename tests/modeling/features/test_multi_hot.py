import numpy as np
import pytest
import torch

from clickmill.core.errors import UserError
from clickmill.modeling.features.encoder import Encoder
from clickmill.modeling.features.fitting import largest_tables
from clickmill.operations.recipes import load_recipe
from clickmill.schema.columns import CRITEO
from tests.pipeline import run_stages

ROWS = [2**31 - 1, 10, 1000, 50]


def encode(distribution, ids):
    """Three sparse features with 4, 1 and 3 indices, and a multi-hot one of two slots."""
    tensors = {
        "mean": [0.0],
        "scale": [1.0],
        "hash_moduli": [rows - 1 for rows in ROWS],
        "list_slots": [2],
        "multi_hot_sizes": [4, 1, 3],
        "multi_hot_rows": ROWS,
        "multi_hot_pareto": [distribution == "pareto"],
    }
    encoder = Encoder({name: torch.tensor(values) for name, values in tensors.items()})
    assert encoder.slot_tables().tolist() == [0, 0, 0, 0, 1, 2, 2, 2, 3, 3]
    return encoder(torch.zeros(len(ids), 1), ids)[1].numpy()


@pytest.mark.parametrize("distribution", ["uniform", "pareto"])
def test_an_id_reads_its_own_index_and_always_the_same_others(distribution):
    ids = torch.tensor([[2**31 - 3, 5, 7, 3, -1], [-1, -1, -1, -1, -1], [2**31 - 3, 6, 7, 4, 9]])
    rows = encode(distribution, ids)
    own = [[2**31 - 2, 6, 8, 4, -1], [0, 0, 0, -1, -1], [2**31 - 2, 7, 8, 5, 10]]
    assert rows[:, [0, 4, 5, 8, 9]].tolist() == own
    synthetic = rows[:, [1, 2, 3, 6, 7]]
    assert (synthetic[0] == synthetic[2]).all()
    assert ((synthetic >= 0) & (synthetic < np.take(ROWS, [0, 0, 0, 2, 2]))).all()


@pytest.mark.parametrize("distribution", ["uniform", "pareto"])
def test_the_other_indices_are_spread_as_numpy_spreads_them(distribution):
    rows = encode(distribution, torch.arange(100_000).unsqueeze(1).expand(-1, 5))[:, 1:4]
    random = np.random.default_rng(0)
    expected = random.integers(ROWS[0], size=100_000)
    if distribution == "pareto":
        expected = np.floor(random.pareto(0.25, 100_000)) % ROWS[0]
    for limit in np.quantile(expected, [0.1, 0.3, 0.5, 0.7, 0.9]):
        assert (rows <= limit).mean(axis=0) == pytest.approx((expected <= limit).mean(), abs=0.01)
    assert abs(np.corrcoef(np.log1p(rows.T)) - np.eye(3)).max() < 0.02


def test_each_sparse_feature_needs_a_size():
    features = load_recipe("mlperf", settings=["features.multi_hot_sizes=[1, 2]"]).features
    with pytest.raises(UserError, match="one for each of the 26 sparse features"):
        largest_tables(features, CRITEO)


def test_the_full_mlperf_model_fits_on_eight_gpus_and_not_on_two():
    from clickmill.modeling.training.placement.sharding import describe_sharding

    recipe = load_recipe("mlperf")
    tables = largest_tables(recipe.features, CRITEO)
    assert sum(tables.values()) - 26 == 204_184_588
    plan = describe_sharding(recipe, CRITEO, tables)
    assert (plan.device, len(plan.ranks), plan.device_bytes) == ("cuda", 8, 80 * 10**9)
    with pytest.raises(UserError, match="does not fit"):
        describe_sharding(
            load_recipe("mlperf", settings=["launch.procs_per_node=2"]), CRITEO, tables
        )


@pytest.mark.long
def test_mlperf_s_features_train_and_export(tmp_path, clicks):
    sizes = load_recipe("mlperf").features.multi_hot_sizes
    settings = (f"features.multi_hot_sizes={sizes}", "features.multi_hot_distribution=pareto")
    outputs = run_stages(tmp_path, clicks, *settings, "launch.device=cpu")
    trained, exported = (outputs[stage].manifest["test"] for stage in ("evaluate", "export"))
    assert trained["auc"] > 0.7
    assert exported["auc"] == pytest.approx(trained["auc"], abs=0.001)
