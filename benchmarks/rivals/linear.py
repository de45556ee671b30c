"""Logistic regression on one-hot ids, one-hot buckets of dense features, and their logarithms."""

import numpy as np
from scipy import sparse
from sklearn.linear_model import LogisticRegression

from benchmarks.rivals.rows import Log

GRID = {"min_count": [2, 10], "inverse_l2": [0.03, 0.06, 0.12]}
_BUCKETS = 32


def fit(log: Log, min_count: int, inverse_l2: float) -> np.ndarray:
    buckets = []
    for values in log.numbers.T:
        cuts = np.unique(np.nanquantile(values[log.train], np.arange(1, _BUCKETS) / _BUCKETS))
        buckets.append(np.where(np.isnan(values), 0, 1 + np.searchsorted(cuts, values)))
    codes = np.column_stack([log.ids(min_count), *buckets])
    columns = codes + np.cumsum([0, *(codes.max(axis=0)[:-1] + 1)])
    starts = np.arange(0, codes.size + 1, codes.shape[1])
    one_hot = sparse.csr_matrix((np.ones(codes.size), columns.ravel(), starts))
    logs = np.sign(log.numbers) * np.log1p(np.abs(log.numbers))
    logs = (logs - np.nanmean(logs[log.train], axis=0)) / np.nanstd(logs[log.train], axis=0)
    inputs = sparse.hstack([one_hot, np.nan_to_num(logs)], format="csr")
    model = LogisticRegression(
        C=inverse_l2, solver="liblinear", dual=True, tol=0.01, random_state=0
    )
    model.fit(inputs[log.train], log.labels[log.train])
    return model.decision_function(inputs[log.held_out])
