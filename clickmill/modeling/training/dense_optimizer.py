"""The dense layers' optimizer, with its state keyed by the weights' names.

It calls torch's functional optimizers, because the optimizer classes import the compiler, which
takes about as long as importing torch.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adagrad import adagrad
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from clickmill.config.train import TrainConfig

#: The state tensors that each optimizer keeps per weight, by torch's names.
_MOMENTS = {"adam": ("exp_avg", "exp_avg_sq"), "adagrad": ("sum",), "sgd": ()}


class DenseOptimizer:
    """Adam, Adagrad or SGD on a network's weights, which may be sharded."""

    def __init__(self, config: TrainConfig, network: nn.Module) -> None:
        self._kind, self._epsilon = config.dense_optimizer, config.epsilon
        self._weights = dict(network.named_parameters())
        # One fused update cannot mix weights that are sharded over different meshes.
        self._groups: dict[Any, list[str]] = {}
        #: The optimizer's state, keyed by ``WEIGHT.KIND`` as in checkpoints.
        self.state: dict[str, Tensor] = {}
        for name, weight in self._weights.items():
            self._groups.setdefault(getattr(weight, "device_mesh", None), []).append(name)
            for kind in _MOMENTS[self._kind]:
                self.state[f"{name}.{kind}"] = torch.zeros_like(weight)
            if self._kind != "sgd":
                # Only the fused Adam counts its steps on the device.
                device = weight.device if self._kind == "adam" else "cpu"
                self.state[f"{name}.step"] = torch.zeros((), device=device)

    @torch.no_grad()
    def step(self, lr: float) -> None:
        """Update the weights that have a gradient, and clear the gradients."""
        for group in self._groups.values():
            self._update([name for name in group if self._weights[name].grad is not None], lr)
        for weight in self._weights.values():
            weight.grad = None

    def _update(self, names: list[str], lr: float) -> None:
        def state(kind: str) -> list[Tensor]:
            return [self.state[f"{name}.{kind}"] for name in names]

        weights: list[Any] = [self._weights[name] for name in names]
        grads = [weight.grad for weight in weights]
        options: dict[str, Any] = {"lr": lr, "weight_decay": 0.0, "maximize": False}
        if self._kind == "adam":
            options |= {"beta1": 0.9, "beta2": 0.999, "eps": self._epsilon, "amsgrad": False}
            moments = state("exp_avg"), state("exp_avg_sq")
            adam(weights, grads, *moments, [], state("step"), fused=True, **options)
        elif self._kind == "adagrad":
            sparse = any(grad.is_sparse for grad in grads)
            options |= {"lr_decay": 0.0, "eps": self._epsilon, "has_sparse_grad": sparse}
            adagrad(weights, grads, state("sum"), state("step"), **options)
        else:
            options |= {"momentum": 0, "dampening": 0, "nesterov": False}
            sgd(weights, grads, [None] * len(names), **options)
