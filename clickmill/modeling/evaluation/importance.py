"""Permutation importance: what a model loses when one feature's values change rows."""

from dataclasses import replace

import numpy as np

from clickmill.core.events import Events
from clickmill.modeling.evaluation.differences import Comparison
from clickmill.modeling.evaluation.measuring import LabelledRows, Score
from clickmill.modeling.evaluation.meter import MetricSpec
from clickmill.schema.rows import Rows

_FEWEST_ROWS, _MOST_ROWS = 2**11, 2**16
#: All features together score this share of the rows that training has passed over.
_SHARE_OF_TRAINING = 0.1


def rows_to_permute(rows_trained: int, features: int) -> int:
    return min(max(int(_SHARE_OF_TRAINING * rows_trained / features), _FEWEST_ROWS), _MOST_ROWS)


def importance(score: Score, rows: Rows, spec: MetricSpec) -> dict[str, dict[str, float]]:
    """By feature, the main label's ``auc_loss`` and its ``stderr``, the largest loss first."""
    order, schema = np.random.default_rng(0).permutation(len(rows)), spec.schema

    def scores(some: Rows) -> np.ndarray:
        return LabelledRows(lambda: [some], spec).scores(score, Events(), "")[1]

    intact, found = scores(rows), {}
    for name, feature in schema.layout.by_name.items():
        tensor = feature.kind.tensor
        permuted = replace(rows, **{tensor: getattr(rows, tensor).copy()})
        permuted.of(feature)[:] = rows.of(feature)[order]
        both = scores(permuted), intact
        if difference := Comparison(spec, rows, both).difference("auc"):
            found[name] = {"auc_loss": difference.change, "stderr": difference.stderr}
    return dict(sorted(found.items(), key=lambda entry: -entry[1]["auc_loss"]))
