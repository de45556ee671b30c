"""A checkpoint's tensors: written in chunks, in fp32 or int8, and read back under any sharding."""

import json
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np
import safetensors.torch
import torch
import xxhash
from torch import Tensor

from clickmill import storage
from clickmill.config.model import ModelConfig
from clickmill.core.errors import DivergedError
from clickmill.modeling.checkpoints.index import DENSE_FILE, Chunk, Index, read_index
from clickmill.schema.columns import Schema, TableSpec, table_specs

CHUNK_BYTES = 32 * 2**20
_NOT_FINITE = "The weights are no longer finite"
Range = tuple[int, int]
_HALF = torch.finfo(torch.float16)
_SMALLEST_HALF = 2.0**-24


def write_tensors(folder: str, name: str, tensors: dict[str, Tensor]) -> str:
    """Write finite tensors, and return the file's checksum."""
    tensors = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
    for tensor in tensors.values():
        if tensor.numel() and not torch.stack(tensor.aminmax()).isfinite().all():
            raise DivergedError(_NOT_FINITE)
    content = safetensors.torch.save(tensors)
    storage.write_bytes(storage.join(folder, name), content)
    return xxhash.xxh3_128_hexdigest(content)


def read_tensors(folder: str, name: str, checksum: str) -> dict[str, Tensor]:
    """A file's tensors, verified, and mapped into memory rather than read."""
    with storage.checked_copy(storage.join(folder, name), checksum) as path:
        return safetensors.torch.load_file(path)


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
    def rows(self) -> Range:
        return self.first_row, self.first_row + self.weight.shape[0]

    @property
    def columns(self) -> Range:
        return self.first_column, self.first_column + self.weight.shape[1]

    @property
    def tensors(self) -> dict[str, Tensor]:
        every = {"weight": self.weight, "state": self.state, "rehearsal_sum": self.rehearsal_sum}
        return {name: tensor for name, tensor in every.items() if tensor is not None}

    def cut(self, rows: Iterable[int]) -> list[Self]:
        """Split the part into views, at each of these row numbers of the table that it holds."""
        first, stop = self.rows
        inner = sorted({row - first for row in rows if first < row < stop})
        pieces = []
        for a, b in pairwise([0, *inner, stop - first]):
            views: dict[str, Any] = {name: each[a:b] for name, each in self.tensors.items()}
            pieces.append(replace(self, first_row=first + a, **views))
        return pieces

    def chunks(self) -> list[Self]:
        """Views of the part, each of which is stored as one file."""
        return self.cut(range(*self.rows, max(CHUNK_BYTES // (4 * self.weight.shape[1]), 1)))


def write_chunk(folder: str, piece: TablePart) -> Chunk:
    """Write one of ``TablePart.chunks``, straight from its memory.

    The file is what ``safetensors.torch.save`` would write. That function copies the tensors first
    and holds the GIL, for which the training step and the other writers would wait.
    """
    name = f"tables/{piece.number}-{piece.first_row}-{piece.first_column}.safetensors"
    arrays, header, end = [], {}, 0
    for key, tensor in sorted(piece.tensors.items()):
        array = np.ascontiguousarray(tensor.numpy(force=True), "<f4")
        if not np.isfinite([array.min(), array.max()]).all():
            raise DivergedError(_NOT_FINITE)
        span = [end, end := end + array.nbytes]
        header[key] = {"dtype": "F32", "shape": array.shape, "data_offsets": span}
        arrays.append(array.data.cast("B"))
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    hashed = xxhash.xxh3_128()
    with storage.create(storage.join(folder, name)) as file:
        for block in (memoryview(len(text).to_bytes(8, "little") + text), *arrays):
            hashed.update(block)
            file.write(block)
    weight_hash = xxhash.xxh3_128_hexdigest(arrays[[*header].index("weight")])
    return Chunk(piece.table, piece.rows, piece.columns, name, hashed.hexdigest(), weight_hash)


def write_compact_chunk(source: str, target: str, chunk: Chunk) -> Chunk:
    """Copy a chunk to another checkpoint as int8, without its optimizer state."""
    packed = to_int8(read_tensors(source, chunk.file, chunk.checksum)["weight"])
    return replace(chunk, checksum=write_tensors(target, chunk.file, packed), weight_checksum=None)


@dataclass(frozen=True)
class Checkpoint:
    """A stored model. Its files are read on demand, and checked against the index."""

    folder: str
    index: Index

    @classmethod
    def open(cls, folder: str) -> Self:
        return cls(folder, read_index(folder))

    @cached_property
    def config(self) -> ModelConfig:
        return ModelConfig.model_validate(self.index.recipe["model"])

    @cached_property
    def schema(self) -> Schema:
        return Schema.from_json(self.index.schema)

    @cached_property
    def tables(self) -> tuple[TableSpec, ...]:
        features, dim = self.index.settings("features"), self.config.embedding_dim
        lookups, shared = features["multi_hot_sizes"], features["shared_tables"]
        return table_specs(
            self.schema, self.index.tables, dim, lookups, shared, features["pooling"]
        )

    @cached_property
    def bands(self) -> dict[str, dict[Range, list[Chunk]]]:
        """The chunks by table and range of columns, in the order of their rows."""
        bands: dict[str, dict[Range, list[Chunk]]] = {name: {} for name in self.index.tables}
        for chunk in self.index.chunks:
            band = bands[chunk.table].setdefault(chunk.columns, [])
            insort(band, chunk, key=lambda each: each.rows)
        return bands

    def file(self, name: str) -> dict[str, Tensor]:
        return read_tensors(self.folder, name, self.index.files[name])

    def chunk(self, chunk: Chunk) -> dict[str, Tensor]:
        return read_tensors(self.folder, chunk.file, chunk.checksum)

    def weights(self, chunk: Chunk) -> dict[str, Tensor]:
        """A chunk's weights. Where it can, this skips the optimizer's state, up to half a file."""
        if chunk.weight_checksum:
            with (
                suppress(FileNotFoundError, KeyError, safetensors.SafetensorError),
                storage.local_copy(storage.join(self.folder, chunk.file)) as path,
            ):
                weight = safetensors.torch.load_file(path)["weight"]
                shape = tuple(stop - start for start, stop in (chunk.rows, chunk.columns))
                fits = (weight.dtype, weight.shape) == (torch.float32, shape)
                if fits and xxhash.xxh3_128_hexdigest(weight.numpy().data) == chunk.weight_checksum:
                    return {"weight": weight}
        return self.chunk(chunk)  # Reading the whole file reports any damage.

    def dense(self, prefix: str) -> dict[str, Tensor]:
        """The dense layers' tensors under a prefix: ``"weights."`` or ``"optimizer."``."""
        tensors = self.file(DENSE_FILE).items()
        return {key.removeprefix(prefix): t for key, t in tensors if key.startswith(prefix)}

    def pieces(self, part: TablePart) -> list[TablePart]:
        """Split a part into views that can be filled in parallel, reading each file about once."""
        bands = self.bands[part.table].values()
        return part.cut(chunk.rows[0] for band in bands for chunk in band)

    def fill(self, part: TablePart, with_state: bool) -> None:
        """Copy the stored values into a rectangle of a table."""
        read = self.chunk if with_state or part.rehearsal_sum is not None else self.weights
        for band, chunks in self.bands[part.table].items():
            stored_columns, columns = _overlap(band, part.columns)
            if columns.start >= columns.stop:
                continue
            first = bisect_right(chunks, part.rows[0], key=lambda chunk: chunk.rows[1])
            stop = bisect_left(chunks, part.rows[1], key=lambda chunk: chunk.rows[0])
            for chunk in chunks[first:stop]:
                stored_rows, rows = _overlap(chunk.rows, part.rows)
                stored = {name: each[stored_rows] for name, each in read(chunk).items()}
                weight = stored["weight"] if "weight" in stored else from_int8(**stored)
                part.weight[rows, columns] = weight[:, stored_columns]
                if with_state and part.state is not None:
                    if part.state.dim() == 1:
                        part.state[rows] = stored["state"]
                    else:
                        part.state[rows, columns] = stored["state"][:, stored_columns]
                if part.rehearsal_sum is not None and "rehearsal_sum" in stored:
                    part.rehearsal_sum[rows, columns] = stored["rehearsal_sum"][:, stored_columns]

    def blocks(self) -> Iterator[tuple[int, int, int]]:
        """All tables in blocks about the size of a chunk: table number, first row and end."""
        for number, table in enumerate(self.tables):
            starts = {chunk.rows[0] for band in self.bands[table.name].values() for chunk in band}
            for start, stop in pairwise([*sorted(starts), table.rows]):
                yield number, start, stop

    def read_block(self, number: int, start: int, stop: int) -> TablePart:
        """Some rows of a table, in fp32 and at their full width."""
        table = self.tables[number]
        part = TablePart(table.name, number, start, 0, torch.empty(stop - start, table.dim), None)
        self.fill(part, with_state=False)
        return part


def _overlap(stored: Range, held: Range) -> tuple[slice, slice]:
    """The common part of two ranges, as a slice into each."""
    start, stop = max(stored[0], held[0]), min(stored[1], held[1])
    return slice(start - stored[0], stop - stored[0]), slice(start - held[0], stop - held[0])


def to_int8(weight: Tensor, half_ranges: bool = False) -> dict[str, Tensor]:
    """Quantize to ``codes``, uint8 ``[rows, dim]``, and ``ranges``: each row's step and minimum.

    Compact checkpoints have float32 ranges. Exports have fp16 ones, which are rounded outwards so
    that they still hold every value.
    """
    low, high = weight.aminmax(dim=1, keepdim=True)
    if half_ranges:
        low = to_half(low - _half_error(low))
    step = (high - low) / 255
    if half_ranges:
        step = to_half(step + _half_error(step))
    ranges = torch.cat([step, low], dim=1)
    return {"codes": to_codes(weight, ranges, 255), "ranges": ranges}


def from_int8(codes: Tensor, ranges: Tensor) -> Tensor:
    """Undo ``to_int8``: a value is its row's lowest value plus its code times the row's step."""
    return torch.addcmul(ranges[..., 1:], codes.float(), ranges[..., :1])


def to_codes(weight: Tensor, ranges: Tensor, top: int) -> Tensor:
    """Each value's nearest code from 0 to ``top``."""
    step, low = ranges.float().chunk(2, dim=1)
    codes = (weight - low).div_(torch.where(step > 0, step, _SMALLEST_HALF))
    return codes.round_().clamp_(0, top).to(torch.uint8)


def to_half(values: Tensor) -> Tensor:
    """Convert to fp16, clamping the values that would overflow."""
    return values.clamp(_HALF.min, _HALF.max).half()


def _half_error(values: Tensor) -> Tensor:
    """The most that rounding to fp16 can move a value."""
    return (values.abs() * _HALF.eps).clamp(min=_SMALLEST_HALF) / 2
