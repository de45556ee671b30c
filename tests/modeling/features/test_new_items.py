"""Vector features from a log to an export: new items are ranked by their content, and measured."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score

from clickmill.config.model import MODEL_KINDS
from clickmill.modeling.evaluation.stored_scores import read_scores
from clickmill.modeling.features.encoder import load_encoder
from clickmill.operations.result import describe_unseen
from clickmill.scorer.scorer import Scorer
from clickmill.storage.store import Manifests
from tests.pipeline import checkpoint_of, messages, run_stages

LENGTH, OLD_ITEMS = 64, 150
COLUMNS = ('data.categories=["user", "item"]', f"data.vectors={{title={LENGTH}}}")
BARE = """
import sys
sys.modules["clickmill"] = None
import runpy, pyarrow.parquet
scorer = runpy.run_path(sys.argv[1] + "/scoring.py")["Scorer"](sys.argv[1])
print(*scorer.predict(pyarrow.parquet.read_table(sys.argv[2]).to_pylist()[-50:]))
"""


def draw(seed=0, rows=20_000):
    """A click depends on the user's taste and the item's topics. The last tenth has new items."""
    world, random = np.random.default_rng(0), np.random.default_rng(seed + 1)
    topics, tastes = world.normal(size=(2 * OLD_ITEMS, 3)), world.normal(size=(20, 3))
    titles = topics @ world.normal(size=(3, LENGTH)) + world.normal(size=LENGTH)
    titles = (titles / np.linalg.norm(titles, axis=1, keepdims=True)).astype(np.float32)
    user, item = random.integers(20, size=rows), random.integers(OLD_ITEMS, size=rows)
    item[-rows // 10 :: 2] += OLD_ITEMS
    logits = (1.5 * tastes[user] * topics[item]).sum(axis=1)
    columns = {"label": (logits + random.logistic(size=rows) > 0).astype(int), "user": user}
    columns |= {"item": item, "title": [None if each % 50 == 0 else titles[each] for each in item]}
    return pd.DataFrame(columns).assign(w=random.integers(1, 4, rows), saved=user % 2)


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    draw().to_parquet(path := tmp_path_factory.mktemp("titles") / "day_0.parquet")
    return path


@pytest.fixture(scope="module")
def outputs(log):
    return run_stages(log.parent / "store", log, *COLUMNS, 'export.formats=["onnx"]')


def check_unseen(outputs, log, weighted=False):
    """Hold the slice of new items to scikit-learn, and return its AUC."""
    test, scores = pd.read_parquet(log)[-2000:], read_scores(Manifests.of(outputs), "test")
    new = (test["item"] >= OLD_ITEMS).to_numpy()
    pairs = test["label"][new], scores.reshape(len(test), -1)[new, 0]
    weights = test["w"][new] if weighted else None
    (found,) = outputs["train"].manifest["test"]["unseen"].items()
    assert (found[0], found[1]["rows"], found[1]["clicks"]) == ("item", 1000, pairs[0].sum())
    assert found[1]["auc"] == pytest.approx(roc_auc_score(*pairs, sample_weight=weights))
    assert found[1]["logloss"] == pytest.approx(log_loss(*pairs, sample_weight=weights), abs=1e-6)
    return found[1]["auc"]


def test_new_items_are_ranked_by_their_content_and_have_a_slice_of_the_metrics(outputs, log):
    assert (auc := check_unseen(outputs, log)) > 0.8
    measured = outputs["evaluate"].manifest
    assert "unseen" not in measured["val"]
    assert describe_unseen(measured["test"]) == f"item: AUC {auc:.4f} on 1,000 rows"


def test_the_export_alone_gives_trainings_scores(outputs, log):
    folder, expected = outputs["export"].path, read_scores(Manifests.of(outputs), "test")
    printed = subprocess.check_output([sys.executable, "-I", "-c", BARE, folder, log], text=True)
    np.testing.assert_allclose(np.array(printed.split(), float), expected[-50:], atol=0.02)


@pytest.mark.parametrize("torchscript", [False, True])
def test_a_missing_vector_is_neither_zeros_nor_the_mean(outputs, log, torchscript):
    scorer = Scorer(outputs["export"].path, torchscript=torchscript)
    mean = load_encoder(outputs["features"].path).vectors.mean.numpy()
    titles = [None, [0] * LENGTH, mean, [3e38] * LENGTH]
    scores = scorer.predict({"user": [1] * 4, "item": ["new"] * 4, "title": titles})
    assert np.isfinite(scores).all()
    assert len({*scores}) == 4
    dense, ids = scorer.arrays([{"user": 1, "item": "new", "title": mean}])
    dense[0, 5] = np.nan
    assert scorer.score(dense, ids)[0] == pytest.approx(scores[0], abs=1e-6)


def test_vectors_of_another_scale_are_reported_as_skew(outputs, log):
    rows = pd.read_parquet(log)[:500].dropna()
    with pytest.warns(UserWarning, match="title seems to be in another unit"):
        Scorer(outputs["export"].path).predict(rows.assign(title=rows["title"] * 30))


def test_the_network_gets_the_same_inputs_at_any_scale_and_offset(outputs, log, tmp_path):
    rows, offset = pd.read_parquet(log), np.linspace(-300, 900, LENGTH)
    moved = rows.assign(title=[None if v is None else v * 700 + offset for v in rows["title"]])
    moved.to_parquet(tmp_path / "moved.parquet")
    other = run_stages(tmp_path, tmp_path / "moved.parquet", *COLUMNS, until="features")
    ours, theirs = (
        load_encoder(run["features"].path).vectors(torch.tensor(np.stack(each["title"].dropna())))
        for run, each in ((outputs, rows), (other, moved))
    )
    # Each log has a sample of its own.
    np.testing.assert_allclose(ours, theirs, atol=0.05)
    np.testing.assert_allclose([ours.mean(dim=0) + 1, ours.std(dim=0)], 1, atol=0.05)


def test_a_warm_start_keeps_the_scaling(outputs, log, tmp_path):
    later = draw(1, 4000).dropna()
    later.assign(title=later["title"] * 1.2).to_parquet(tmp_path / "day_1.parquet")
    parent = f"train.warm_start={checkpoint_of(outputs['train']).folder}"
    warm = run_stages(tmp_path, tmp_path / "day_1.parquet", *COLUMNS, parent, until="features")
    old, new = (load_encoder(run["features"].path).vectors for run in (outputs, warm))
    assert warm["features"].manifest["warm_start"]
    assert old.mean.equal(new.mean)
    assert old.scale.equal(new.scale)


@pytest.mark.long
def test_a_warm_start_on_two_ranks_may_add_a_column(outputs, log, tmp_path):
    draw(1).to_parquet(later := tmp_path / "day_1.parquet")
    parent = f"train.warm_start={checkpoint_of(outputs['train']).folder}"
    settings = parent, "launch.procs_per_node=2", "train.tables=torchrec", 'data.numbers=["saved"]'
    warm = run_stages(tmp_path, later, *COLUMNS, *settings, "data.weight=w", until="evaluate")
    assert "The others keep their weights" in " ".join(messages(warm["features"].path))
    assert check_unseen(warm, later, weighted=True) > 0.8


@pytest.mark.long
@pytest.mark.parametrize("kind", [kind for kind in MODEL_KINDS if kind != "custom"])
def test_every_model_learns_from_vectors(kind, log):
    settings = f"model.kind={kind}", 'data.other_labels=["saved"]', "train.epochs=3"
    outputs = run_stages(log.parent / "store", log, *COLUMNS, *settings)
    assert check_unseen(outputs, log) > 0.7


@pytest.mark.long
@pytest.mark.parametrize("dense", ["int8", "bf16"])
def test_every_format_takes_vectors_with_a_quantized_projection(dense, log):
    formats = ["pt2", "torchrec", *(["onnx"] if dense == "int8" else [])]
    settings = f"export.formats={formats}", f"quantize.dense_precision={dense}"
    settings += "model.embedding_dim=32", "quantize.max_auc_loss=0.01"
    exported = run_stages(log.parent / "store", log, *COLUMNS, *settings)["export"].manifest
    assert exported["formats"].keys() >= {*formats}
    assert exported["test"]["auc"] > 0.8
