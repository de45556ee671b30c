"""Row-wise int8: a value is its row's lowest value plus its code times the row's step."""

import torch
from torch import Tensor

_HALF = torch.finfo(torch.float16)
_SMALLEST_HALF = 2.0**-24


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
    """The float32 values that ``to_int8`` stands for."""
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
