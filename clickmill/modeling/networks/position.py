"""Position bias: a logit for each place at which an item was shown, which only training adds.

The network then learns what the position does not explain. Alone, its scores would be too high or
too low by a constant, so an offset is fitted beside the biases that keeps them calibrated on the
logged rows. Scores have that offset, and no position.

Better items tend to be shown higher, and while the tables are fresh the biases would take that up
too. So the embeddings also learn to predict the position, and the clicks teach the network how far
to trust that prediction. The biases are left with what a change of position does to the same item.
This is Mundlak's correction for random effects.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

#: The start of the weights' names within a network.
PREFIX = "position."
#: Positions below this have a bias each. Above it, each doubling has so many, up to 2^31.
_SINGLE, _PER_DOUBLING = 128, 8
_WIDER = _SINGLE * 2 ** (np.arange(24 * _PER_DOUBLING + 1) / _PER_DOUBLING)
#: The first position that each bias is for. The first bias is for a missing position.
FIRST_POSITIONS = np.concatenate([np.arange(-1, _SINGLE), np.ceil(_WIDER)]).astype(np.int64)
#: How many of the first positions a message lists.
_DESCRIBED = 10
#: The weight of the loss of predicting positions, and the factor on the embeddings that predict.
_PLACEMENT_WEIGHT, _PLACEMENT_SCALE = 0.3, 0.5


def bias_indices(positions: np.ndarray) -> np.ndarray:
    """The index of each position's bias. A missing position is -1."""
    return FIRST_POSITIONS.searchsorted(positions, side="right") - 1


def describe_biases(biases: np.ndarray, label: str) -> str:
    """A sentence with a label's learnt biases: of the first positions, and of some later ones."""
    seen = np.flatnonzero(biases[1:]) + 1
    if not len(seen):
        return f"No training row with a {label} has a position, so it has no position bias."
    later = np.geomspace(_DESCRIBED, len(seen), 4).round() if len(seen) > _DESCRIBED else ()
    shown = seen[np.union1d(np.arange(min(len(seen), _DESCRIBED)), np.array(later, int) - 1)]
    names = {index: f"{FIRST_POSITIONS[index]:,}" for index in shown}
    if biases[0]:
        names[0] = "missing"
    odds = (f"{name}: {np.exp(biases[at] - biases[seen[0]]):.2f}" for at, name in names.items())
    return f"The learnt position bias, as a factor on the odds of {label}: {', '.join(odds)}."


def without_biases(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The weights of a network without a position that gives the same scores."""
    kept = {name: each for name, each in weights.items() if not name.startswith(PREFIX)}
    for name in weights.keys() - kept.keys():
        if name.endswith(".offset"):
            prior = name.removeprefix(PREFIX).removesuffix("offset") + "prior"
            kept[prior] = kept[prior] + weights[name][0]
    return kept


class _LabelBias(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.biases = nn.Parameter(torch.zeros(len(FIRST_POSITIONS)))
        self.offset = nn.Parameter(torch.zeros(1))


class PositionBias(_LabelBias):
    """The biases and the offset of the main label, and of the others."""

    def __init__(self, labels: int = 1) -> None:
        super().__init__()
        self.other_labels = nn.ModuleList(_LabelBias() for _ in range(labels - 1))
        logs = torch.tensor(np.log1p(FIRST_POSITIONS.clip(min=0)), dtype=torch.float32)
        self.log_positions = nn.Buffer(logs, persistent=False)
        #: The log position that is predicted for a row of which the tables know nothing.
        self.usual = nn.Parameter(torch.zeros(1))

    def _placement_losses(self, embeddings: Tensor, indices: Tensor) -> Tensor:
        """Each row's loss of predicting its log position from its embeddings' first values."""
        predicted = self.usual - _PLACEMENT_SCALE * embeddings[:, :, 0].float().sum(dim=1)
        actual = self.log_positions.index_select(0, indices)
        losses = nn.functional.huber_loss(predicted, actual, reduction="none", delta=2.0)
        return _PLACEMENT_WEIGHT * losses * (indices > 0)

    def by_label(self, name: str) -> Tensor:
        """The ``biases`` or ``offset``. With several labels, they have a last axis of labels."""
        each = [getattr(module, name) for module in (self, *self.other_labels)]
        return torch.stack(each, dim=-1).squeeze(-1)

    def forward(self, logits: Tensor, inputs: dict[str, Tensor]) -> Tensor:
        """The scores' logits. With ``positions`` among the inputs, three along a new last axis: the
        logits of the rows as they were shown, the scores', which only teach the offset, and the
        placement losses. Tensor parallelism keeps only the weights that a forward uses in step.
        """
        if (indices := inputs.get("positions")) is None:
            return logits + self.by_label("offset")
        biases = self.by_label("biases").index_select(0, indices)
        shown = logits + (biases if biases.dim() == logits.dim() else biases.unsqueeze(1))
        losses = self._placement_losses(inputs["embeddings"], indices)
        losses = losses.view(-1, *[1] * (logits.dim() - 1)).expand_as(logits)
        return torch.stack([shown, logits.detach() + self.by_label("offset"), losses], dim=-1)
