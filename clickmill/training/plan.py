"""The training plan: how many steps, in what batches, at which rates and in what arithmetic."""

import math
import os
import shutil
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from clickmill.config.train import TrainConfig
from clickmill.core.errors import UserError
from clickmill.core.events import Events
from clickmill.training.world import World

_LEAST_FACTOR = 1e-7
#: Automatic rehearsals keep a run within these rows, and their copy of the tables within 1 GB.
_MOST_REHEARSALS, _ENOUGH_ROWS, _MOST_TABLE_VALUES = 3, 1_000_000, 2**28
#: Whoever sets one of these counts steps, and would not expect any before the first epoch.
_IN_STEPS = ("batch_size", "max_steps_per_epoch", "warmup_steps", "decay_steps", "validate_every")

#: A first compilation takes a quarter of a minute, which this many rows on a CPU rank, or steps
#: on a GPU, repay. The whole run counts, so that a resumed one keeps its arithmetic.
_LEAST_CPU_ROWS, _LEAST_GPU_STEPS = 2_000_000, 20_000


def rehearsals_and_batch_size(config: TrainConfig, rows: int, table_values: int) -> tuple[int, int]:
    """Those of a fresh start."""
    rehearsals = config.rehearsals or 0
    counts_steps = any(getattr(config, key) is not None for key in _IN_STEPS)
    if config.rehearsals is None and not counts_steps and table_values <= _MOST_TABLE_VALUES:
        rehearsals = min(max(_ENOUGH_ROWS // max(rows, 1) - config.epochs, 0), _MOST_REHEARSALS)
    return rehearsals, config.batch_size or automatic_batch_size(rows * (rehearsals + 1))


def automatic_batch_size(rows: int) -> int:
    """Grows with the square root: 256 for 100,000 rows, 2,048 for 5M, 65,536 for 4 billion."""
    return 2 ** min(max(round(math.log2(0.8 * math.sqrt(rows))), 5), 16)


@dataclass(frozen=True)
class Schedule:
    config: TrainConfig
    steps_per_epoch: int
    rehearsals: int = 0

    @property
    def rehearsed(self) -> int:
        """The steps before the first epoch."""
        return self.rehearsals * self.steps_per_epoch

    @property
    def steps(self) -> int:
        return self.rehearsed + self.config.epochs * self.steps_per_epoch

    @property
    def first_epoch_end(self) -> int:
        return self.rehearsed + self.steps_per_epoch

    def dense_rate(self, step: int) -> float:
        return self.config.dense_lr * rate_factor(self.config, step, self.steps)

    def table_rate(self, step: int) -> float:
        """Each life of the tables has its own warm-up and decay."""
        if step < self.rehearsed:
            factor = rate_factor(self.config, step % self.steps_per_epoch, self.steps_per_epoch)
        else:
            factor = rate_factor(self.config, step - self.rehearsed, self.steps - self.rehearsed)
        return self.config.table_lr * factor


def rate_factor(config: TrainConfig, step: int, steps: int) -> float:
    """Linear warm-up, a plateau, then decay. No step, counted from 0, has a rate of 0."""
    if config.warmup_steps is None:
        rising = (step + 1) / (config.warmup_fraction * steps + 1)
    else:
        rising = (step + 1) / max(config.warmup_steps, 1)
    if config.decay_start is None or config.decay_steps is None:
        falling = (steps - step) / (config.decay_fraction * steps + 1)
    else:
        left = max(config.decay_start + config.decay_steps - step - 1, 0)
        falling = max((left / config.decay_steps) ** 2, _LEAST_FACTOR)
    return min(rising, 1.0, falling)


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
