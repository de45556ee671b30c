"""Training with other labels, weights and shared tables."""

import numpy as np
import pytest

from clickmill.core.errors import Preempted, UserError
from clickmill.data.shards.row_sets import RowSet
from clickmill.modeling.evaluation.measuring import scores_of
from clickmill.modeling.evaluation.trained import load_model
from clickmill.schema.rows import Rows
from tests import feed
from tests.modeling.training.kinks import compares_roundings
from tests.modeling.training.test_sharding import SGD, everywhere
from tests.pipeline import weights

ALL = (*feed.FEATURES, feed.LABELS, *feed.MEASURED, *feed.SHARED)
MINE = """
import torch
from torch import nn

class Mine(nn.Module):
    def __init__(self, config, dense_width: int, tables: int{labels}) -> None:
        super().__init__()
        self.last = nn.Linear(tables * config.embedding_dim, {outputs})
        self.gain = float(config.params["gain"])

    def forward(self, dense: torch.Tensor, embeddings: torch.Tensor) -> torch.Tensor:
        return self.gain * self.last(embeddings.flatten(1)).squeeze(1)
"""


@pytest.fixture(scope="module")
def frame():
    return feed.feed(20_000)


@pytest.fixture(scope="module")
def log(tmp_path_factory, frame):
    frame.to_parquet(path := tmp_path_factory.mktemp("feed") / "log.parquet")
    return path


def scores(run):
    rows = Rows.concatenate([*RowSet.of(run.spec.manifests, "test").batches(4096)])
    return scores_of(load_model(run.checkpoint))(rows.dense, rows.ids)


@compares_roundings
def test_one_and_three_ranks_learn_and_measure_alike(train, log, frame):
    alone = train("1x1", *ALL, *SGD, data=log)
    sharded = train("1x3", *ALL, *SGD, everywhere("row_wise"), data=log)
    assert sharded.losses == pytest.approx(alone.losses, abs=1e-5)
    assert [table.name for table in sharded.checkpoint.tables] == ["item", "tab", "age"]
    for run in (alone, sharded):
        scored = frame[-2000:].copy()
        scored[["probability", "probability_long", "probability_bought"]] = scores(run)
        assert {*run.result["test"]["segments"]["tab"]} == {"home", "Zürich/7", "(missing)"}
        # The plain model's last bits differ from the ranks', which swaps a few close pairs.
        assert feed.largest_error(run.result["test"], scored) < 1e-4


@compares_roundings
def test_a_weight_of_two_gives_the_loss_of_the_row_twice(train, tmp_path, frame):
    some = frame[:600].assign(w=np.tile([1, 2], 300))
    some.to_parquet(weighted := tmp_path / "weighted.parquet")
    some.loc[some.index.repeat(some.w)].to_parquet(repeated := tmp_path / "repeated.parquet")
    frame[600:1000].assign(w=1).to_parquet(val := tmp_path / "val.parquet")
    frame[1000:1400].assign(w=1).to_parquet(test := tmp_path / "test.parquet")
    settings = ("data.label=click", 'data.categories=["item"]', feed.LABELS, *SGD)
    settings += (f'data.val_paths=["{val}"]', f'data.test_paths=["{test}"]')
    settings += ("train.batch_size=1000", "train.epochs=4", "features.min_count=1")
    once = train("1x1", *settings, "data.weight=w", data=weighted)
    twice = train("1x1", *settings, data=repeated)
    assert once.losses == pytest.approx(twice.losses, abs=1e-6)
    assert weights(once.checkpoint) == pytest.approx(weights(twice.checkpoint), abs=1e-6)


@pytest.mark.parametrize("kind", ["fcn", "mmoe"])
def test_every_label_is_learnt_and_stays_calibrated_with_few_negatives(train, tmp_path, kind):
    # Only clicked rows have the last label. With a third of these, its AUC depends on the seed.
    feed.feed(60_000).to_parquet(log := tmp_path / "log.parquet")
    settings = (f"model.kind={kind}", "train.keep_negatives=0.25", "train.batch_size=128")
    run = train("1x1", *feed.FEATURES, feed.LABELS, *settings, data=log)
    test = run.result["test"]
    for metrics in (test, *test["labels"].values()):
        assert metrics["auc"] > 0.66
        assert metrics["calibration"] == pytest.approx(1, abs=0.08)


@pytest.mark.long
def test_a_resumed_run_has_the_same_bits_with_split_layers_too(train, log):
    settings = (
        *ALL,
        "train.dense_sharding=fsdp",
        "train.tensor_parallel=2",
        "model.top_layers=[8]",
    )
    whole = train("1x2", *settings, data=log)
    folder = f"{whole.spec.folder}-stopped"
    with pytest.raises(Preempted):
        train("1x2", *settings, data=log, folder=folder, stop_at=9)
    resumed = train("1x2", *settings, data=log, folder=folder)
    assert weights(resumed.checkpoint).equal(weights(whole.checkpoint))


@pytest.mark.parametrize("kind", ["dcn", "mmoe", "custom"])
def test_a_warm_start_adds_and_moves_labels_and_keeps_the_others_scores(train, log, tmp_path, kind):
    (mine := tmp_path / "mine.py").write_text(MINE.format(labels="", outputs=1))
    model = [f"model.import_path={mine}:Mine", "model.params.gain=3"]
    settings = (*feed.FEATURES, *(model if kind == "custom" else [f"model.kind={kind}"]))
    still = ("train.dense_lr=1e-12", "train.table_lr=1e-12", "train.only_new_rows=false")

    def after(run, labels, *more):
        start = f"train.warm_start={run.checkpoint.folder}"
        changed = (f"data.other_labels={labels}", start, *more)
        return train("1x1", *settings, *changed, data=log)

    first = train("1x1", *settings, data=log)
    assert scores(after(first, ["long"], *still))[:, 0] == pytest.approx(scores(first), abs=1e-6)
    second = after(first, ["long"], still[-1])
    assert second.result["test"]["labels"]["long"]["auc"] > 0.6
    moved = scores(after(second, ["bought", "long"], *still))
    assert moved[:, [0, 2]] == pytest.approx(scores(second), abs=1e-6)


def test_a_model_of_ones_own_may_give_all_labels_itself(train, log, tmp_path):
    settings = (*feed.FEATURES, feed.LABELS, "model.params.gain=3")
    for name, outputs in (("right", "labels"), ("wrong", 2)):
        (tmp_path / f"{name}.py").write_text(MINE.format(labels=", labels: int", outputs=outputs))
    right = f"model.import_path={tmp_path}/right.py:Mine"
    run = train("1x1", *settings, right, data=log)
    assert run.checkpoint.dense("weights.")["model.last.bias"].shape == (3,)
    assert run.result["test"]["labels"]["long"]["auc"] > 0.6
    with pytest.raises(UserError, match=r"return the shape \[rows, 3\]"):
        train("1x1", *settings, f"model.import_path={tmp_path}/wrong.py:Mine", data=log)
