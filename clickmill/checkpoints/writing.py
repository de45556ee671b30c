"""Writing the files of a checkpoint, a chunk at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from clickmill.checkpoints.compact import to_int8
from clickmill.checkpoints.files import read_tensors, write_tensors
from clickmill.checkpoints.index import Chunk

CHUNK_BYTES = 32 * 2**20


@dataclass(frozen=True)
class TablePart:
    """The rectangle of a table that one rank holds, with its optimizer state."""

    table: str
    #: The table's place among all tables, which names its files.
    number: int
    first_row: int
    first_column: int
    weight: Tensor
    #: Adagrad's sums, one for each row or for each value. SGD has none.
    state: Tensor | None
    #: The sum of the weights that rehearsals ended with, until they have been averaged.
    rehearsal_sum: Tensor | None = None

    @property
    def rows(self) -> tuple[int, int]:
        return self.first_row, self.first_row + self.weight.shape[0]

    @property
    def columns(self) -> tuple[int, int]:
        return self.first_column, self.first_column + self.weight.shape[1]

    @property
    def tensors(self) -> dict[str, Tensor]:
        every = {"weight": self.weight, "state": self.state, "rehearsal_sum": self.rehearsal_sum}
        return {name: tensor for name, tensor in every.items() if tensor is not None}


def write_tables(folder: str, parts: Iterable[TablePart]) -> Iterator[Chunk]:
    for part in parts:
        step = max(CHUNK_BYTES // (4 * part.weight.shape[1]), 1)
        for start in range(0, len(part.weight), step):
            tensors = {name: each[start : start + step] for name, each in part.tensors.items()}
            rows = (part.first_row + start, part.first_row + start + len(tensors["weight"]))
            name = f"tables/{part.number}-{rows[0]}-{part.first_column}.safetensors"
            checksum = write_tensors(folder, name, tensors)
            yield Chunk(part.table, rows, part.columns, name, checksum)


def write_compact_chunk(source: str, target: str, chunk: Chunk) -> Chunk:
    """Copy a chunk to another checkpoint as int8, without its optimizer state."""
    codes, ranges = to_int8(read_tensors(source, chunk.file, chunk.checksum)["weight"])
    return replace(
        chunk, checksum=write_tensors(target, chunk.file, {"codes": codes, "ranges": ranges})
    )
