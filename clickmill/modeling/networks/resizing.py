"""Adapts a network's weights to other labels, and a built-in network's to other columns.

Every weight of a kept label or column keeps its value. An added table starts as zeros, so the
weights that read it can be random, which lets it learn at once, and still change no score. An
added feature that shares an old table is not zeros, so the weights that read it are.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import torch
from torch import Tensor

from clickmill.config.model import ModelConfig
from clickmill.labels import binary
from clickmill.modeling.networks.network import Network
from clickmill.modeling.networks.transformer import MUTED

#: For each axis of a weight, the old place of each new one, or -1. None: the axis is unchanged.
Axes = tuple[Tensor | None, ...]
_BOTTOM = "model.bottom.0"
_OF_A_LABEL = re.compile(r"(?<![^.])other_labels\.(\d+)\.")
#: A model of one's own moves here once it has a copy for each label.
_ALONE, _MAIN_COPY = "model.", "model.main_label."


@dataclass(frozen=True)
class Relabelling:
    """Renames a network's weights for a new list of other labels."""

    old: Sequence[str]
    new: Sequence[str]
    #: Whether the network has a whole copy of its model for each label, if it has several.
    copied: bool = False

    def __call__(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Weights or optimizer state under their new names, without those of dropped labels."""
        renamed = {}
        for name, tensor in tensors.items():
            if found := _OF_A_LABEL.search(name):
                if (label := self.old[int(found[1])]) not in self.new:
                    continue
                name = _OF_A_LABEL.sub(f"other_labels.{self.new.index(label)}.", name, count=1)
            elif self.copied and name.startswith(_ALONE):
                inner = name.removeprefix(_MAIN_COPY if self.old else _ALONE)
                name = (_MAIN_COPY if self.new else _ALONE) + inner
            renamed[name] = tensor
        return renamed

    def is_added(self, name: str) -> bool:
        """Whether a weight of the new network belongs to a label that the old one lacks."""
        found = _OF_A_LABEL.search(name)
        return found is not None and self.new[int(found[1])] not in self.old


@dataclass(frozen=True)
class Resizing:
    """Maps a network of the old columns to one of the new, matching columns by these names."""

    config: ModelConfig
    old_dense: Sequence[str]
    dense: Sequence[str]
    #: None stands for a table whose name has passed to another kind of feature.
    old_tables: Sequence[str | None]
    tables: Sequence[str]
    #: Dense features that were missing in every row so far. They start as added ones do.
    always_missing: Sequence[str] = ()
    #: How many labels the old network has.
    labels: int = 1
    #: The added features that read an old table.
    sharing: Sequence[str] = ()

    def weights(self, old: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The new network's weights. Added ones come from torch's random generator."""
        labels = [(binary.KIND, 0.5)] * self.labels  # Every kind has the same shapes.
        fresh = Network(self.config, len(self.dense), len(self.tables), labels).state_dict()
        new = dict(old)
        for name, tensor in old.items():
            if not (axes := self._axes(name)):
                continue
            new[name] = _place(tensor, self._filler(name, tensor, fresh[name]), axes)
            if self.sharing and len(axes) == 2 and axes[1] is not None:
                as_old = replace(self, old_tables=[*self.old_tables, *self.sharing])._axes(name)[1]
                assert as_old is not None
                new[name][:, (as_old >= 0) & (axes[1] < 0)] = 0
            if name.endswith(".norm.weight"):
                # Added units sit at the others' mean, which lowers the variance by this much.
                new[name] *= math.sqrt((self._fcn_units() >= 0).float().mean())
        flags = [len(self.old_dense) + self.old_dense.index(name) for name in self.always_missing]
        new[f"{_BOTTOM}.bias"] = old[f"{_BOTTOM}.bias"] + old[f"{_BOTTOM}.weight"][:, flags].sum(1)
        return new

    def optimizer_state(self, old: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The new state. Added weights get the others' mean square, so their steps are small."""
        new = dict(old)
        for key, tensor in old.items():
            name, _, kind = key.rpartition(".")
            if kind != "step" and (axes := self._axes(name)):
                sizes = zip(tensor.shape, axes, strict=True)
                shape = [size if axis is None else len(axis) for size, axis in sizes]
                value = 0.0 if kind == "exp_avg" else float(tensor.mean().nan_to_num())
                new[key] = _place(tensor, torch.full(shape, value), axes)
        return new

    def _filler(self, name: str, old: Tensor, fresh: Tensor) -> Tensor:
        """The values of a weight's added places."""
        # A dense value and a transformer's token are not zero, so what reads them must be.
        is_top = fnmatchcase(name, "model.top.0.*weight")
        if name == f"{_BOTTOM}.weight" or (is_top and self.config.kind == "transformer"):
            return torch.zeros_like(fresh)
        if name.endswith(".key_bias"):
            return torch.full_like(fresh, MUTED)
        if name.endswith(".project.weight") and (axes := self._axes(name)):
            mean = old.mean(dim=0).expand(len(fresh), -1)
            return _place(mean, fresh, (None, axes[1]))
        return fresh

    def _axes(self, name: str) -> Axes:
        matches = (axes for each, axes in self._layout().items() if fnmatchcase(name, each))
        return next(matches, ())

    def _layout(self) -> dict[str, Axes]:
        known = [None if name in self.always_missing else name for name in self.old_dense]
        values = _places(known, self.dense)
        inputs = torch.cat([values, _shifted(values, len(known))])  # Then the missing flags.
        features, dim = self._features(), self.config.embedding_dim
        flat = _blocks(features, dim)
        layout: dict[str, Axes]
        match self.config.kind:
            case "dcn":
                layout = {
                    "cross.*.0.weight": (None, flat),
                    "cross.*.1.weight": (flat, None),
                    "cross.*.1.bias": (flat,),
                    "top.0.*weight": (None, flat),
                }
            case "dlrm":
                pairs = _shifted(_pairs(features, len(self.old_tables) + 1), dim)
                layout = {"top.0.*weight": (None, torch.cat([torch.arange(dim), pairs]))}
            case "dlrm_projection":
                layout = {"first.0.weight": (None, flat), "second.0.weight": (None, flat)}
            case "fcn":
                flat, units = self._fcn_inputs(), self._fcn_units()
                layout = {
                    "*.project.weight": (units, flat),
                    "*.norm.*": (units,),
                    "*_logit.*weight": (None, flat),
                    "linear.*.bias": (flat,),
                    "exponential.*.bias": (flat,),
                }
            case "transformer":
                layout = {
                    "positions": (features, None),
                    "*.key_bias": (features,),
                    "top.0.*weight": (None, _blocks(features, self.config.transformer_width)),
                }
            case "mmoe":
                layout = {"experts.*.0.weight": (None, flat), "*.gate.weight": (None, flat)}
            case kind:
                raise NotImplementedError(f"the layout of {kind}")
        return {f"{_BOTTOM}.weight": (None, inputs)} | {f"model.{k}": v for k, v in layout.items()}

    def _features(self) -> Tensor:
        """The old place of each vector: the bottom network's, then the embeddings."""
        return torch.cat([torch.tensor([0]), _shifted(_places(self.old_tables, self.tables), 1)])

    def _fcn_inputs(self) -> Tensor:
        """The old place of each of FCN's inputs, ordered by dimension, then by feature."""
        starts = torch.arange(self.config.embedding_dim)[:, None] * (len(self.old_tables) + 1)
        return _shifted(self._features(), starts).flatten()

    def _fcn_units(self) -> Tensor:
        """The old place of each unit of a cross layer, which has one for half of its inputs."""
        inputs = self._fcn_inputs()
        units = inputs[: (len(inputs) + 1) // 2]
        old_width = self.config.embedding_dim * (len(self.old_tables) + 1)
        return units.masked_fill(units >= (old_width + 1) // 2, -1)


def _places(old: Sequence[str | None], new: Sequence[str]) -> Tensor:
    places = {name: place for place, name in enumerate(old)}
    return torch.tensor([places.get(name, -1) for name in new], dtype=torch.int64)


def _shifted(places: Tensor, by: Tensor | int) -> Tensor:
    return torch.where(places < 0, -1, places + by)


def _blocks(places: Tensor, width: int) -> Tensor:
    return _shifted(places[:, None] * width, torch.arange(width)).flatten()


def _pairs(places: Tensor, old_count: int) -> Tensor:
    """The old place of each pair, in the order of ``PairProducts``."""
    # The last row and column are those that -1 reads.
    numbers = torch.full((old_count + 1, old_count + 1), -1)
    first, second = torch.triu_indices(old_count, old_count, offset=1)
    numbers[first, second] = numbers[second, first] = torch.arange(len(first))
    first, second = torch.triu_indices(len(places), len(places), offset=1)
    return numbers[places[first], places[second]]


def _place(old: Tensor, filler: Tensor, axes: Axes) -> Tensor:
    kept = torch.ones_like(filler, dtype=torch.bool)
    for dim, places in enumerate(axes):
        if places is not None:
            if not old.shape[dim]:
                return filler
            old = old.index_select(dim, places.clamp(min=0))
            kept &= (places >= 0).view(-1, *[1] * (old.dim() - dim - 1))
    return torch.where(kept, old, filler)
