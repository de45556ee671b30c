"""A checkpoint as a model in plain torch, without room for its tables in memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from clickmill import storage
from clickmill.checkpoints.tensors import Checkpoint, stored_weights
from clickmill.core.schema import Rows
from clickmill.features import ENCODER_FILE
from clickmill.features.encoder import Encoder
from clickmill.models.predictor import Network, Predictor
from clickmill.storage.spec import Spec

_BATCH_ROWS = 1024


def trained_checkpoint(spec: Spec) -> Checkpoint:
    """The result of the train stage that a spec reads."""
    return Checkpoint.open(storage.join(spec.inputs["train"], spec.manifests.train.checkpoint))


def load_model(
    checkpoint: Checkpoint, make_tables: Callable[[Tensor], nn.Module] | None = None
) -> Predictor:
    """The trained model. Its tables are the stored chunks, or made given each slot's table."""
    encoder = Encoder(checkpoint.file(ENCODER_FILE))
    make_tables = make_tables or partial(_StoredTables, checkpoint)
    return Predictor(encoder, make_tables(encoder.slot_tables()), load_network(checkpoint))


def load_network(checkpoint: Checkpoint) -> Network:
    """The trained layers above the tables."""
    network = Network(checkpoint.config, len(checkpoint.schema.dense), len(checkpoint.tables))
    network.load_state_dict(checkpoint.dense("weights."))
    return network


class _StoredTables(nn.Module):
    """Looks rows up in the mapped chunks, so the tables need not fit in memory."""

    def __init__(self, checkpoint: Checkpoint, slot_tables: Tensor) -> None:
        super().__init__()
        names = [checkpoint.tables[number].name for number in slot_tables]
        self.dim = checkpoint.config.embedding_dim
        mapped = {chunk: checkpoint.chunk(chunk) for chunk in checkpoint.index.chunks}
        self.chunks = [
            (slot, chunk, stored)
            for chunk, stored in mapped.items()
            for slot, name in enumerate(names)
            if name == chunk.table
        ]

    def forward(self, rows: Tensor) -> Tensor:
        embeddings = torch.empty(*rows.shape, self.dim)
        for slot, chunk, stored in self.chunks:
            wanted = rows[:, slot]
            hits = ((wanted >= chunk.rows[0]) & (wanted < chunk.rows[1])).nonzero().squeeze(1)
            target = embeddings[:, slot, slice(*chunk.columns)]
            target[hits] = stored_weights(stored, wanted[hits] - chunk.rows[0])
        return embeddings


@dataclass(frozen=True)
class Sample:
    """Some rows with just the embeddings that they read, to try variants of a model on."""

    rows: Rows
    #: Those embeddings, one table after the other.
    weight: Tensor
    #: The index into ``weight`` for each slot of each row.
    places: Tensor
    model: Predictor

    @classmethod
    def read(cls, checkpoint: Checkpoint, rows: Rows) -> Self:
        """Takes one pass over the tables, a block at a time."""
        model = load_model(checkpoint, lambda slot_tables: nn.Identity())
        starts = np.cumsum([0, *(table.rows for table in checkpoint.tables)])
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

    def forward(self, indices: Tensor) -> Tensor:
        return self.embeddings
