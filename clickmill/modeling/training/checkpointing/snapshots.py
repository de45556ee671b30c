"""Copies of a rank's tables, from which checkpoints are written while training goes on."""

import weakref
from dataclasses import replace
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from clickmill.config.recipe import Recipe
from clickmill.core.events import Events
from clickmill.core.resources import available_memory, describe_bytes
from clickmill.modeling.checkpoints.tensors import TablePart
from clickmill.modeling.training.ranks.world import World

#: The memory that a copy must leave free: in bytes on the host, and as a share of a GPU's.
_SPARE_BYTES = 10**9
SPARE_GPU_SHARE = 0.1


class Buffers:
    """Memory for two copies of the tables: one being written, and a better model found meanwhile.

    Each buffer is allocated when it is first needed. Every rank must make the same calls.
    """

    def __init__(self, recipe: Recipe, world: World, events: Events) -> None:
        self._launch, self._world, self._events = recipe.launch, world, events
        self._free: list[Tensor] = []
        self._made, self._most = 0, 2 if recipe.train.background_checkpoints else 0

    def take(self, parts: list[TablePart]) -> Tensor | None:
        """A buffer for the parts. None, on all ranks, if none is free and no other fits."""
        if not self._free and self._made < self._most:
            self._allocate(sum(each.numel() for part in parts for each in part.tensors.values()))
        return self._free.pop() if self._free else None

    def give_back(self, buffer: Tensor | None) -> None:
        if buffer is not None:
            self._free.append(buffer)

    def _allocate(self, values: int) -> None:
        world = self._world
        if world.cuda:
            # Some steps have been taken by now, so their memory is not among what is free.
            free, total = torch.cuda.mem_get_info(world.device)
            (short,) = world.any(4 * values + SPARE_GPU_SHARE * total > free)
            if not short:
                self._add(torch.empty(values, device=world.device))
                return
        needed = sum(sorted(world.gather(4 * values))[-world.ranks_per_machine :])
        (short,) = world.any(needed + _SPARE_BYTES > self._free_on_host())
        if not short:
            self._add(_page_locked(values) if world.cuda and values else _in_huge_pages(values))
            return
        self._most = self._made
        size = f"{describe_bytes(needed)} more memory on a node, which is not free"
        self._events.note(
            "speed",
            f"Holding the best model while a checkpoint is written needs {size}, so training will "
            "wait for that checkpoint."
            if self._made
            else f"A background checkpoint needs {size}, so training will pause for each "
            "checkpoint.",
        )

    def _add(self, buffer: Tensor) -> None:
        self._free.append(buffer)
        self._made += 1

    def _free_on_host(self) -> int:
        world, limit = self._world, self._launch.memory_gb
        if limit is None:
            return available_memory()
        # Not every scheduler enforces its limit in a way that can be seen from inside.
        held = world.ranks_per_machine * psutil.Process().memory_info().rss
        nodes_here = world.ranks_per_machine // world.ranks_per_node
        return min(available_memory(), int(limit * 1e9) * nodes_here - held)


def copy_parts(parts: list[TablePart], buffer: Tensor) -> list[TablePart]:
    """The same parts, with their values in the buffer."""
    copies = []
    for part in parts:
        tensors: dict[str, Any] = {}
        for name, tensor in part.tensors.items():
            copy = tensors[name] = buffer[: tensor.numel()].view(tensor.shape)
            # In blocks, because a GPU first packs a strided tensor in its own memory.
            for target, source in zip(copy.split(2**18), tensor.split(2**18), strict=True):
                target.copy_(source)
            buffer = buffer[tensor.numel() :]
        copies.append(replace(part, **tensors))
    return copies


def _in_huge_pages(values: int) -> Tensor:
    """Host memory in huge pages, which NumPy asks for and torch does not.

    Page faults are most of the first copy's time.
    """
    return torch.from_numpy(np.empty(values, np.float32))


def _page_locked(values: int) -> Tensor:
    """Host memory that a GPU writes at full speed. ``pin_memory`` rounds up to a power of two."""
    buffer, runtime = torch.zeros(values), torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0))
    weakref.finalize(buffer, runtime.cudaHostUnregister, buffer.data_ptr())
    return buffer
