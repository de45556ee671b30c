"""Loading a checkpoint as a plain torch model, whose tables need not fit in memory."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Self

import numba
import numpy as np
import torch
from torch import Tensor, nn

from clickmill import storage
from clickmill.core.errors import DamagedError
from clickmill.core.intrinsics import item_at
from clickmill.core.resources import cores
from clickmill.modeling.checkpoints.tensors import Checkpoint, from_int8
from clickmill.modeling.evaluation.measuring import one_thread_per_core
from clickmill.modeling.features import ENCODER_FILE
from clickmill.modeling.features.encoder import Encoder
from clickmill.modeling.networks.network import Network, Predictor, Tables
from clickmill.modeling.networks.position import without_biases
from clickmill.schema.rows import Rows
from clickmill.storage.store import Spec

_BATCH_ROWS = 1024


def trained_checkpoint(spec: Spec) -> Checkpoint:
    """Open the checkpoint that the spec's train stage produced."""
    return Checkpoint.open(storage.join(spec.inputs["train"], spec.manifests.train.checkpoint))


def load_model(
    checkpoint: Checkpoint, make_tables: Callable[[Tensor], nn.Module] | None = None
) -> Predictor:
    """Load the trained model, which reads its embeddings from the checkpoint's files.

    ``make_tables`` builds another lookup module instead, given the table that each slot reads.
    """
    encoder = Encoder(checkpoint.file(ENCODER_FILE))
    make_tables = make_tables or partial(_StoredTables, checkpoint)
    return Predictor(encoder, make_tables(encoder.slot_tables()), load_network(checkpoint))


def load_network(checkpoint: Checkpoint) -> Network:
    """Load the trained dense network, without the embedding tables and the position biases."""
    network = Network.of(checkpoint.config, checkpoint.schema, checkpoint.tables)
    network.position = None
    network.load_state_dict(without_biases(checkpoint.dense("weights.")))
    return network


class _StoredTables(nn.Module):
    """Looks embeddings up in the checkpoint's memory-mapped chunks."""

    def __init__(self, checkpoint: Checkpoint, slot_tables: Tensor) -> None:
        super().__init__()
        self.dim, self.bands = checkpoint.config.embedding_dim, []
        names = ("codes", "ranges") if checkpoint.index.compact else ("weight",)
        with ThreadPoolExecutor(cores()) as pool:  # Verifying a chunk reads all of it.
            every = checkpoint.index.chunks
            mapped = dict(zip(every, pool.map(checkpoint.weights, every), strict=True))
        for number, table in enumerate(checkpoint.tables):
            slots = np.flatnonzero(slot_tables.numpy() == number)
            for columns, chunks in checkpoint.bands[table.name].items():
                matrices = [_ChunkedMatrix([mapped[c][name] for c in chunks]) for name in names]
                self.bands.append((slots, slice(*columns), matrices))

    def forward(self, indices: Tensor) -> Tensor:
        """Look the indices up on the host, and return the embeddings on the indices' device."""
        embeddings = torch.empty(*indices.shape, self.dim)
        on_host = indices.cpu().numpy()
        for slots, columns, matrices in self.bands:
            wanted = on_host.take(slots, axis=1)
            if len(matrices) == 1:
                matrices[0].copy(wanted, embeddings, slots, columns.start)
            else:
                embeddings[:, slots, columns] = from_int8(*(m.take(wanted) for m in matrices))
        return embeddings.to(indices.device)


