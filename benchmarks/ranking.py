"""On a real feed log: one model for three labels beside three models, and beside CatBoost."""

import argparse
import itertools
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import kuairand
from benchmarks.comparison import Figure, report
from benchmarks.kuairand import HISTORIES, LABELS
from benchmarks.stages import run_stages
from clickmill.config.recipe import Recipe
from clickmill.core.events import Events
from clickmill.data.shards.row_sets import RowSet
from clickmill.modeling.checkpoints.tensors import Checkpoint
from clickmill.modeling.evaluation.differences import Comparison
from clickmill.modeling.evaluation.measuring import LabelledRows, scores_of
from clickmill.modeling.evaluation.meter import of_label
from clickmill.modeling.evaluation.trained import load_model
from clickmill.storage.store import Manifests

_SEEDS = range(3)
_MOST_LOST = dict(zip(LABELS, (0.002, 0.002, 0.01), strict=True))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ranking", description=__doc__)
    parser.add_argument(
        "folder", type=Path, help="logs/, users.parquet, videos.parquet, columns.json"
    )
    folder = parser.parse_args().folder
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        splits = kuairand.write_splits(folder, work)

        def train(seed: int, label: str, *others: str) -> tuple[Recipe, Manifests]:
            data = {"label": label, "other_labels": [*others]}
            recipe = kuairand.recipe(folder, work, seed, data=data)
            return recipe, Manifests.of(run_stages(work / "store", recipe, "train"))

        joint, single = [], []
        for seed in _SEEDS:
            joint.append(train(seed, *LABELS))
            single.append([train(seed, label)[1] for label in LABELS])
        lines = _one_beside_three([manifests for _, manifests in joint], single)
        lines += _beside_catboost(joint, catboost_scores(kuairand.columns(folder), splits))
    return report(lines)


def _one_beside_three(joint: list[Manifests], single: list[list[Manifests]]) -> list[Figure]:
    def auc(manifests: Manifests, label: int = 0) -> float:
        test: Any = manifests.train.test
        return (test["labels"][LABELS[label]] if label else test)["auc"]

    lines = []
    for label, name in enumerate(LABELS):
        ours = np.mean([auc(each, label) for each in joint])
        theirs = np.mean([auc(each[label]) for each in single])
        title = f"{name}: AUC of one model, {ours:.4f}, less its own model's"
        lines.append(Figure(title, [float(ours - theirs)], "+.4f", least=-_MOST_LOST[name]))
    pairs = zip(joint, single, strict=True)
    times = [one.train.train_seconds / three[0].train.train_seconds for one, three in pairs]
    return [*lines, Figure("Training time, three labels over one", times, ".2f", most=1.3)]


def _beside_catboost(runs: list[tuple[Recipe, Manifests]], theirs: np.ndarray) -> list[Figure]:
    targets = {"auc": {"least": 0.003}, "group_auc": {"least": 0.01}, "logloss": {"most": 0.0}}
    changes: dict[str, list[float]] = {metric: [] for metric in targets}
    for recipe, manifests in runs:
        test = LabelledRows.of(RowSet.of(manifests, "test"), recipe)
        checkpoint = Checkpoint.open(f"{manifests.folders['train']}/{manifests.train.checkpoint}")
        rows, ours = test.scores(scores_of(load_model(checkpoint)), Events(), "")
        comparison = Comparison(test.spec, rows, (theirs, of_label(ours)))
        for metric, found in changes.items():
            difference = comparison.difference(metric)
            assert difference is not None
            assert difference.interval is not None
            found.append(difference.change)
            print(
                f"Seed {recipe.seed}, {metric}: {difference.after:.4f} beside CatBoost's "
                "{:.4f}; 95% interval of the difference, by user: {:+.4f} to {:+.4f}".format(
                    difference.before, *difference.interval
                )
            )
    return [Figure(f"{m} less CatBoost's", changes[m], "+.4f", **targets[m]) for m in targets]


def catboost_scores(columns: dict[str, Any], splits: dict[str, pd.DataFrame]) -> np.ndarray:
    """The test scores of the best of four settings, each stopped by the validation log loss."""
    from catboost import CatBoostClassifier, Pool

    authors = pd.concat(splits.values()).groupby("video_id").author_id.first().to_dict()

    def pool(rows: pd.DataFrame) -> Pool:
        categories = rows[[*columns["categories"], "tag"]].map(str)
        counts = {}
        for name in HISTORIES:  # Trees cannot read a list, so they get counts from it.
            lists = [[] if each is None else [*map(int, each)] for each in rows[name]]
            counts[f"{name}_length"] = [*map(len, lists)]
            counts[f"{name}_video"] = [*map(list.count, lists, rows.video_id)]
            by_author = ([*map(authors.get, each)] for each in lists)
            counts[f"{name}_author"] = [*map(list.count, by_author, rows.author_id)]
        features = categories.join(rows[columns["numbers"]]).assign(**counts)
        return Pool(features, rows[LABELS[0]], [*categories])

    train, val, test = map(pool, splits.values())
    models = []
    for depth, combined in itertools.product((6, 8), (1, 2)):
        settings = {"depth": depth, "max_ctr_complexity": combined, "learning_rate": 0.1}
        model = CatBoostClassifier(2000, **settings, verbose=False, allow_writing_files=False)
        model.fit(train, eval_set=val, early_stopping_rounds=40)
        models.append((loss := model.best_score_["validation"]["Logloss"], model))
        print(f"CatBoost, {settings}: {model.tree_count_} trees, validation log loss {loss:.4f}")
    return min(models, key=lambda pair: pair[0])[1].predict_proba(test)[:, 1].astype(np.float32)


if __name__ == "__main__":
    sys.exit(main())
