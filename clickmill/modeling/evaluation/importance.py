"""Permutation importance: what a model loses when one feature's values change rows."""

from dataclasses import replace

import numpy as np

from clickmill.core.events import Events
from clickmill.metrics.differences import Comparison
from clickmill.metrics.meter import MetricSpec
from clickmill.modeling.evaluation.measuring import LabelledRows, Score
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

    places = {name: ("dense", slice(n, n + 1)) for n, name in enumerate(schema.dense)}
    ends = np.cumsum([*schema.slots.values()])
    for (name, slots), end in zip(schema.slots.items(), ends, strict=True):
        places[name] = ("ids", slice(end - slots, end))
    intact, found = scores(rows), {}
    for name, (kind, columns) in places.items():
        values = getattr(rows, kind).copy()
        values[:, columns] = values[order, columns]
        both = scores(replace(rows, **{kind: values})), intact
        if difference := Comparison(spec, rows, both).difference("auc"):
            found[name] = {"auc_loss": difference.change, "stderr": difference.stderr}
    return dict(sorted(found.items(), key=lambda entry: -entry[1]["auc_loss"]))
