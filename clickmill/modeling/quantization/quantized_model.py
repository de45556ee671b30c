"""A quantized model in a folder: each part's precision, and the tables on disk and as a module."""

import io
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO, Self

import numpy as np
import safetensors.torch
import torch
import xxhash
from torch import Tensor, nn

from clickmill import storage
from clickmill.core.events import Events
from clickmill.core.resources import cores
from clickmill.data.readers.reader import in_order
from clickmill.modeling.checkpoints.tensors import Checkpoint
from clickmill.modeling.evaluation.measuring import one_thread_per_core
from clickmill.modeling.evaluation.trained import load_model
from clickmill.modeling.networks.network import Predictor
from clickmill.modeling.quantization.dense_layers import Int8Linear, Peaks, convert
from clickmill.modeling.quantization.packing import PRECISIONS, pack, unpacker
from clickmill.schema.columns import TableSpec

FORMAT_VERSION = 1
_PLAN_FILE, _PEAKS_FILE, _FOLDER = "plan.json", "peaks.safetensors", "tables"

#: The arrays that ``pack`` makes, by precision.
Packed = Mapping[str, dict[str, Tensor]]


@dataclass(frozen=True)
class Precisions:
    """The precision of each table, in the checkpoint's order, and of the dense layers."""

    tables: tuple[str, ...]
    dense: str

    @classmethod
    def read(cls, folder: str) -> Self:
        record = storage.read_required(storage.join(folder, _PLAN_FILE), FORMAT_VERSION)
        return cls(tuple(record["tables"]), record["dense"])

    @property
    def table_summary(self) -> str:
        counts = Counter(self.tables)
        if len(counts) == 1:
            return self.tables[0]
        return " + ".join(f"{counts[each]} {each}" for each in PRECISIONS if counts[each])

    def by_table(self, checkpoint: Checkpoint) -> dict[str, str]:
        return {table.name: p for table, p in zip(checkpoint.tables, self.tables, strict=True)}

    def __str__(self) -> str:
        return f"{self.table_summary} tables and {self.dense} dense layers"


def load_quantized(
    checkpoint: Checkpoint, folder: str, int8: type[Int8Linear] = Int8Linear
) -> Predictor:
    """The model that ``write_quantized`` stored, with its tables memory-mapped."""
    plan = Precisions.read(folder)
    starts = first_rows(checkpoint.tables, plan.tables)
    packed, dim = map_tables(folder, plan.tables), checkpoint.config.embedding_dim
    model = load_model(checkpoint, partial(tables_module, packed, starts, plan.tables, dim))
    peaks = safetensors.torch.load(storage.read_checked(storage.join(folder, _PEAKS_FILE)))
    model.network = convert(model.network, plan.dense, peaks, int8)
    return model.eval()


def write_quantized(
    checkpoint: Checkpoint, plan: Precisions, peaks: Peaks, folder: str, events: Events
) -> int:
    """Store the model in these precisions, and return the bytes of its tables.

    Each core quantizes a block of rows at a time, which is appended to ``.npy`` files.
    """
    precisions = plan.tables

    def quantize(number: int, start: int, stop: int) -> dict[str, Tensor]:
        return pack(checkpoint.read_block(number, start, stop).weight, precisions[number])

    storage.remove(storage.join(folder, _FOLDER))
    rows: Counter[str] = Counter()
    for table, precision in zip(checkpoint.tables, precisions, strict=True):
        rows[precision] += table.rows
    files: dict[str, BinaryIO] = {}
    hashes: dict[str, xxhash.xxh3_128] = {}
    written = done = 0
    with ExitStack() as stack, one_thread_per_core() as pool:
        jobs = ((pool.submit(quantize, *block), block[0]) for block in checkpoint.blocks())
        for packed, number in in_order(jobs, cores() + 1):
            for name, tensor in packed.items():
                array, location = tensor.numpy(), _location(folder, precisions[number], name)
                if location not in files:
                    files[location] = stack.enter_context(storage.create(location))
                    shape = (rows[precisions[number]], array.shape[1])
                    header = {"descr": array.dtype.str, "fortran_order": False, "shape": shape}
                    np.lib.format.write_array_header_1_0(opening := io.BytesIO(), header)
                    files[location].write(opening.getvalue())
                    hashes[location] = xxhash.xxh3_128(opening.getvalue())
                hashes[location].update(array.data)
                written += files[location].write(array.data)
            done += len(array)
            events.progress("quantize", done, rows.total())
    for location, hashed in hashes.items():
        storage.write_checksum(location, hashed.hexdigest())
    storage.write_checked(storage.join(folder, _PEAKS_FILE), safetensors.torch.save(peaks))
    record = {"format_version": FORMAT_VERSION, "tables": precisions, "dense": plan.dense}
    storage.write_json(storage.join(folder, _PLAN_FILE), record)
    return written