class _ChunkedMatrix:
    """A table's chunks, indexed as one matrix. In torch, each chunk would need its own call."""

    def __init__(self, parts: Sequence[Tensor]) -> None:
        self.parts, self.dtype, self.width = parts, parts[0].dtype, parts[0].shape[1]
        self.bounds = np.cumsum([0, *map(len, parts)])
        self.addresses = np.array([part.data_ptr() for part in parts])
        if any((part.dtype, part.shape[1:]) != (self.dtype, (self.width,)) for part in parts):
            raise DamagedError("The checkpoint is damaged: the chunks of a table differ in form.")

    def take(self, indices: np.ndarray) -> Tensor:
        out = torch.empty(*indices.shape, self.width, dtype=self.dtype)
        self.copy(indices, out, np.arange(indices.shape[1]), 0)
        return out

    def copy(self, indices: np.ndarray, out: Tensor, slots: np.ndarray, column: int) -> None:
        """Copy the rows at ``indices [batch, slots]`` to ``out[:, slots, column:]``."""
        if out.dtype != self.dtype or not 0 <= column <= out.shape[2] - self.width:
            raise DamagedError("The checkpoint is damaged: a chunk does not fit its table.")
        _copy_rows(self.bounds, self.addresses, self.width, indices, out.numpy(), slots, column)


@numba.njit(nogil=True, cache=True)
def _copy_rows(
    bounds: np.ndarray,
    addresses: np.ndarray,
    width: int,
    indices: np.ndarray,
    out: np.ndarray,
    slots: np.ndarray,
    column: int,
) -> None:
    for (row, place), index in np.ndenumerate(indices):
        if not 0 <= index < bounds[-1]:
            raise IndexError("an embedding index lies outside its table")
        # All chunks but the last of each shard are equally long, so this guess is close.
        part = index * len(addresses) // bounds[-1]
        while index < bounds[part]:
            part -= 1
        while index >= bounds[part + 1]:
            part += 1
        target, address = out[row, slots[place], column:], addresses[part]
        first = (index - bounds[part]) * width
        for value in range(width):
            target[value] = item_at(address, first + value, target[0])


@dataclass(frozen=True)
class CheckpointSample:
    """A sample of rows and only the embeddings that it reads, for scoring variants of a model."""

    checkpoint: Checkpoint
    rows: Rows
    #: The embeddings that the rows read, one table after the other.
    weight: Tensor
    #: The index into ``weight`` for each slot of each row.
    places: Tensor
    model: Predictor

    @classmethod
    def read(cls, checkpoint: Checkpoint, rows: Rows) -> Self:
        """Gather the rows' embeddings, in one pass over the tables with a block on each core."""
        model = load_model(checkpoint, lambda slot_tables: nn.Identity())
        starts = np.cumsum([0, *(table.rows for table in checkpoint.tables)])
        offsets = torch.from_numpy(starts)[model.encoder.slot_tables()]
        dense, ids = (torch.tensor(each).split(_BATCH_ROWS) for each in (rows.dense, rows.ids))
        read = [indices for _, indices in map(model.encoder, dense, ids)]
        wanted, places = (torch.cat(read).clamp_(min=0) + offsets).unique(return_inverse=True)
        weight = torch.empty(len(wanted), checkpoint.config.embedding_dim)

        def read_block(block: tuple[int, int, int]) -> None:
            part = checkpoint.read_block(*block)
            first, last = (int(starts[part.number]) + row for row in part.rows)
            held = slice(*np.searchsorted(wanted.numpy(), (first, last)))
            weight[held] = part.weight[wanted[held] - first]

        with one_thread_per_core() as pool:
            list(pool.map(read_block, checkpoint.blocks()))
        return cls(checkpoint, rows, weight, places, model)

    def parts(self) -> Iterator[slice]:
        return (slice(at, at + _BATCH_ROWS) for at in range(0, len(self.rows), _BATCH_ROWS))

    def forward(self, part: slice, embeddings: Tensor, network: Network) -> Tensor:
        """Score a slice of the rows, given their slots' embeddings."""
        model = Predictor(self.model.encoder, lambda indices: embeddings, network)
        return model(torch.tensor(self.rows.dense[part]), torch.tensor(self.rows.ids[part]))

    def scores(self, tables: Tables | None = None, network: Network | None = None) -> np.ndarray:
        """Score all rows. ``tables`` and ``network`` replace the trained model's own."""
        tables = self.weight.__getitem__ if tables is None else tables
        network = self.model.network if network is None else network
        with torch.no_grad():
            parts = [self.forward(at, tables(self.places[at]), network) for at in self.parts()]
        return torch.cat(parts).numpy()
