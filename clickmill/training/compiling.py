"""Whether the dense part is compiled."""

import os
import shutil
import sysconfig
from pathlib import Path

from clickmill.errors import UserError
from clickmill.events import Events
from clickmill.training.config import TrainConfig
from clickmill.training.world import World

#: A first compilation takes a quarter of a minute, which this many rows on a CPU rank, or steps
#: on a GPU, repay. The whole run counts, so that a resumed one keeps its arithmetic.
_LEAST_CPU_ROWS, _LEAST_GPU_STEPS = 2_000_000, 20_000


def choose_compile(
    config: TrainConfig, steps: int, batch_size: int, world: World, events: Events
) -> bool:
    if world.cuda:
        repays, compiler = steps >= _LEAST_GPU_STEPS, os.environ.get("CC", "gcc")
    else:
        repays = steps * batch_size >= _LEAST_CPU_ROWS * world.size
        compiler = os.environ.get("CXX", "g++")
    if config.compile == "never" or (config.compile == "auto" and not repays):
        return False
    headers = Path(sysconfig.get_path("include"), "Python.h")
    (lacking,) = world.any(shutil.which(compiler) is None or not headers.exists())
    if lacking:
        problem = f"torch.compile needs {compiler} and Python's headers on every node. Install them"
        if config.compile == "always":
            raise UserError(f"{problem}, or set train.compile=never.")
        events.warn(f"{problem} to train faster.")
    return not lacking
