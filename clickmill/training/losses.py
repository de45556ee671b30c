"""The steps' losses on their way from the device to the host."""

import math
from collections import deque
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from clickmill.core.errors import DivergedError
from clickmill.training.world import World


class Losses:
    """Averages the losses over the ranks, and refuses one that is not finite.

    A single GPU's are read one call late. It then has steps to work on while the host reads.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        #: The last step, the losses in host memory, and the event after which they are there.
        self._coming: deque[tuple[int, Tensor, torch.cuda.Event | None]] = deque()

    def add(self, step: int, losses: Sequence[Tensor], flags: Sequence[bool]) -> list[bool]:
        """Take the losses up to ``step``, and return for each flag whether any rank has set it."""
        values, arrived = torch.stack([*losses]), None
        if self._world.size > 1:
            both = torch.cat([values, torch.tensor(flags).to(values)])
            dist.all_reduce(both)
            values, votes = (both / self._world.size).cpu().split([len(losses), len(flags)])
            flags = (votes > 0).numpy().tolist()
        elif self._world.cuda:
            values, arrived = values.to("cpu", non_blocking=True), torch.cuda.Event()
            arrived.record()
        self._coming.append((step, values, arrived))
        return [*flags]

    def take(self, wait: bool) -> Iterator[tuple[int, list[float]]]:
        """Each call's step and losses. Unless told to wait, this leaves a GPU's newest ones."""
        while self._coming:
            step, values, arrived = self._coming[0]
            if arrived is not None:
                if len(self._coming) == 1 and not wait:
                    return
                arrived.synchronize()
            self._coming.popleft()
            losses = values.tolist()
            for number, loss in enumerate(losses, step - len(losses) + 1):
                if not math.isfinite(loss):
                    raise DivergedError(f"The loss is {loss} at step {number:,}")
            yield step, losses
