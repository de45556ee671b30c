"""A compact checkpoint's int8 rows: each has its own step and lowest value."""

import torch
from torch import Tensor


def to_int8(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Codes ``uint8 [rows, dim]``, and ranges ``float32 [rows, 2]`` of step and lowest value."""
    low, high = weight.aminmax(dim=1, keepdim=True)
    step = (high - low) / 255
    codes = (weight - low).div_(torch.where(step > 0, step, 1.0)).round_().clamp_(0, 255)
    return codes.to(torch.uint8), torch.cat([step, low], dim=1)


def from_int8(codes: Tensor, ranges: Tensor) -> Tensor:
    return torch.addcmul(ranges[:, 1:], codes.float(), ranges[:, :1])
