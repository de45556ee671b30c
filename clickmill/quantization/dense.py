"""Dense layers in bf16 or int8, put in the place of any network's ``nn.Linear`` modules."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

# Converting a smaller layer's inputs and outputs takes more time than its product saves.
_FEWEST_INPUTS, _FEWEST_OUTPUTS = 64, 32
INPUT_LEVELS = 127
# CPUs without VNNI add pairs of products in 16 bits, which 8-bit weights would overflow.
_WEIGHT_LEVELS = 63
_TINY = 1e-12


def input_peaks(network: nn.Module, run: Callable[[], object]) -> dict[str, Tensor]:
    """The largest size of each input, for the layers worth converting that ``run`` calls."""
    peaks: dict[str, Tensor] = {}

    def record(name: str, _: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        peak = arguments[0].abs().reshape(-1, arguments[0].shape[-1]).amax(dim=0)
        peaks[name] = torch.maximum(peak, peaks.get(name, peak))

    hooks = [
        network.get_submodule(name).register_forward_pre_hook(partial(record, name))
        for name in large_layers(network)
    ]
    run()
    for hook in hooks:
        hook.remove()
    return peaks


def convert(
    network: nn.Module, precision: str, peaks: Mapping[str, Tensor], int8: type["Int8Linear"]
) -> nn.Module:
    """The network in that precision. ``int8`` is the form of layer that the runtime needs."""
    if precision == "fp32":
        return network
    network = copy.deepcopy(network)
    for name in peaks if precision == "int8" else large_layers(network):
        linear = cast(nn.Linear, network.get_submodule(name))
        layer = int8(linear, peaks[name]) if precision == "int8" else Bf16Linear(linear)
        network.set_submodule(name, layer)
    return network


def large_layers(network: nn.Module) -> list[str]:
    # A subclass may compute something else, so it stays as it is.
    return [
        name
        for name, module in network.named_modules()
        if type(module) is nn.Linear
        and module.in_features >= _FEWEST_INPUTS
        and module.out_features >= _FEWEST_OUTPUTS
    ]


class _Converted(nn.Module):
    """Keeps a layer's attributes, with ``weight`` as a property, for models that read them."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.in_features, self.out_features = linear.in_features, linear.out_features
        bias = torch.zeros(self.out_features) if linear.bias is None else linear.bias.detach()
        self.bias = nn.Buffer(bias)


class Bf16Linear(_Converted):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__(linear)
        self.values = nn.Buffer(linear.weight.detach().bfloat16())

    @property
    def weight(self) -> Tensor:
        return self.values.float()

    def forward(self, inputs: Tensor) -> Tensor:
        return nn.functional.linear(inputs.to(torch.bfloat16), self.values) + self.bias


class Int8Linear(_Converted):
    """Scales are fixed by calibration, so a row's score does not depend on its batch.

    This form multiplies the whole numbers as floats, which is exact, and which any device can do.
    """

    def __init__(self, linear: nn.Linear, peaks: Tensor) -> None:
        super().__init__(linear)
        weight = linear.weight.detach()
        # Embeddings are far smaller than the numbers beside them. As in SmoothQuant
        # (arXiv 2211.10438), inputs and weights each take half of that spread.
        peaks, columns = _floored(peaks), _floored(weight.abs().amax(dim=0))
        limits = (peaks / columns).sqrt() * (peaks * columns).sqrt().max()
        self.scale = nn.Buffer(INPUT_LEVELS / limits)
        weight = weight / self.scale
        self.step = nn.Buffer(weight.abs().amax(dim=1).clamp(min=_TINY) / _WEIGHT_LEVELS)
        self.codes = nn.Buffer((weight.T / self.step).round().to(torch.int8).contiguous())

    @property
    def weight(self) -> Tensor:
        return (self.codes * self.step).t() * self.scale

    def forward(self, inputs: Tensor) -> Tensor:
        return self.product(inputs * self.scale).mul_(self.step).add_(self.bias)

    def product(self, scaled: Tensor) -> Tensor:
        return scaled.round().clamp(-128.0, 127.0) @ self.codes.float()


class TimedInt8Linear(Int8Linear):
    """For TorchScript: uses torch's integer product on a CPU where that is the faster one.

    It is several times faster than the float product with VNNI and far slower without, and
    TorchScript cannot ask what the CPU has. So the first call times both. Their results are equal.
    """

    def __init__(self, linear: nn.Linear, peaks: Tensor) -> None:
        super().__init__(linear, peaks)
        self.timed, self.integers = False, False

    def product(self, scaled: Tensor) -> Tensor:
        levels = scaled.round_().clamp_(-128.0, 127.0)
        if levels.is_cpu and not self.timed:
            self.integers = self.integers_are_faster()
            self.timed = True
        if not (levels.is_cpu and self.integers):
            return levels @ self.codes.float()
        if levels.dim() == 2:
            return torch._int_mm(levels.to(torch.int8), self.codes).float()
        sums = torch._int_mm(levels.to(torch.int8).reshape(-1, self.in_features), self.codes)
        return sums.float().view(list(levels.shape[:-1]) + [self.out_features])  # noqa: RUF005

    def integers_are_faster(self) -> bool:
        floats = torch.ones(64, self.in_features)
        integers, equal = floats.to(torch.int8), True
        integer_times: list[int] = []
        float_times: list[int] = []
        for _ in range(5):
            start = torch.ops.prim.TimePoint()
            sums = torch._int_mm(integers, self.codes)
            middle = torch.ops.prim.TimePoint()
            expected = floats @ self.codes.float()
            integer_times.append(middle - start)
            float_times.append(torch.ops.prim.TimePoint() - middle)
            equal = torch.equal(sums.float(), expected) and equal
        # With so few rows, the integer product's fixed cost hides some of its lead.
        return equal and min(integer_times) < 1.5 * min(float_times)


def _floored(peaks: Tensor) -> Tensor:
    """Leaves room for an input that calibration never saw active."""
    return peaks.clamp(min=max(float(peaks.max()) / 64, _TINY))
