"""List-valued columns, and tables without numbers or without ids."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from clickmill.data.shards.row_sets import RowSet
from clickmill.modeling.evaluation.measuring import scores_of
from clickmill.modeling.evaluation.trained import load_model
from tests.modeling.training.kinks import compares_roundings
from tests.modeling.training.test_sharding import SGD, everywhere
from tests.pipeline import measure


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """A click is likely when the tags hold "t0", or the price is high."""
    random = np.random.default_rng(0)
    tags = [[f"t{n}" for n in random.choice(12, random.integers(0, 6), False)] for _ in range(8000)]
    price = random.random(8000)
    chance = 0.05 + 0.6 * np.array(["t0" in each for each in tags]) + 0.3 * price
    columns = {"clicked": (random.random(8000) < chance).astype(int), "tags": tags, "price": price}
    path = tmp_path_factory.mktemp("lists") / "log.parquet"
    pyarrow.parquet.write_table(pa.table(columns | {"site": random.integers(0, 9, 8000)}), path)
    return path


def val_aucs(run):
    """As the sharded model measured it, and as the plain one that gets exported does."""
    rows = RowSet.open(run.spec.inputs["preprocess"], run.spec.inputs["features"], "val")
    plain = measure(scores_of(load_model(run.checkpoint)), rows.batches(333)).metrics()["auc"]
    return run.checkpoint.index.progress["best_auc"], plain


@compares_roundings
def test_lists_are_pooled_alike_across_row_shards_and_in_the_plain_model(train, table):
    columns = ('data.numbers=["price"]', 'data.categories=["site"]', "data.lists.tags=4")
    settings = ("data.label=clicked", *columns, *SGD)
    alone = train("1x1", *settings, data=table)
    sharded = train("1x2", *settings, everywhere("row_wise"), data=table)
    assert sharded.losses == pytest.approx(alone.losses, abs=1e-5)
    trained, plain = val_aucs(sharded)
    assert plain == pytest.approx(trained, abs=1e-4)


@pytest.mark.parametrize(
    ("column", "least_auc"), [("data.lists.tags=5", 0.66), ('data.numbers=["price"]', 0.56)]
)
def test_a_single_column_is_learnt(train, table, column, least_auc):
    run = train("1x1", "data.label=clicked", column, data=table)
    trained, plain = val_aucs(run)
    assert plain == pytest.approx(trained, abs=1e-4)
    assert plain > least_auc
