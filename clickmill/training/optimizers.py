"""The optimizers, and the dense optimizer's state as plain tensors."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from clickmill.config.train import TrainConfig
from clickmill.training.dense_parallel import like
from clickmill.training.rec import RowWiseAdagrad


def table_optimizer(config: TrainConfig) -> tuple[type[torch.optim.Optimizer], dict[str, Any]]:
    if config.table_optimizer == "sgd":
        return torch.optim.SGD, {"lr": config.table_lr}
    kind = RowWiseAdagrad if config.table_optimizer == "rowwise_adagrad" else torch.optim.Adagrad
    return kind, {"lr": config.table_lr, "eps": table_epsilon(config)}


def table_epsilon(config: TrainConfig) -> float:
    """Undamped, Adagrad's first step has full size, and a rare id learns one label by heart.

    One row's gradient shrinks with the batch size, which is only unknown while planning.
    """
    return config.epsilon + config.table_damping / (config.batch_size or 1)


def dense_optimizer(config: TrainConfig, network: nn.Module) -> torch.optim.Optimizer:
    # One fused update cannot mix weights that are sharded over different meshes.
    groups: dict[Any, list[Tensor]] = {}
    for parameter in network.parameters():
        groups.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    parameters, lr = [{"params": group} for group in groups.values()], config.dense_lr
    if config.dense_optimizer == "adam":
        return torch.optim.Adam(parameters, lr, eps=config.epsilon, fused=True)
    if config.dense_optimizer == "adagrad":
        return torch.optim.Adagrad(parameters, lr, eps=config.epsilon)
    return torch.optim.SGD(parameters, lr)


def optimizer_tensors(optimizer: torch.optim.Optimizer, network: nn.Module) -> dict[str, Tensor]:
    return {
        f"{name}.{key}": tensor
        for name, parameter in network.named_parameters()
        for key, tensor in optimizer.state.get(parameter, {}).items()
    }


def load_optimizer(
    optimizer: torch.optim.Optimizer, network: nn.Module, tensors: Mapping[str, Tensor]
) -> None:
    parameters = dict(network.named_parameters())
    for key, tensor in tensors.items():
        name, _, kind = key.rpartition(".")
        state = optimizer.state[parameters[name]]
        # Only a fused optimizer counts its steps on the device.
        on_host = kind == "step" and not optimizer.defaults["fused"]
        state[kind] = tensor.clone() if on_host else like(parameters[name], tensor)
