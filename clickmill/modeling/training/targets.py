"""Each row's labels, and its weight in the loss of each."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from clickmill.config.recipe import Recipe
from clickmill.formats.manifests import FeaturesManifest
from clickmill.schema.columns import Schema
from clickmill.schema.rows import Rows
from clickmill.storage.spec import Spec


@dataclass(frozen=True)
class Targets:
    """Gives labels and weights as ``[rows]``, or with several labels as ``[rows, labels]``."""

    schema: Schema
    #: By label: the weight in the loss of a row without a click, and of one with a click.
    factors: np.ndarray

    @classmethod
    def of(cls, recipe: Recipe, features: FeaturesManifest) -> Self:
        """A run's targets. Weights get a mean of 1, so that their unit does not change the rates.

        Dropping non-clicks shifts the main label's logit by a constant, which ``Objective`` adds.
        No constant does that for another label, so there a non-click stands for the dropped ones.
        """
        schema, config, window = features.schema, recipe.train, features.window
        others, kept = window.rows - window.clicks, config.keep_negatives
        logged = recipe.data.logged_negatives
        mean = (window.clicks + others / logged) / (window.clicks + others * kept)
        standing_for = np.array([1 / (kept * logged), 1]) / mean
        factors = np.array([[1, 1], *[standing_for] * (len(schema.labels) - 1)])
        chosen = np.array([[config.label_weights.get(name, 1)] for name in schema.labels])
        return cls(schema, factors * chosen / features.mean_weight)

    def __call__(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        values, kinds = rows.by_label(self.schema), self.schema.label_kinds
        labels = np.column_stack([*values.values()])
        known = np.column_stack([kinds[name].is_known(own) for name, own in values.items()])
        weights = self.factors.T[rows.labels] * known
        if self.schema.weight:
            weights *= rows.extras[self.schema.weight.stored][:, None]
        if labels.shape[1] == 1:
            return labels[:, 0], weights[:, 0]
        return np.where(known, labels, 0), weights


def targets_of(spec: Spec) -> Targets | None:
    """A run's targets, or None if it has one label, and all rows weigh the same."""
    features = spec.manifests.features
    weighted = features.schema.weight or len(features.schema.labels) > 1
    return Targets.of(spec.recipe, features) if weighted else None
