"""Where a table lives must not change what is learnt."""

import pytest

from tests.modeling.training.kinks import compares_roundings, relu
from tests.modeling.training.plain_torch import plain_losses
from tests.pipeline import weights

# Adagrad would hide a gradient that is wrongly scaled. At these rates the tables move far.
SGD = (
    "train.table_optimizer=sgd",
    "train.table_lr=30",
    "train.dense_optimizer=sgd",
    "train.dense_lr=0.3",
)


def everywhere(kind):
    return f'train.sharding={{"*"="{kind}"}}'


@pytest.mark.parametrize("settings", [(), SGD], ids=["adagrad", "sgd"])
@compares_roundings
def test_one_rank_matches_plain_torch(train, settings):
    run = train.undisturbed("1x1", *settings)
    plain = plain_losses(
        run.spec.inputs["preprocess"], run.spec.inputs["features"], run.spec.recipe, relu
    )
    assert len(plain) == 32
    assert run.losses == pytest.approx(plain, abs=1e-5)


@pytest.mark.parametrize(
    ("shape", "kind"),
    [
        ("1x2", "table_wise"),
        ("1x2", "row_wise"),
        ("1x3", "row_wise"),
        ("1x2", "column_wise"),
        ("1x2", "data_parallel"),
        ("2x2", "table_row_wise"),
    ],
)
@compares_roundings
def test_each_sharding_matches_one_rank_with_sgd(train, shape, kind):
    alone, sharded = train.undisturbed("1x1", *SGD), train(shape, *SGD, everywhere(kind))
    assert {table["sharding"] for table in sharded.result["plan"]} == {kind}
    assert len({rank for table in sharded.result["plan"] for rank in table["ranks"]}) > 1
    assert sharded.losses == pytest.approx(alone.losses, abs=1e-5)
    assert (weights(sharded.checkpoint) - weights(alone.checkpoint)).abs().max() < 1e-5


@compares_roundings
def test_mixed_shardings_an_odd_dimension_and_dlrm(train):
    model = ("model.kind=dlrm", "model.embedding_dim=7", *SGD)
    mixed = 'train.sharding={C1="row_wise", C2="column_wise", C3="data_parallel", I1="row_wise"}'
    alone, sharded = train("1x1", *model), train("1x2", *model, mixed)
    assert sharded.losses == pytest.approx(alone.losses, abs=1e-5)
    assert (weights(sharded.checkpoint) - weights(alone.checkpoint)).abs().max() < 1e-5


def test_torchrec_still_withholds_row_wise_sharding_on_cpu():
    """When this fails, ``Sharder.sharding_types`` can go."""
    from clickmill.modeling.training.sharded.rec import EmbeddingBagCollectionSharder

    assert "row_wise" not in EmbeddingBagCollectionSharder().sharding_types("cpu")
