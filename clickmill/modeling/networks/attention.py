"""Target attention: a candidate weighs the items of a list, such as a user's history.

The candidate is its id's embedding, plus a share of the other tables' embeddings, such as its
brand's. Each item's score is its dot product with a linear map of the candidate, plus a bias for
its place. The list's embedding is the items' mean under the softmax of these scores, times the
square root of their number. With equal scores, that is the ``sqrt`` pooling.

The embedding's dot product with the candidate also goes straight into the main label's logit. A
network takes most of a pass to find that product by itself, and the table learns little until then.
"""

from dataclasses import dataclass

import torch
import xxhash
from torch import Tensor, nn

from clickmill.scorer.kinds.multi_hot import MAX_SLOTS

#: The start of the weights' names within a network.
PREFIX = "attention."
#: Weights are stored divided by their gain, which multiplies their pace of learning.
_PLACE_GAIN, _MATCH_GAIN = 10.0, 2.0
#: Dot products are scaled to those of embeddings of this width.
_USUAL_DIM = 16


@dataclass(frozen=True)
class AttendedList:
    """A list with ``pooling = "attention"``."""

    name: str
    slots: int
    #: Its place among a network's embeddings, and that of its candidate.
    place: int
    candidate: int
    #: The places of the other features that own a table.
    others: tuple[int, ...] = ()

    @property
    def key(self) -> str:
        """Its module's name, which survives a change of the other columns."""
        return f"list_{xxhash.xxh3_64_hexdigest(self.name.encode())}"


class TargetAttention(nn.Module):
    """Pools one list. The weights' shapes do not depend on its number of slots."""

    def __init__(self, attended: AttendedList, embeddings: int, dim: int, lists: int) -> None:
        """``lists`` counts the model's lists with attention, whose terms start as their mean."""
        super().__init__()
        self.place, self.candidate = attended.place, attended.candidate
        is_other = [[float(place in attended.others)] for place in range(embeddings)]
        self.is_other = nn.Buffer(torch.tensor(is_other), persistent=False)
        # Stored, so that a warm start that adds a column keeps its parent's scores.
        self.others_share = nn.Buffer(torch.full((1,), max(len(attended.others), 1) ** -0.5))
        #: The names of its inputs: the items' embeddings, and which slots are filled.
        self.items, self.filled = f"items {self.place}", f"filled {self.place}"
        self.place_gain, self.scale = _PLACE_GAIN, _USUAL_DIM / dim
        self.match_gain = _MATCH_GAIN * self.scale
        self.query = nn.Parameter(torch.eye(dim))
        # Places count from both ends, so either may be the newest.
        self.from_first = nn.Parameter(torch.zeros(MAX_SLOTS))
        self.from_last = nn.Parameter(torch.zeros(MAX_SLOTS))
        self.match_weight = nn.Parameter(torch.full((1,), 1 / (lists * _MATCH_GAIN)))
        self.slots = nn.Buffer(torch.arange(attended.slots), persistent=False)

    def forward(self, inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The list's embedding ``[batch, dim]``, and its term of the logit ``[batch]``.

        The items are ``[batch, slots, dim]``, or ``[slots, dim]`` if all rows have the same ones.
        """
        embeddings = inputs["embeddings"]
        others = (embeddings * self.is_other).sum(dim=1)
        candidate = embeddings[:, self.candidate] + others * self.others_share
        items, filled = inputs[self.items].float(), inputs[self.filled]
        lengths = filled.sum(dim=1, keepdim=True)
        query = (candidate @ (self.query * self.scale)).float()
        scores = self._product(query, items.mT) + self._biases(filled, lengths)
        pooled = self._product(scores.softmax(dim=1) * lengths.sqrt(), items)
        match = (pooled * candidate).sum(dim=1) * (self.match_weight * self.match_gain)
        return pooled.to(embeddings.dtype), match

    def _product(self, vectors: Tensor, matrices: Tensor) -> Tensor:
        """Each row's vector times its matrix, or times the one matrix of all rows."""
        if matrices.dim() == 2:
            return vectors @ matrices
        if self.training:  # So many small products have a slow backward, above all in bf16.
            return (vectors.unsqueeze(2) * matrices).sum(dim=1)
        return torch.bmm(vectors.unsqueeze(1), matrices).squeeze(1)

    def _biases(self, filled: Tensor, lengths: Tensor) -> Tensor:
        """The bias of each slot's place. That of an empty slot leaves it no share."""
        count = self.slots.shape[0]
        # No place occurs twice in a row, so no two of the gradient's additions collide.
        places = (lengths.long() + (count - 1) - self.slots) % count
        from_last = self.from_last[:count].expand(places.shape[0], -1).gather(1, places)
        return (self.from_first[:count] + from_last) * self.place_gain + (filled - 1) * 1e9
