"""Table rows in each precision.

An int8 or int4 row is its codes, and a step and a lowest value in fp16. Those are the numbers that
FBGEMM stores too, so every format holds the very model that passed the gate.
"""

import torch
from torch import Tensor, nn

#: From the coarsest to the finest.
PRECISIONS = ("int4", "int8", "fp16", "fp32")
_HALF = torch.finfo(torch.float16)
_SMALLEST_HALF = 2.0**-24


def row_bytes(precision: str, dim: int) -> int:
    return {"int4": (dim + 1) // 2 + 4, "int8": dim + 4, "fp16": 2 * dim, "fp32": 4 * dim}[
        precision
    ]


def pack(weight: Tensor, precision: str) -> dict[str, Tensor]:
    """``values``, or ``codes`` and ``ranges``. A row's result depends on that row alone."""
    if precision == "fp32":
        return {"values": weight}
    if precision == "fp16":
        return {"values": _half(weight)}
    if precision == "int8":
        low, high = weight.aminmax(dim=1, keepdim=True)
        # Rounding to fp16 goes outwards, so that the range still holds every value.
        low = _half(low - _half_unit(low))
        step = (high - low) / 255
        ranges = torch.cat([_half(step + _half_unit(step)), low], dim=1)
        return {"codes": _codes(weight, ranges, 255), "ranges": ranges}

    from clickmill.quantization.int4 import search_ranges

    ranges = _half(torch.from_numpy(search_ranges(weight.contiguous().numpy())))
    codes = nn.functional.pad(_codes(weight, ranges, 15), (0, weight.shape[1] % 2))
    # A row's first half goes in the low bits, so that unpacking joins two runs.
    first, second = codes.chunk(2, dim=1)
    return {"codes": first + 16 * second, "ranges": ranges}


def _half(values: Tensor) -> Tensor:
    return values.clamp(_HALF.min, _HALF.max).half()


def _half_unit(values: Tensor) -> Tensor:
    """The most that rounding to fp16 can move a value."""
    return (values.abs() * _HALF.eps).clamp(min=_SMALLEST_HALF) / 2


def _codes(weight: Tensor, ranges: Tensor, top: int) -> Tensor:
    step, low = ranges.float().chunk(2, dim=1)
    codes = (weight - low).div_(step.clamp(min=_SMALLEST_HALF)).round_().clamp_(0, top)
    return codes.to(torch.uint8)


def unpacker(precision: str, packed: dict[str, Tensor], dim: int) -> nn.Module:
    """A module from row numbers ``[n]`` to float32 rows ``[n, dim]``."""
    if "values" in packed:
        return _FloatRows(packed["values"])
    return _CodedRows(packed["codes"], packed["ranges"], dim, nibbles=precision == "int4")


# Plain gathers rather than torch's quantized operators: these run in every runtime and device.
class _FloatRows(nn.Module):
    def __init__(self, values: Tensor) -> None:
        super().__init__()
        self.values = nn.Buffer(values)

    def forward(self, rows: Tensor) -> Tensor:
        return self.values.index_select(0, rows).float()


class _CodedRows(nn.Module):
    def __init__(self, codes: Tensor, ranges: Tensor, dim: int, nibbles: bool) -> None:
        super().__init__()
        self.codes, self.ranges = nn.Buffer(codes), nn.Buffer(ranges.flatten())
        self.dim, self.nibbles = dim, nibbles

    def forward(self, rows: Tensor) -> Tensor:
        codes = self.codes.index_select(0, rows).float()
        if self.nibbles:
            second = (codes * 0.0625).floor()
            codes = torch.cat([codes - 16.0 * second, second], dim=1)[:, : self.dim]
        # Gathering single values is several times faster than copying rows of two.
        places = rows * 2
        step, low = self.ranges.gather(0, places), self.ranges.gather(0, places + 1)
        return torch.addcmul(low.float().unsqueeze(1), codes, step.float().unsqueeze(1))
