"""A checkpoint's model with only the table rows that some rows of a log look up.

One pass over the chunks reads them, so memory follows those rows, and not the tables.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from clickmill.checkpoints.reading import Checkpoint, load_model
from clickmill.data.schema import Rows
from clickmill.models.predictor import Predictor

_BATCH_ROWS = 1024


@dataclass(frozen=True)
class Excerpt:
    rows: Rows
    #: The rows that are read of all tables, one table after the other.
    weight: Tensor
    #: The row of ``weight`` that each slot of each of ``rows`` reads.
    places: Tensor
    model: Predictor

    @classmethod
    def read(cls, checkpoint: Checkpoint, rows: Rows) -> Self:
        model = load_model(checkpoint, lambda slot_tables: nn.Identity())
        starts = np.cumsum([0, *checkpoint.index.tables.values()])
        offsets = torch.from_numpy(starts)[model.encoder.slot_tables()]
        read = [
            model.encoder(torch.tensor(rows.dense[part]), torch.tensor(rows.ids[part]))[1]
            for part in _parts(len(rows))
        ]
        wanted, places = (torch.cat(read).clamp_(min=0) + offsets).unique(return_inverse=True)
        weight = torch.empty(len(wanted), checkpoint.config.embedding_dim)
        for part in checkpoint.table_parts():
            first, last = (int(starts[part.number]) + row for row in part.rows)
            held = slice(*np.searchsorted(wanted.numpy(), (first, last)))
            weight[held] = part.weight[wanted[held] - first]
        return cls(rows, weight, places, model)

    def parts(self) -> Iterator[slice]:
        return _parts(len(self.rows))

    def forward(self, part: slice, embeddings: Tensor, network: nn.Module) -> Tensor:
        """The probabilities of some of the rows, given their slots' embeddings."""
        model = Predictor(self.model.encoder, _Given(embeddings), network)
        return model(torch.tensor(self.rows.dense[part]), torch.tensor(self.rows.ids[part]))

    def scores(
        self, tables: Callable[[Tensor], Tensor] | None = None, network: nn.Module | None = None
    ) -> np.ndarray:
        """The trained model's, or those with another network or another lookup of ``places``."""
        tables = self.weight.__getitem__ if tables is None else tables
        network = self.model.network if network is None else network
        with torch.no_grad():
            parts = [
                self.forward(each, tables(self.places[each]), network) for each in self.parts()
            ]
        return torch.cat(parts).numpy()


def _parts(rows: int) -> Iterator[slice]:
    return (slice(start, start + _BATCH_ROWS) for start in range(0, rows, _BATCH_ROWS))


class _Given(nn.Module):
    def __init__(self, embeddings: Tensor) -> None:
        super().__init__()
        self.embeddings = embeddings

    def forward(self, rows: Tensor) -> Tensor:
        return self.embeddings
