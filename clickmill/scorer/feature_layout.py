"""Where each feature lies in a model's two input tensors, ``dense`` and ``ids``."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from .kinds import KINDS
from .kinds.kind import Feature, FeatureKind


@dataclass(frozen=True)
class FeatureLayout:
    """A model's features, kind by kind, each with its slots."""

    features: tuple[Feature, ...]

    @classmethod
    def of(cls, features: Iterable[Feature]) -> Self:
        """Give the features their slots. Those of one kind keep their order."""
        order, ends, placed = [*KINDS], {"dense": 0, "ids": 0}, []
        # The encoder takes single values from the start of a tensor, and lists from its end.
        for each in sorted(features, key=lambda f: (f.kind.is_list, order.index(f.kind.name))):
            placed.append(replace(each, first_slot=ends[each.kind.tensor]))
            ends[each.kind.tensor] += each.slots
        return cls((*placed,))

    @classmethod
    def from_inputs(cls, inputs: Mapping[str, Any]) -> Self:
        """The layout that an export's ``inputs.json`` describes."""
        return cls.of(
            Feature(entry["name"], kind, slots=entry["slots"], keep_last="keep_last" in entry)
            if kind.is_list
            else Feature(entry, kind)
            for kind in KINDS.values()
            for entry in inputs[kind.tensor].get(kind.entry, ())
        )

    def entries(self, tensor: str) -> dict[str, list[Any]]:
        """What ``inputs.json`` says of the features in a tensor."""
        return {
            kind.entry: [_entry(feature) for feature in self.features if feature.kind == kind]
            for kind in KINDS.values()
            if kind.tensor == tensor
        }

    @cached_property
    def by_name(self) -> dict[str, Feature]:
        return {feature.name: feature for feature in self.features}

    @cached_property
    def by_kind(self) -> dict[FeatureKind, list[Feature]]:
        """The kinds that are in use, each with its features."""
        found: dict[FeatureKind, list[Feature]] = {}
        for feature in self.features:
            found.setdefault(feature.kind, []).append(feature)
        return found

    @cached_property
    def with_layers(self) -> dict[FeatureKind, list[Feature]]:
        """As ``by_kind``, for the kinds that a layer of their own encodes."""
        return {kind: features for kind, features in self.by_kind.items() if kind.layer}

    @cached_property
    def lists(self) -> dict[str, int]:
        """The features that hold lists, each with its number of slots."""
        return {feature.name: feature.slots for feature in self.features if feature.kind.is_list}

    @property
    def own_layer_features(self) -> list[Feature]:
        return [feature for feature in self.features if feature.kind.layer]

    @cached_property
    def widths(self) -> dict[str, int]:
        """The number of slots in each tensor."""
        return {"dense": 0, "ids": 0} | {f.kind.tensor: f.place.stop for f in self.features}

    def zeros(self, rows: int) -> dict[str, np.ndarray]:
        """Both tensors for so many rows, by name."""
        return {
            "dense": np.zeros((rows, self.widths["dense"]), np.float32),
            "ids": np.zeros((rows, self.widths["ids"]), np.int64),
        }


def is_missing(values: np.ndarray) -> np.ndarray:
    """Which values of either tensor are missing."""
    return np.isnan(values) if values.dtype.kind == "f" else values < 0


def _entry(feature: Feature) -> Any:
    if not feature.kind.is_list:
        return feature.name
    entry = {"name": feature.name, "first_slot": feature.first_slot, "slots": feature.slots}
    return entry | {"keep_last": True} if feature.keep_last else entry
