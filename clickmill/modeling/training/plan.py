"""The training plan: how many steps, in what batches, at which rates and in what arithmetic.

Every automatic choice of ``[train]`` is made here, once. Its other settings are read as they are.
"""

import math
import os
import shutil
import sysconfig
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import torch

from clickmill.config.recipe import Recipe
from clickmill.config.train import BackendName, TrainConfig
from clickmill.core.errors import UserError
from clickmill.core.events import Events
from clickmill.data.shards.row_sets import SAMPLED, RowSet
from clickmill.data.shards.sampler import Sampler
from clickmill.modeling.checkpoints.index import Index, StoredPlan
from clickmill.modeling.training.backend import choose_backend
from clickmill.modeling.training.ranks.world import World, has_bf16
from clickmill.schema.columns import Schema, TableSpec, table_specs
from clickmill.storage.store import Spec

PROBES = 8
_LEAST_FACTOR = 1e-7
#: Adagrad's rates for the position biases, at the most, their offset, and the usual position.
_POSITION_LR, _OFFSET_LR, _USUAL_LR = 0.3, 0.5, 1.0
#: Automatic rehearsals keep a run within these rows, and their copy of the tables within 1 GB.
_MOST_REHEARSALS, _ENOUGH_ROWS, _MOST_TABLE_VALUES = 3, 1_000_000, 2**28
#: A user who sets one of these counts steps, and would not expect rehearsals before the epochs.
_IN_STEPS = ("batch_size", "max_steps_per_epoch", "warmup_steps", "decay_steps")
#: The work that repays compiling with a warm cache: rows on a CPU rank, by back end, and steps or
#: rows on a GPU. The whole run counts, so that a resumed one keeps its arithmetic.
_LEAST_CPU_ROWS = {"local": 4_000_000, "torchrec": 1_250_000}
_LEAST_GPU_STEPS, _LEAST_GPU_ROWS = 20_000, 100_000_000


