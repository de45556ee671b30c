"""Packing and unpacking embedding rows in each precision.

An int8 or int4 row is its codes, and a step and a lowest value in fp16. Those are the numbers that
FBGEMM stores too, so every format holds the very model that passed the gate.
"""

import numba
import numpy as np
import torch
from torch import Tensor, nn

from clickmill.modeling.checkpoints.tensors import to_codes, to_half, to_int8

#: From the coarsest to the finest.
PRECISIONS = ("int4", "int8", "fp16", "fp32")
# The shares of the full range that each int4 trial cuts off at its low and its high end.
_CUTS = np.array([-0.015, 0, 0.015, 0.03, 0.05, 0.075, 0.11, 0.16], np.float32)
_LOW_CUTS, _HIGH_CUTS = np.repeat(_CUTS, len(_CUTS)), np.tile(_CUTS, len(_CUTS))
_ZERO, _ONE, _TOP = np.float32(0), np.float32(1), np.float32(15)


def row_bytes(precision: str, dim: int) -> int:
    """The bytes of one packed row."""
    sizes = {"int4": (dim + 1) // 2 + 4, "int8": dim + 4, "fp16": 2 * dim, "fp32": 4 * dim}
    return sizes[precision]


def pack(weight: Tensor, precision: str) -> dict[str, Tensor]:
    """Quantize each row on its own: to ``values``, or to integer ``codes`` and ``ranges``."""
    if precision == "fp32":
        return {"values": weight}
    if precision == "fp16":
        return {"values": to_half(weight)}
    if precision == "int8":
        return to_int8(weight, half_ranges=True)
    ranges = to_half(torch.from_numpy(_search_int4_ranges(weight.contiguous().numpy())))
    codes = nn.functional.pad(to_codes(weight, ranges, 15), (0, weight.shape[1] % 2))
    # A row's first half goes in the low bits, so that unpacking joins two runs.
    first, second = codes.chunk(2, dim=1)
    return {"codes": first + 16 * second, "ranges": ranges}


def unpacker(precision: str, packed: dict[str, Tensor], dim: int) -> nn.Module:
    """A module from embedding indices ``[n]`` to float32 rows ``[n, dim]``."""
    if "values" in packed:
        return _FloatRows(packed["values"])
    return _CodedRows(packed["codes"], packed["ranges"], dim, nibbles=precision == "int4")


# Plain gathers rather than torch's quantized operators: these run in every runtime and device.
class _FloatRows(nn.Module):
    def __init__(self, values: Tensor) -> None:
        super().__init__()
        self.values = nn.Buffer(values)

    def forward(self, indices: Tensor) -> Tensor:
        return self.values.index_select(0, indices).float()


class _CodedRows(nn.Module):
    def __init__(self, codes: Tensor, ranges: Tensor, dim: int, nibbles: bool) -> None:
        super().__init__()
        self.codes, self.ranges = nn.Buffer(codes), nn.Buffer(ranges.flatten())
        self.dim, self.nibbles = dim, nibbles

    def forward(self, indices: Tensor) -> Tensor:
        codes = self.codes.index_select(0, indices).float()
        if self.nibbles:
            second = (codes * 0.0625).floor()
            codes = torch.cat([codes - 16.0 * second, second], dim=1)[:, : self.dim]
        # Gathering single values is several times faster than copying rows of two.
        places = indices * 2
        step, low = self.ranges.gather(0, places), self.ranges.gather(0, places + 1)
        return torch.addcmul(low.float().unsqueeze(1), codes, step.float().unsqueeze(1))


@numba.njit(nogil=True, cache=True, error_model="numpy")
def _search_int4_ranges(weight: np.ndarray) -> np.ndarray:
    """Each row's step and lowest value: the best of a grid, refined by least squares.

    With 16 levels, the range from the lowest to the highest value is seldom the best one.
    """
    ranges = np.empty((len(weight), 2), np.float32)
    trials = len(_LOW_CUTS)
    lows, steps = np.empty(trials, np.float32), np.empty(trials, np.float32)
    per_step, errors = np.empty(trials, np.float32), np.empty(trials, np.float32)
    for number in range(len(weight)):
        row = weight[number]
        low = row.min()
        span = row.max() - low
        if span < 1e-30:
            ranges[number] = _ZERO, low
            continue
        for trial in range(trials):
            lows[trial] = low + span * _LOW_CUTS[trial]
            steps[trial] = span * (_ONE - _LOW_CUTS[trial] - _HIGH_CUTS[trial]) / _TOP
            per_step[trial], errors[trial] = _ONE / steps[trial], _ZERO
        # Trials are the inner loop, so it vectorises without reordering any sum, and every CPU
        # finds the same range.
        for value in row:
            for trial in range(trials):
                above = value - lows[trial]
                gap = above - min(max(np.rint(above * per_step[trial]), _ZERO), _TOP) * steps[trial]
                errors[trial] += gap * gap
        best = errors.argmin()
        ranges[number] = _refit(row, steps[best], lows[best])
    return ranges


@numba.njit(nogil=True, cache=True, error_model="numpy")
def _refit(row: np.ndarray, step: float, low: float) -> tuple[float, float]:
    """The step and lowest value that fit the row's codes best, by least squares."""
    codes = squares = values = products = 0.0
    for value in row:
        code = min(max(np.rint((value - low) / step), 0.0), 15.0)
        codes, squares = codes + code, squares + code * code
        values, products = values + value, products + code * value
    slope = (len(row) * products - codes * values) / (len(row) * squares - codes * codes)
    return slope, (values - slope * codes) / len(row)
