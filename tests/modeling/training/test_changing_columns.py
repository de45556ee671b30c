"""A warm start from a model of other columns."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from clickmill.data.shards.row_sets import RowSet
from clickmill.modeling.evaluation.measuring import scores_of
from clickmill.modeling.evaluation.trained import load_model
from clickmill.schema.rows import Rows
from tests.pipeline import messages

STILL = ("train.table_lr=1e-12", "train.dense_lr=1e-12")
OLD = ('data.numbers=["price"]', 'data.categories=["site", "user"]', "data.lists.tags=2")
ALL = ('data.numbers=["age", "price"]', 'data.categories=["user", "city", "site"]')
ALL += ("data.lists={seen=3, tags=2}",)
ADDED = ("age", "city", "seen")


def write_day(path, day, empty=(), rows=1500):
    random = np.random.default_rng(day)
    table = {name: random.random(rows) * 90 for name in ("price", "age")}
    table |= {name: random.integers(20, size=rows) for name in ("site", "user", "city")}
    table |= {name: random.integers(9, size=(rows, 2)).tolist() for name in ("tags", "seen")}
    chance = 0.1 + table["price"] / 400 + 0.2 * (table["site"] % 2) + 0.35 * (table["city"] % 2)
    table = pa.table(table | {"label": (random.random(rows) < chance).astype(int)})
    for name in empty:
        place = table.schema.get_field_index(name)
        table = table.set_column(place, name, pa.nulls(rows, table[name].type))
    path.parent.mkdir(exist_ok=True)
    pq.write_table(table, path)


def scores(run, spec):
    """Those of the run's model on the test rows of a spec of its columns."""
    rows = Rows.concatenate([*RowSet.of(spec.manifests, "test").batches(4096)])
    return scores_of(load_model(run.checkpoint))(rows.dense, rows.ids)


def starting_from(run):
    return f"train.warm_start={run.checkpoint.folder}"


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ("1x2", ('train.sharding={"*"="row_wise"}',)),
        pytest.param(
            "1x2",
            ('train.sharding={"*"="row_wise"}', "train.dense_sharding=fsdp"),
            marks=pytest.mark.long,
        ),
        ("1x1", ("model.kind=transformer", "features.ids=hash", "features.hash_rows=50")),
    ],
)
def test_with_added_columns_it_starts_at_its_parent_s_scores(train, tmp_path, shape, settings):
    logs = tmp_path / "logs"
    write_day(logs / "day_0.parquet", 0)
    first = train(shape, *OLD, *settings, data=logs)
    write_day(logs / "day_1.parquet", 1)
    second = train(shape, *ALL, *settings, *STILL, starting_from(first), data=logs)
    assert "added age, city, seen" in messages(second.spec.inputs["features"])[0]
    expected = scores(first, train.spec(shape, *OLD, *settings, data=logs))
    assert expected.std() > 1e-3
    assert scores(second, second.spec) == pytest.approx(expected, abs=1e-6)


def test_columns_that_were_empty_start_as_missing_and_are_then_learnt(train, tmp_path):
    logs, empty, small = tmp_path / "logs", tmp_path / "empty", "train.batch_size=64"
    for folder in (logs, empty):
        write_day(folder / "day_0.parquet", 0, ADDED)
        write_day(folder / "day_1.parquet", 1, ADDED if folder == empty else ())
    first = train("1x1", *ALL, small, data=logs / "day_0.parquet")
    still = train("1x1", *ALL, *STILL, starting_from(first), data=logs)
    assert {*still.spec.manifests.features.first_values} == {*ADDED}
    assert still.checkpoint.index.tables["age"] == 33
    expected = scores(first, train.spec("1x1", *ALL, data=empty))
    assert scores(still, still.spec) == pytest.approx(expected, abs=1e-6)

    without_user = 'data.categories=["city", "site"]'
    second = train("1x1", *ALL, without_user, small, starting_from(first), data=logs)
    assert "user" not in second.checkpoint.index.tables
    assert second.result["test"]["auc"] > still.result["test"]["auc"] + 0.03


def test_a_model_of_one_s_own_starts_from_scratch_and_says_why(train, tmp_path):
    (tmp_path / "own.py").write_text(
        "import torch\n"
        "class Own(torch.nn.Module):\n"
        "    def __init__(self, config, dense_width, tables):\n"
        "        super().__init__()\n"
        "        self.layer = torch.nn.Linear(tables * config.embedding_dim, 1)\n"
        "    def forward(self, dense, embeddings):\n"
        "        return self.layer(embeddings.flatten(1)).squeeze(1)\n"
    )
    logs, own = tmp_path / "logs", f"model.import_path={tmp_path}/own.py:Own"
    write_day(logs / "day_0.parquet", 0)
    first = train("1x1", *OLD, own, data=logs)
    spec = train.spec("1x1", *ALL, own, starting_from(first), data=logs)
    assert spec.manifests.features.warm_start is None
    assert (
        "Own belong to which, so training starts from scratch"
        in messages(spec.inputs["features"])[0]
    )
