"""A network's weights for another list of labels. Those of a kept label keep their values."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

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
