"""Dense layers in bf16 or int8, put in the place of any network's ``nn.Linear`` modules."""

import copy
from collections.abc import Callable
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from clickmill.modeling.networks.network import Network

# Converting a smaller layer's inputs and outputs takes more time than its product saves.
_FEWEST_INPUTS, _FEWEST_OUTPUTS = 64, 32
_INPUT_LEVELS = 127
# CPUs without VNNI add pairs of products in 16 bits, which 8-bit weights would overflow.
_WEIGHT_LEVELS = 63
_TINY = 1e-12
#: By layer: each input channel's largest magnitude.
Peaks = dict[str, Tensor]


def calibrate(network: nn.Module, run: Callable[[], object]) -> Peaks:
    """Call ``run``, and record the peaks of each large layer's inputs."""
    peaks: Peaks = {}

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


def convert(network: Network, precision: str, peaks: Peaks, int8: type["Int8Linear"]) -> Network:
    """The network with its large layers in a precision. ONNX passes its own class as ``int8``."""
    if precision == "fp32":
        return network
    network = copy.deepcopy(network)
    for name in peaks if precision == "int8" else large_layers(network):
        linear = cast(nn.Linear, network.get_submodule(name))
        layer = int8(linear, peaks[name]) if precision == "int8" else Bf16Linear(linear)
        network.set_submodule(name, layer)
    return network


def large_layers(network: nn.Module) -> list[str]:
    """The layers worth converting. Subclasses are left out, as they may compute anything."""
    return [
        name
        for name, module in network.named_modules()
        if type(module) is nn.Linear
        and module.in_features >= _FEWEST_INPUTS
        and module.out_features >= _FEWEST_OUTPUTS
    ]


class _Converted(nn.Module):
    """A stand-in for ``nn.Linear`` that keeps its attributes, for models that read them."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.in_features, self.out_features = linear.in_features, linear.out_features
        bias = torch.zeros(self.out_features) if linear.bias is None else linear.bias.detach()
        self.bias = nn.Buffer(bias)


class Bf16Linear(_Converted):
    """A linear layer that multiplies in bf16."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__(linear)
        self.values = nn.Buffer(linear.weight.detach().bfloat16())

    @property
    def weight(self) -> Tensor:
        return self.values.float()

    def forward(self, inputs: Tensor) -> Tensor:
        return nn.functional.linear(inputs.to(torch.bfloat16), self.values) + self.bias


class Int8Linear(_Converted):
    """A linear layer in int8, with static scales so that no score depends on its batch.

    The integers are multiplied as floats, which any device can do. torch's integer product is far
    slower than that on a CPU without VNNI, and an export cannot know where it will run.
    """

    def __init__(self, linear: nn.Linear, peaks: Tensor) -> None:
        super().__init__(linear)
        weight = linear.weight.detach()
        # Embeddings are far smaller than the dense features beside them. As in SmoothQuant
        # (arXiv 2211.10438), inputs and weights each take half of that spread.
        peaks, columns = _floored(peaks), _floored(weight.abs().amax(dim=0))
        limits = (peaks / columns).sqrt() * (peaks * columns).sqrt().max()
        self.scale = nn.Buffer(_INPUT_LEVELS / limits)
        weight = weight / self.scale
        self.step = nn.Buffer(weight.abs().amax(dim=1).clamp(min=_TINY) / _WEIGHT_LEVELS)
        self.codes = nn.Buffer((weight.T / self.step).round().to(torch.int8).contiguous())

    @property
    def weight(self) -> Tensor:
        return (self.codes * self.step).t() * self.scale

    def forward(self, inputs: Tensor) -> Tensor:
        levels = (inputs * self.scale).round_().clamp_(-128.0, 127.0)
        return (levels @ self.codes.float()).mul_(self.step).add_(self.bias)


def _floored(peaks: Tensor) -> Tensor:
    """Raise the smallest peaks, to leave room for an input that calibration never saw active."""
    return peaks.clamp(min=max(float(peaks.max()) / 64, _TINY))
