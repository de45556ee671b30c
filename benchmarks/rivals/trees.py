"""LightGBM, stopped early on the validation rows."""

import lightgbm
import numpy as np

from benchmarks.rivals.rows import CATEGORIES, NUMBERS, Log
from clickmill.core.resources import cores

#: A split takes one id from the rest, or parts the ids into two sets.
GRID = {"one_hot": [True, False], "leaves": [12, 32]}


def fit(log: Log, one_hot: bool, leaves: int) -> np.ndarray:
    inputs = np.hstack([log.numbers, log.ids(10 if one_hot else 30)])
    categories = [*range(NUMBERS, NUMBERS + CATEGORIES)]
    train = lightgbm.Dataset(
        inputs[log.train].copy(), log.labels[log.train], categorical_feature=categories
    )
    val = train.create_valid(inputs[log.val].copy(), log.labels[log.val])
    settings = {
        "objective": "binary",
        "metric": "auc",
        "num_leaves": leaves,
        "learning_rate": 0.1 if one_hot else 0.06,
        "max_cat_to_onehot": len(inputs) if one_hot else 4,
        # LightGBM's defaults for these overfit the ids badly.
        "feature_fraction": 0.3,
        "lambda_l2": 20,
        "cat_smooth": 100,
        "cat_l2": 100,
        "early_stopping_round": 50,
        "num_threads": cores(),
        "force_col_wise": True,
        "deterministic": True,
        "verbose": -1,
    }
    model = lightgbm.train(settings, train, 2000, [val])
    return np.asarray(model.predict(inputs[log.held_out], raw_score=True))
