"""Fitting the scale and the buckets of each number to a sample of it."""

import numpy as np

from clickmill.features.config import FeaturesConfig


def fit_numbers(sample: np.ndarray, config: FeaturesConfig) -> dict[str, np.ndarray]:
    """``sample`` is [numbers, rows]. A value above a boundary lies in the next bucket."""
    buckets = config.number_buckets
    mean, scale = np.zeros(len(sample), np.float32), np.ones(len(sample), np.float32)
    boundaries = np.full((len(sample), max(buckets - 1, 1)), np.inf, np.float32)
    for column, values in enumerate(sample):
        values = np.sort(values[~np.isnan(values)]).astype(np.float64)
        if not len(values):
            continue
        logs = np.sign(values) * np.log1p(np.abs(values))
        mean[column] = logs.mean()
        scale[column] = 1 / logs.std() if logs.std() > 1e-6 else 1
        if buckets:
            cuts = _EDGES[config.bucket_edges](values, buckets)
            cuts = cuts[cuts < values[-1]]  # A bucket above every value would stay untrained.
            boundaries[column, : len(cuts)] = cuts
    return {"mean": mean, "scale": scale} | ({"boundaries": boundaries} if buckets else {})


def _quantiles(values: np.ndarray, buckets: int) -> np.ndarray:
    return np.unique(values[np.arange(1, buckets) * len(values) // buckets])


def _log_squared(values: np.ndarray, buckets: int) -> np.ndarray:
    """The upper ends of the buckets that hold a value. Those beyond the limit become one."""
    levels = np.unique(np.floor(np.log(values[values > 2]) ** 2))
    ends = [np.unique(np.ceil(values[values <= 2])), np.exp(np.sqrt(levels + 1))]
    return np.concatenate(ends)[: buckets - 1]


_EDGES = {"quantiles": _quantiles, "log_squared": _log_squared}