@dataclass(frozen=True)
class TrainingPlan:
    """``[train]`` with every automatic choice made. Steps count from 0, rehearsals first."""

    recipe: Recipe
    tables: Sequence[TableSpec]
    #: Gives the rows of each step, at the chosen batch size.
    sampler: Sampler
    stored: StoredPlan
    precision: str
    compiled: bool
    backend: BackendName
    #: Whether the tables give their embeddings, and take their gradients, in bf16.
    bf16_embeddings: bool = False

    @property
    def config(self) -> TrainConfig:
        return self.recipe.train

    @property
    def batch_size(self) -> int:
        return self.sampler.batch_size

    @property
    def rehearsals(self) -> int:
        return self.stored.rehearsals

    @property
    def steps_per_epoch(self) -> int:
        return self.sampler.steps_per_epoch

    @property
    def rehearsal_steps(self) -> int:
        return self.rehearsals * self.steps_per_epoch

    @property
    def first_epoch_end(self) -> int:
        return self.rehearsal_steps + self.steps_per_epoch

    @property
    def steps(self) -> int:
        return self.rehearsal_steps + self.config.epochs * self.steps_per_epoch

    @property
    def probe_every(self) -> int | None:
        """Steps between validations on a small sample, which give a default run its curve."""
        return None if self.config.validate_every else 10 * -(-self.steps // (10 * PROBES))

    @property
    def table_epsilon(self) -> float:
        """The epsilon of the tables' Adagrad, with ``train.table_damping`` added.

        Undamped, Adagrad's first step has full size, and a rare id overfits its one label. One
        row's gradient shrinks with the batch size, and so does the damping.
        """
        return self.config.epsilon + self.config.table_damping / self.batch_size

    def dense_lr(self, step: int) -> float:
        return self.config.dense_lr * lr_factor(self.config, step, self.steps)

    def position_lrs(self, step: int) -> dict[str, float]:
        """The learning rates of ``PositionBias``'s weights, by their names.

        The biases settle early in the run, however many steps it has.
        """
        biases = min(4 / math.sqrt(self.steps), _POSITION_LR)
        rates = {"biases": biases, "offset": _OFFSET_LR, "usual": _USUAL_LR}
        factor = lr_factor(self.config, step, self.steps)
        return {name: rate * factor for name, rate in rates.items()}

    def table_lr(self, step: int) -> float:
        """The tables' learning rate. Its warm-up and decay start again after each rehearsal."""
        if step < (before := self.rehearsal_steps):
            factor = lr_factor(self.config, step % self.steps_per_epoch, self.steps_per_epoch)
        else:
            factor = lr_factor(self.config, step - before, self.steps - before)
        return self.config.table_lr * factor


def tables_of(recipe: Recipe, schema: Schema, rows: Mapping[str, int]) -> tuple[TableSpec, ...]:
    """Describe the recipe's embedding tables, given each table's number of rows."""
    config, dim = recipe.features, recipe.model.embedding_dim
    return table_specs(
        schema, rows, dim, config.multi_hot_sizes, config.table_owners, config.pooling
    )


def resolve_plan(spec: Spec, resumed: Index | None, world: World, events: Events) -> TrainingPlan:
    """Make the plan. A resumed run keeps its steps, but its arithmetic follows the hardware."""
    config, features = spec.recipe.train, spec.manifests.features
    tables = tables_of(spec.recipe, features.schema, features.tables)
    rows = RowSet.of(spec.manifests, SAMPLED)
    chosen = _choose_steps(spec, rows, tables, resumed.plan if resumed else None)
    sampler = Sampler.of(rows, chosen.batch_size, spec.recipe)
    steps = (chosen.rehearsals + config.epochs) * sampler.steps_per_epoch
    precision = _choose_precision(config, world, events)
    backend = choose_backend(spec.recipe, world.device.type, world.device if world.cuda else None)
    compiled = choose_compile(config, steps, steps * chosen.batch_size, backend, world, events)
    # The penalty's small gradient would be lost when it is added to one in bf16.
    bf16 = precision == "bf16" and (world.cuda or backend == "local") and not config.embedding_l2
    return TrainingPlan(spec.recipe, tables, sampler, chosen, precision, compiled, backend, bf16)


def _choose_steps(
    spec: Spec, rows: RowSet, tables: Sequence[TableSpec], stored: StoredPlan | None
) -> StoredPlan:
    """Choose the batch size and the rehearsals, unless a resumed checkpoint has them."""
    if stored and stored.batch_size:
        return stored
    config, features = spec.recipe.train, spec.manifests.features
    if stored:
        config = config.model_copy(update={"rehearsals": stored.rehearsals})
    # A warm start learns from fewer rows, but in batches as large as a fresh start would.
    in_window = features.window.rows * rows.rows // features.rows["train"]
    rehearsals, batch_size = rehearsals_and_batch_size(config, in_window, tables)
    if features.warm_start:
        rehearsals = 0  # They would throw its tables away.
    stops_early = config.patience is not None or config.target_auc is not None
    return StoredPlan(batch_size, rehearsals, stored.best_within_epochs if stored else stops_early)


def rehearsals_and_batch_size(
    config: TrainConfig, rows: int, tables: Sequence[TableSpec]
) -> tuple[int, int]:
    """The number of rehearsals and the batch size of a fresh start.

    The batch size grows with the square root of the rows of all passes. It is 256 for 100,000 rows,
    2,048 for 5M, and 65,536 for 4 billion.
    """
    rehearsals = config.rehearsals or 0
    chosen = any(getattr(config, key) is not None for key in ("rehearsals", *_IN_STEPS))
    small = sum(table.rows * table.dim for table in tables) <= _MOST_TABLE_VALUES
    if small and not chosen:
        rehearsals = min(max(_ENOUGH_ROWS // max(rows, 1) - config.epochs, 0), _MOST_REHEARSALS)
    if config.batch_size:
        return rehearsals, config.batch_size
    exponent = round(math.log2(0.8 * math.sqrt(rows * (rehearsals + 1))))
    return rehearsals, 2 ** min(max(exponent, 5), 16)


def lr_factor(config: TrainConfig, step: int, steps: int) -> float:
    """The learning rate's multiplier: linear warm-up, a plateau, then decay. It is never 0."""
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


def _choose_precision(config: TrainConfig, world: World, events: Events) -> str:
    (lacking,) = world.any(not has_bf16(world.device.type))
    if config.precision == "bf16" and lacking:
        events.note("speed", "This hardware only emulates bf16, which is slower than fp32.")
    return ("fp32" if lacking else "bf16") if config.precision == "auto" else config.precision


def choose_compile(
    config: TrainConfig, steps: int, rows: int, backend: BackendName, world: World, events: Events
) -> bool:
    """Whether to ``torch.compile`` the dense layers: it must repay, and its tools be there."""
    per_rank = rows // world.size
    if world.cuda:
        repays = steps >= _LEAST_GPU_STEPS or per_rank >= _LEAST_GPU_ROWS
        compiler = os.environ.get("CC", "gcc")
    else:
        repays, compiler = per_rank >= _LEAST_CPU_ROWS[backend], os.environ.get("CXX", "g++")
    if config.compile == "never" or (config.compile == "auto" and not repays):
        return False
    headers = Path(sysconfig.get_path("include"), "Python.h")
    absent = shutil.which(compiler) is None or not headers.exists()
    if world.cuda:
        absent = absent or not find_spec("triton") or torch.cuda.get_device_capability() < (7, 0)
    (lacking,) = world.any(absent)
    if lacking:
        tools = f"{compiler}, Triton, a GPU that it supports" if world.cuda else compiler
        problem = f"torch.compile needs {tools} and Python's headers on every node. Install them"
        if config.compile == "always":
            raise UserError(f"{problem}, or set train.compile=never.")
        events.note("speed", f"{problem} to train faster.")
    return not lacking
