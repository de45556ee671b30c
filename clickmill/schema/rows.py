"""Examples as arrays of raw values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from clickmill.schema.columns import EXTRA_TYPES, Schema
from clickmill.scorer.kinds.kind import Feature


@dataclass(frozen=True)
class Rows:
    """Examples as raw values, the form in which they pass from shards to models.

    ``Schema.layout`` says which slots of ``dense`` and ``ids`` each feature fills.
    """

    labels: np.ndarray  # The main label: [rows], and -1 in a log without labels
    dense: np.ndarray  # float32 [rows, slots]; NaN where missing
    ids: np.ndarray  # int64 [rows, slots]; -1 where missing, and after a list's end
    #: The schema's other columns by ``Column.stored``, each [rows]; NaN or -1 where missing.
    extras: Mapping[str, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: slice | np.ndarray) -> "Rows":
        extras = {name: values[index] for name, values in self.extras.items()}
        return Rows(self.labels[index], self.dense[index], self.ids[index], extras)

    def of(self, feature: Feature) -> np.ndarray:
        """A view of one feature's values, as ``[rows, slots]``."""
        return getattr(self, feature.kind.tensor)[:, feature.place]

    def by_label(self, schema: Schema) -> dict[str, np.ndarray]:
        """Each label's values by its name, the main label first."""
        return {schema.label: self.labels} | {name: self.extras[name] for name in schema.labels[1:]}

    def weights(self, schema: Schema, negative_weight: float) -> np.ndarray:
        """How much traffic each row stands for, if a non-click stands for ``negative_weight``."""
        weights = np.where(self.labels == 0, negative_weight, 1.0)
        return weights * self.extras[schema.weight.stored] if schema.weight else weights

    def without_features(self) -> "Rows":
        """The same rows with only what metrics read, which takes far less memory."""
        dense, ids = np.empty((len(self), 0), np.float32), np.empty((len(self), 0), np.int64)
        return Rows(self.labels, dense, ids, self.extras)

    @staticmethod
    def blank(schema: Schema, count: int) -> "Rows":
        """``count`` rows of zeros."""
        extras: dict[str, np.ndarray] = {
            each.stored: np.zeros(count, EXTRA_TYPES[each.role]) for each in schema.extras
        }
        labels: np.ndarray = np.zeros(count, schema.label_kinds[schema.label].dtype)
        return Rows(labels, **schema.layout.zeros(count), extras=extras)

    @staticmethod
    def concatenate(parts: Sequence["Rows"]) -> "Rows":
        """The parts' rows, one after the other."""
        return Rows(
            np.concatenate([part.labels for part in parts]),
            np.concatenate([part.dense for part in parts]),
            np.concatenate([part.ids for part in parts]),
            {name: np.concatenate([p.extras[name] for p in parts]) for name in parts[0].extras},
        )
