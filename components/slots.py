"""Divides this machine's cores and GPUs among jobs that run in parallel."""

import os
from dataclasses import dataclass

from clickmill.config.launch import LaunchConfig
from clickmill.core.errors import UserError
from clickmill.core.resources import cores


@dataclass(frozen=True)
class Slot:
    """The cores and GPUs for one job at a time. Both are empty if a scheduler assigns them."""

    cores: tuple[int, ...] = ()
    gpus: tuple[str, ...] = ()

    def take(self, launch: LaunchConfig) -> LaunchConfig:
        """Pin the calling thread, and so its jobs, to the cores. Returns the jobs' settings."""
        if self.cores:
            os.sched_setaffinity(0, self.cores)
        own = {"CUDA_VISIBLE_DEVICES": ",".join(self.gpus)} if self.gpus else {}
        return launch.model_copy(update={"env": launch.env | own})


def slots(launch: LaunchConfig, count: int) -> list[Slot]:
    """Divide the machine into ``count`` slots. Raises ``UserError`` if it is too small."""
    if count > 1 and launch.scheduler == "docker" and launch.gpus:
        raise UserError("With Docker, every job gets the same GPUs. Leave --parallel out.")
    if count == 1 or launch.scheduler != "local":
        return [Slot()] * count
    allowed, gpus = sorted(os.sched_getaffinity(0)), _gpus(launch)
    has, kind = (len(gpus), "GPUs") if gpus else (cores(), "cores")
    if has < count * launch.world_size:
        raise UserError(
            f"{count} trials at a time need {count * launch.world_size} {kind}, and this machine "
            f"has {has}. Lower --parallel."
        )
    per_slot, ranks = max(cores() // count, 1), launch.world_size
    return [
        Slot(tuple(allowed[n * per_slot :][:per_slot]), tuple(gpus[n * ranks :][:ranks]))
        for n in range(count)
    ]


def _gpus(launch: LaunchConfig) -> list[str]:
    if launch.device == "cpu":
        return []
    import torch

    count = torch.cuda.device_count()
    visible = launch.env.get("CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES"))
    return (visible.split(",") if visible else [*map(str, range(count))])[:count]
