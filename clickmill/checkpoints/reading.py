"""Reading a checkpoint without a process group, whatever sharding wrote it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn

from clickmill import storage
from clickmill.checkpoints.compact import from_int8
from clickmill.checkpoints.files import read_tensors
from clickmill.checkpoints.index import DENSE_FILE, Chunk, Index, read_index
from clickmill.checkpoints.writing import TablePart
from clickmill.features import ENCODER_FILE
from clickmill.features.encoder import Encoder
from clickmill.models.config import ModelConfig
from clickmill.models.network import Network
from clickmill.models.predictor import Predictor
from clickmill.spec import Spec


@dataclass(frozen=True)
class Checkpoint:
    folder: str
    index: Index

    @classmethod
    def open(cls, folder: str) -> Self:
        return cls(folder, read_index(folder))

    @property
    def config(self) -> ModelConfig:
        return ModelConfig.model_validate(self.index.recipe["model"])

    def file(self, name: str) -> dict[str, Tensor]:
        return read_tensors(self.folder, name, self.index.files[name])

    def chunk(self, chunk: Chunk) -> dict[str, Tensor]:
        return read_tensors(self.folder, chunk.file, chunk.checksum)

    def dense(self, prefix: str) -> dict[str, Tensor]:
        """The dense ``"weights."`` or the state of their ``"optimizer."``."""
        tensors = self.file(DENSE_FILE).items()
        return {key.removeprefix(prefix): t for key, t in tensors if key.startswith(prefix)}

    def fill(self, part: TablePart, with_state: bool) -> None:
        """Copy the stored values into a rectangle of a table."""
        for _ in self.filling(part, with_state):
            pass

    def filling(self, part: TablePart, with_state: bool) -> Iterator[int]:
        """``fill`` a chunk at a time, yielding the number of rows after each."""
        for chunk in self.index.chunks:
            if chunk.table != part.table:
                continue
            rows, columns = _overlap(chunk.rows, part.rows), _overlap(chunk.columns, part.columns)
            if rows is None or columns is None:
                continue
            stored = self.chunk(chunk)
            part.weight[rows[1], columns[1]] = _weights(stored, rows[0])[:, columns[0]]
            if with_state and part.state is not None:
                if part.state.dim() == 1:
                    part.state[rows[1]] = stored["state"][rows[0]]
                else:
                    part.state[rows[1], columns[1]] = stored["state"][rows[0], columns[0]]
            if part.rehearsal_sum is not None and "rehearsal_sum" in stored:
                part.rehearsal_sum[rows[1], columns[1]] = stored["rehearsal_sum"][
                    rows[0], columns[0]
                ]
            yield rows[0].stop - rows[0].start

    def table_parts(self) -> Iterator[TablePart]:
        """All tables' rows in order, as fp32 blocks about the size of a chunk."""
        dim = self.config.embedding_dim
        for number, (table, size) in enumerate(self.index.tables.items()):
            starts = sorted({chunk.rows[0] for chunk in self.index.chunks if chunk.table == table})
            for start, stop in zip(starts, [*starts[1:], size], strict=True):
                part = TablePart(table, number, start, 0, torch.empty(stop - start, dim), None)
                self.fill(part, with_state=False)
                yield part


def trained_checkpoint(spec: Spec) -> Checkpoint:
    return Checkpoint.open(storage.join(spec.inputs["train"], spec.manifest("train")["checkpoint"]))


def load_model(
    checkpoint: Checkpoint, make_tables: Callable[[Tensor], nn.Module] | None = None
) -> Predictor:
    """The trained model. Its tables are the stored chunks, or made given each slot's table."""
    numbers = len(checkpoint.index.schema["numbers"])
    network = Network(checkpoint.config, numbers, len(checkpoint.index.tables))
    network.load_state_dict(checkpoint.dense("weights."))
    encoder = Encoder(checkpoint.file(ENCODER_FILE))
    make_tables = make_tables or partial(_StoredTables, checkpoint)
    return Predictor(encoder, make_tables(encoder.slot_tables()), network)


class _StoredTables(nn.Module):
    """Looks rows up in the mapped chunks, so the tables need not fit in memory."""

    def __init__(self, checkpoint: Checkpoint, slot_tables: Tensor) -> None:
        super().__init__()
        names = [[*checkpoint.index.tables][number] for number in slot_tables]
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
            target[hits] = _weights(stored, wanted[hits] - chunk.rows[0])
        return embeddings


def _weights(stored: dict[str, Tensor], rows: slice | Tensor) -> Tensor:
    if "weight" in stored:
        return stored["weight"][rows]
    return from_int8(stored["codes"][rows], stored["ranges"][rows])


def _overlap(stored: tuple[int, int], held: tuple[int, int]) -> tuple[slice, slice] | None:
    """The common part of two ranges, as a slice into each."""
    start, stop = max(stored[0], held[0]), min(stored[1], held[1])
    if start >= stop:
        return None
    return slice(start - stored[0], stop - stored[0]), slice(start - held[0], stop - held[0])