def map_tables(folder: str, precisions: Sequence[str]) -> Packed:
    """Memory-map the stored tables of these precisions."""

    def mapped(precision: str, name: str) -> Tensor:
        with storage.checked_copy(_location(folder, precision, name)) as path:
            return torch.from_numpy(np.load(path, mmap_mode="c"))

    packed = {}
    for precision in dict.fromkeys(precisions):
        names = ("codes", "ranges") if precision.startswith("int") else ("values",)
        packed[precision] = {name: mapped(precision, name) for name in names}
    return packed


def first_rows(tables: Sequence[TableSpec], precisions: Sequence[str]) -> list[int]:
    """Where each table starts among those of its precision."""
    ends, starts = dict.fromkeys(precisions, 0), []
    for table, precision in zip(tables, precisions, strict=True):
        starts.append(ends[precision])
        ends[precision] += table.rows
    return starts


def tables_module(
    packed: Packed, starts: Sequence[int], precisions: Sequence[str], dim: int, slot_tables: Tensor
) -> nn.Module:
    """Maps embedding indices ``[batch, slots]`` to embeddings ``[batch, slots, dim]``."""
    groups = []
    for precision in dict.fromkeys(precisions):
        chosen = torch.tensor([each == precision for each in precisions])
        slots = chosen[slot_tables].nonzero()[:, 0]
        rows = unpacker(precision, packed[precision], dim)
        groups.append((slots, _Group(rows, torch.tensor(starts)[slot_tables[slots]], dim)))
    return groups[0][1] if len(groups) == 1 else _Mixed(groups)


def _location(folder: str, precision: str, name: str) -> str:
    return storage.join(folder, _FOLDER, f"{precision}-{name}.npy")


class _Group(nn.Module):
    """The tables of one precision, end to end. The encoder keeps each index inside its table."""

    def __init__(self, rows: nn.Module, offsets: Tensor, dim: int) -> None:
        super().__init__()
        self.rows, self.offsets, self.dim = rows, nn.Buffer(offsets), dim

    def forward(self, indices: Tensor) -> Tensor:
        values = self.rows((indices + self.offsets).flatten())
        return values.view(indices.shape[0], indices.shape[1], self.dim)

    @torch.jit.export
    def of_slots(self, indices: Tensor, slots: Tensor) -> Tensor:
        values = self.rows((indices + self.offsets[slots]).flatten())
        return values.view(indices.shape[0], indices.shape[1], self.dim)


class _Mixed(nn.Module):
    """Tables of several precisions: one lookup in each ``_Group``, put back in slot order."""

    def __init__(self, groups: Sequence[tuple[Tensor, nn.Module]]) -> None:
        super().__init__()
        self.groups = nn.ModuleList(group for _, group in groups)
        self.widths = [len(slots) for slots, _ in groups]
        self.grouped = nn.Buffer(torch.cat([slots for slots, _ in groups]))
        self.restored = nn.Buffer(self.grouped.argsort())

    def forward(self, indices: Tensor) -> Tensor:
        wanted = indices.index_select(1, self.grouped).split(self.widths, dim=1)
        parts = []
        for number, group in enumerate(self.groups):
            parts.append(group(wanted[number]))
        return torch.cat(parts, dim=1).index_select(1, self.restored)

    @torch.jit.export
    def of_slots(self, indices: Tensor, slots: Tensor) -> Tensor:
        places, parts, order = self.restored[slots], [], []
        for number, group in enumerate(self.groups):
            mine = ((places >= 0) & (places < self.widths[number])).nonzero()[:, 0]
            parts.append(group.of_slots(indices[:, mine], places[mine]))  # type: ignore[operator]
            order.append(mine)
            places = places - self.widths[number]
        return torch.cat(parts, dim=1).index_select(1, torch.cat(order).argsort())
