"""The report's logistic regression, against scikit-learn's on the same rows."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import OneHotEncoder

from clickmill.data.shards.row_sets import RowSet
from clickmill.modeling.evaluation.baseline import fit_baseline, learnt_rows
from clickmill.modeling.features.encoder import load_encoder
from clickmill.storage.store import Manifests
from tests.pipeline import run_stages

IDS = ["user", "item"]


def drawn(spread, offset=-1.0, rows=30_000, users=1000):
    random = np.random.default_rng(0)
    user, item = random.integers(users, size=rows), random.integers(300, size=rows)
    logits = spread * (random.normal(size=users)[user] + random.normal(size=300)[item]) + offset
    clicked = random.random(rows) < 1 / (1 + np.exp(-logits))
    return pd.DataFrame({"clicked": clicked.astype(int), "user": user, "item": item, "w": 1.0})


def fitted(folder, frame, *settings, logged_negatives=1.0):
    frame.to_parquet(path := folder / "rows.parquet")
    columns = ("data.label=clicked", f"data.categories={IDS}")
    manifests = Manifests.of(
        run_stages(folder / "store", path, *columns, *settings, until="features")
    )
    learnt, val = learnt_rows(manifests), RowSet.of(manifests, "val")
    score = fit_baseline(load_encoder(manifests.folders["features"]), learnt, val, logged_negatives)
    (test,) = RowSet.of(manifests, "test").batches(len(frame))
    return SimpleNamespace(rows=learnt.rows, labels=test.labels, scores=score(test.dense, test.ids))


def best_of_scikit_learn(frame):
    inputs, labels = OneHotEncoder().fit_transform(frame[IDS]), frame.clicked.to_numpy()
    train, test = slice(len(frame) * 8 // 10), slice(len(frame) * 9 // 10, None)
    models = [LogisticRegression(C=c, solver="liblinear") for c in (0.03, 0.2, 1, 5)]
    models = [each.fit(inputs[train], labels[train], frame.w[train]) for each in models]
    return max(roc_auc_score(labels[test], each.decision_function(inputs[test])) for each in models)


@pytest.mark.parametrize(("spread", "offset"), [(0.3, -1), (2, -1), (1, -4.5)])
def test_it_is_as_good_with_weak_ids_strong_ids_and_rare_clicks(tmp_path, spread, offset):
    found = fitted(tmp_path, frame := drawn(spread, offset))
    assert found.rows == 24_000
    auc = roc_auc_score(found.labels, found.scores)
    assert auc == pytest.approx(best_of_scikit_learn(frame), abs=0.01)


def test_it_learns_the_ids_that_are_too_rare_for_the_model_s_vocabulary(tmp_path):
    found = fitted(tmp_path, frame := drawn(2, users=20_000))
    auc = roc_auc_score(found.labels, found.scores)
    assert auc == pytest.approx(best_of_scikit_learn(frame), abs=0.01)


def test_it_learns_a_list_s_items_in_any_place_beside_synthetic_indices(tmp_path):
    frame, random = drawn(1), np.random.default_rng(1)
    seen = [[*random.integers(50, size=random.integers(3)), f"i{item}"] for item in frame.item]
    listed = frame.assign(item=0, seen=[[*map(str, items)] for items in seen])
    found = fitted(tmp_path, listed, "data.lists.seen=4", "features.multi_hot_sizes=[2, 3]")
    auc = roc_auc_score(found.labels, found.scores)
    assert auc == pytest.approx(best_of_scikit_learn(frame), abs=0.01)


def test_it_learns_the_rows_weights_and_not_their_order(tmp_path):
    frame = drawn(1)
    frame.loc[:11_999, "clicked"], frame.loc[:11_999, "w"] = 1 - frame.clicked[:12_000], 0.01
    frame[:24_000] = frame[:24_000].sort_values("clicked").to_numpy()
    found = fitted(tmp_path, frame, "data.weight=w")
    auc = roc_auc_score(found.labels, found.scores)
    assert auc == pytest.approx(best_of_scikit_learn(frame), abs=0.01)


def test_it_learns_only_the_sampled_non_clicks_and_stays_calibrated(tmp_path):
    frame = drawn(0.7, -2)
    found = fitted(tmp_path, frame, "train.keep_negatives=0.25", logged_negatives=0.5)
    clicks = frame.clicked[:24_000].sum()
    assert found.rows == pytest.approx(clicks + (24_000 - clicks) / 4, rel=0.02)
    traffic = np.where(found.labels, 1, 2)
    assert traffic @ found.scores == pytest.approx(found.labels.sum(), rel=0.15)
