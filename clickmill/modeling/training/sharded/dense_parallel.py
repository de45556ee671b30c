"""Parallelising the dense network: with DDP, or with FSDP2 and tensor parallelism.

The ranks of a tensor-parallel group all-gather their rows at the network's entry, and each takes
back its own logits, so that nothing outside the network knows about the group.
"""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

from clickmill.config.train import TrainConfig
from clickmill.core.errors import UserError
from clickmill.modeling.networks.layers import Logit
from clickmill.modeling.networks.network import Objective
from clickmill.modeling.networks.transformer import Block
from clickmill.modeling.training.ranks.world import World

_ROWS, _TOKENS, _REPLICATED = Shard(0), Shard(1), Replicate()


def parallelize(
    objective: Objective, config: TrainConfig, world: World, compiled: bool
) -> nn.Module:
    """Compile and distribute the objective, keeping its weights' names. Call the result instead."""
    sharded = config.dense_sharding == "fsdp" and world.size > 1
    blocks = [block for block in objective.modules() if isinstance(block, Block) and sharded]
    if compiled:
        mode = "reduce-overhead" if uses_cuda_graphs(config, world) else None
        # Shapes must be static: symbolic ones break under FSDP with sequence parallelism.
        for unit in (*blocks, objective):
            unit.compile(dynamic=False, mode=mode)
    if world.size == 1:
        return objective
    if not sharded:
        return DistributedDataParallel(
            objective, forward_sync_buffers=False, gradient_as_bucket_view=True
        )
    shape = (world.size // config.tensor_parallel, config.tensor_parallel)
    mesh = init_device_mesh(world.device.type, shape, mesh_dim_names=("data", "tensor"))
    if config.tensor_parallel > 1:
        # Compiled code holds the group's name and this rank's share of uneven splits, and the
        # cache's key has neither.
        group = mesh.get_group("tensor").group_name
        torch.compiler.config.cache_key_tag = f"rank {world.rank} of {shape} in {group}"
        _split_tensors(objective.network, mesh["tensor"], config.sequence_parallel)
    for unit in (*blocks, objective):
        fully_shard(unit, mesh=mesh["data"])
        assert isinstance(unit, FSDPModule)
        # A group's gradient is already the sum over its ranks' rows.
        unit.set_gradient_divide_factor(world.size)
        # gloo cannot scale while it sums. With a single group, FSDP would then divide twice.
        unit.set_force_sum_reduction_for_comms(shape[0] > 1)
    return objective


def uses_cuda_graphs(config: TrainConfig, world: World) -> bool:
    """Whether the compiled dense part is replayed as CUDA graphs.

    A replay overwrites the gradients that micro-batches would add to, and needs weights that stay
    at one address, which FSDP's do not.
    """
    sharded = config.dense_sharding == "fsdp" and world.size > 1
    return world.cuda and config.micro_batches == 1 and not sharded


def no_gradient_sync(dense: nn.Module) -> AbstractContextManager[None]:
    """Skip DDP's all-reduce while accumulating. FSDP has no memory for unsharded gradients."""
    return dense.no_sync() if isinstance(dense, DistributedDataParallel) else nullcontext()


def reshard(dense: nn.Module) -> None:
    """Free the outermost weights, which FSDP keeps gathered after a forward until a backward."""
    if isinstance(dense, FSDPModule):
        dense.reshard()


def _split_tensors(network: nn.Module, mesh: DeviceMesh, over_tokens: bool) -> None:
    """Apply tensor parallelism to the network, and with ``over_tokens`` sequence parallelism."""
    plan: dict[str, ParallelStyle] = {}
    for name, module in network.named_modules():
        if isinstance(module, nn.Sequential):
            styles = _split_layers(module, mesh.size())
        else:
            styles = _split_block(over_tokens) if isinstance(module, Block) else {}
        plan |= {f"{name}.{child}": style for child, style in styles.items()}
    if not plan:
        raise UserError(
            f"train.tensor_parallel = {mesh.size()} divides none of the model's hidden widths. "
            "Change the widths, or remove the setting."
        )
    parallelize_module(network, mesh, plan)
    if over_tokens:
        blocks = [block for block in network.modules() if isinstance(block, Block)]
        scatter = PrepareModuleInput(input_layouts=_REPLICATED, desired_input_layouts=_TOKENS)
        gather = PrepareModuleOutput(output_layouts=_TOKENS, desired_output_layouts=_REPLICATED)
        parallelize_module(blocks[0], mesh, scatter)
        parallelize_module(blocks[-1], mesh, gather)

    def pool_rows(_: nn.Module, arguments: tuple[dict[str, Tensor]]) -> dict[str, Tensor]:
        return {
            name: DTensor.from_local(own, mesh, [_ROWS]).full_tensor()
            for name, own in arguments[0].items()
        }

    network.register_forward_pre_hook(pool_rows)
    own_rows = PrepareModuleOutput(output_layouts=_REPLICATED, desired_output_layouts=_ROWS)
    parallelize_module(network, mesh, own_rows)


def _split_layers(layers: nn.Sequential, ranks: int) -> dict[str, ParallelStyle]:
    """Plan to split pairs of linear layers, with only elementwise ones between, by inner width."""
    plan: dict[str, ParallelStyle] = {}
    first = None
    for name, layer in layers.named_children():
        if isinstance(layer, Logit) and len(layer.other_labels):
            first = None  # The other labels' layers would get a part of their input.
        elif isinstance(layer, nn.Linear):
            if first is None:
                first = name if layer.out_features % ranks == 0 else None
            else:
                plan[first], plan[name], first = ColwiseParallel(), RowwiseParallel(), None
        elif isinstance(layer, nn.ReLU):
            layer.inplace = False  # Autograd forbids that on a distributed tensor's local part.
        elif not isinstance(layer, nn.Dropout | nn.GELU | nn.SiLU):
            first = None
    return plan


def _split_block(over_tokens: bool) -> dict[str, ParallelStyle]:
    # Between the layers the tokens stay a distributed tensor, which allows an uneven split.
    between = _TOKENS if over_tokens else _REPLICATED
    plan: dict[str, ParallelStyle] = {
        "attention": PrepareModuleInput(input_layouts=between, desired_input_layouts=_REPLICATED),
        "up": ColwiseParallel(input_layouts=between),
    }
    for name in ("attention.query", "attention.key", "attention.value"):
        plan[name] = ColwiseParallel()
    for name in ("attention.output", "down"):
        plan[name] = RowwiseParallel(output_layouts=between, use_local_output=not over_tokens)
    if over_tokens:
        plan |= {name: SequenceParallel() for name in ("attention_norm", "feed_forward_norm")}
    return plan
