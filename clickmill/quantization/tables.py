"""Quantized tables: all of them one after the other, on disk and as a module."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from itertools import accumulate
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor, nn

from clickmill import storage
from clickmill.quantization.rowwise import from_int8, to_int8

_FLOATS = {"fp16": torch.float16, "fp32": torch.float32}


def write_tables(folder: str, blocks: Iterable[Tensor], rows: int, precision: str) -> int:
    """Quantize ``rows`` rows a block at a time into ``.npy`` files, and return their bytes."""
    files: dict[str, BinaryIO] = {}
    written = 0
    with ExitStack() as stack:
        for block in blocks:
            for name, tensor in _quantize(block, precision).items():
                array = tensor.numpy()
                if name not in files:
                    files[name] = stack.enter_context(storage.create(_location(folder, name)))
                    header = np.lib.format.header_data_from_array_1_0(array)
                    header |= {"shape": (rows, array.shape[1]), "fortran_order": False}
                    np.lib.format.write_array_header_1_0(files[name], header)
                written += files[name].write(array.data)
    return written


def load_tables(
    folder: str, sizes: Sequence[int], precision: str, slot_tables: Tensor
) -> nn.Module:
    """The module that looks rows up in the files, which are mapped rather than read."""

    def mapped(name: str) -> Tensor:
        with storage.local_copy(_location(folder, name)) as path:
            return torch.from_numpy(np.load(path, mmap_mode="c"))

    offsets = torch.tensor([0, *accumulate(sizes[:-1])])[slot_tables]
    if precision == "int8":
        return _Int8Tables(offsets, mapped("codes"), mapped("ranges"))
    return _FloatTables(offsets, mapped("values"))


def _quantize(block: Tensor, precision: str) -> dict[str, Tensor]:
    if precision == "int8":
        return dict(zip(("codes", "ranges"), to_int8(block), strict=True))
    return {"values": block.to(_FLOATS[precision])}


def _location(folder: str, name: str) -> str:
    return storage.join(folder, f"{name}.npy")


# Plain gathers rather than torch's quantized operators: these run in every runtime and device.
# The encoder only gives rows inside each table, so no lookup can stray into the next one.
class _Int8Tables(nn.Module):
    def __init__(self, offsets: Tensor, codes: Tensor, ranges: Tensor) -> None:
        super().__init__()
        self.offsets = nn.Buffer(offsets)
        self.codes, self.ranges = nn.Buffer(codes), nn.Buffer(ranges)

    def forward(self, rows: Tensor) -> Tensor:
        flat = (rows + self.offsets).flatten()
        values = from_int8(self.codes.index_select(0, flat), self.ranges.index_select(0, flat))
        return values.view(rows.shape[0], rows.shape[1], self.codes.shape[1])


class _FloatTables(nn.Module):
    def __init__(self, offsets: Tensor, values: Tensor) -> None:
        super().__init__()
        self.offsets, self.values = nn.Buffer(offsets), nn.Buffer(values)

    def forward(self, rows: Tensor) -> Tensor:
        return nn.functional.embedding(rows + self.offsets, self.values).float()
