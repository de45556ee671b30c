"""The report's own measurements: unseen ids, and permutation importance."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from clickmill.config.data import DataConfig
from clickmill.core.events import Events
from clickmill.data.quality.checked_days import days_of, samples_of
from clickmill.data.shards.days import RunDays
from clickmill.metrics.counts import Metrics
from clickmill.metrics.evidence import FEWEST
from clickmill.modeling.evaluation.differences import Comparison
from clickmill.modeling.evaluation.measuring import LabelledRows, Score
from clickmill.modeling.evaluation.meter import MetricSpec
from clickmill.modeling.features.encoder import load_encoder
from clickmill.schema.rows import Rows
from clickmill.storage.store import Manifests

#: About how many rows of each day are looked up in the vocabulary.
_UNSEEN_ROWS = 2**14
_FEWEST_PERMUTED, _MOST_PERMUTED = 2**11, 2**16
#: The scoring budget for all features together, as a share of the rows that were trained on.
_SHARE_OF_TRAINING = 0.1


def unseen_shares(preprocess: str, features: str, config: DataConfig) -> dict[str, float]:
    """By each day's key, the share of its sampled ids that are not in the vocabulary."""
    days = RunDays.of(Manifests({"preprocess": preprocess}), config)
    encoder, shares = load_encoder(features), {}
    for day, sample in samples_of(days.data.shards, days_of(days)):
        ids = sample.ids[:: max(len(sample) // _UNSEEN_ROWS, 1)]
        with torch.no_grad():
            found = np.concatenate([encoder.ids(part) for part in torch.tensor(ids).split(8192)])
        shares[day.key] = float((found[ids >= 0] == 0).sum() / max((ids >= 0).sum(), 1))
    return shares


def rows_to_permute(rows_trained: int, features: int, val: Metrics) -> int:
    """How many rows to score for each feature: few beside training, but enough for intervals."""
    rows = int(_SHARE_OF_TRAINING * rows_trained / features)
    for_intervals = 2 * FEWEST * val["rows"] // min(val["clicks"], val["rows"] - val["clicks"])
    return min(max(rows, for_intervals, _FEWEST_PERMUTED), _MOST_PERMUTED)


def importance(score: Score, rows: Rows, spec: MetricSpec) -> dict[str, dict[str, Any]]:
    """The main label's ``auc_loss`` and ``stderr`` when each feature is shuffled, worst first.

    ``stderr`` is None if the rows are too few for one.
    """
    order, schema = np.random.default_rng(0).permutation(len(rows)), spec.schema

    def scores(some: Rows) -> np.ndarray:
        return LabelledRows(lambda: [some], spec).scores(score, Events(), "")[1]

    original = scores(rows)
    found: dict[str, dict[str, Any]] = {}
    for name, feature in schema.layout.by_name.items():
        tensor = feature.kind.tensor
        permuted = replace(rows, **{tensor: getattr(rows, tensor).copy()})
        permuted.of(feature)[:] = rows.of(feature)[order]
        if difference := Comparison(spec, rows, (scores(permuted), original)).difference("auc"):
            found[name] = {"auc_loss": difference.change, "stderr": difference.stderr}
    return dict(sorted(found.items(), key=lambda entry: -entry[1]["auc_loss"]))
