"""Copying the steps' losses from the device to the host."""

import math
from collections import deque
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from clickmill.core.errors import DivergedError
from clickmill.modeling.training.ranks.world import World


class Losses:
    """Averages the losses over the ranks, and raises if one is not finite.

    On a single GPU they are read one call late, so the GPU has work queued while the host reads.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        #: Each ``add``'s step and losses. A GPU's losses are a tensor, valid once its event is
        #: done.
        self._pending: deque[tuple[int, list[float] | tuple[Tensor, torch.cuda.Event]]] = deque()

    def add(self, step: int, losses: Sequence[Tensor], flags: Sequence[bool]) -> list[bool]:
        """Queue the losses up to ``step``, and return for each flag whether any rank has set it."""
        values, world = torch.stack([*losses]), self._world
        if world.cuda and world.size == 1:
            copy, arrived = values.to("cpu", non_blocking=True), torch.cuda.Event()
            arrived.record()
            self._pending.append((step, (copy, arrived)))
            return [*flags]
        both = torch.cat([values, torch.tensor(flags).to(values)])
        if world.size > 1:
            dist.all_reduce(both)
        means = (both / world.size).tolist()
        self._pending.append((step, means[: len(losses)]))
        return [share > 0 for share in means[len(losses) :]]

    def take(self, wait: bool) -> tuple[int, list[float]]:
        """Return the last step and the losses read so far. ``wait`` also reads a GPU's newest."""
        step = 0
        taken: list[float] = []
        while self._pending:
            last, losses = self._pending[0]
            if isinstance(losses, tuple):
                if len(self._pending) == 1 and not wait:
                    break
                copy, arrived = losses
                arrived.synchronize()
                losses = copy.tolist()
            self._pending.popleft()
            step, taken = last, taken + losses
        for number, loss in enumerate(taken, step - len(taken) + 1):
            if not math.isfinite(loss):
                raise DivergedError(f"The loss is {loss} at step {number:,}")
        return step, taken
