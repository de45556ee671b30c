"""Permutation importance: how much AUC a model loses when one feature's values are shuffled."""

from dataclasses import replace

import numpy as np

from clickmill.core.events import Events
from clickmill.modeling.evaluation.differences import Comparison
from clickmill.modeling.evaluation.measuring import LabelledRows, Score
from clickmill.modeling.evaluation.meter import MetricSpec
from clickmill.schema.rows import Rows

_FEWEST_ROWS, _MOST_ROWS = 2**11, 2**16
#: The scoring budget for all features together, as a share of the rows that were trained on.
_SHARE_OF_TRAINING = 0.1


def rows_to_permute(rows_trained: int, features: int) -> int:
    """How many rows to score for each feature, so that this costs little beside training."""
    return min(max(int(_SHARE_OF_TRAINING * rows_trained / features), _FEWEST_ROWS), _MOST_ROWS)


def importance(score: Score, rows: Rows, spec: MetricSpec) -> dict[str, dict[str, float]]:
    """Shuffle each feature, and give the main label's ``auc_loss`` and ``stderr``, worst first."""
    order, schema = np.random.default_rng(0).permutation(len(rows)), spec.schema

    def scores(some: Rows) -> np.ndarray:
        return LabelledRows(lambda: [some], spec).scores(score, Events(), "")[1]

    original, found = scores(rows), {}
    for name, feature in schema.layout.by_name.items():
        tensor = feature.kind.tensor
        permuted = replace(rows, **{tensor: getattr(rows, tensor).copy()})
        permuted.of(feature)[:] = rows.of(feature)[order]
        if difference := Comparison(spec, rows, (scores(permuted), original)).difference("auc"):
            found[name] = {"auc_loss": difference.change, "stderr": difference.stderr}
    return dict(sorted(found.items(), key=lambda entry: -entry[1]["auc_loss"]))
