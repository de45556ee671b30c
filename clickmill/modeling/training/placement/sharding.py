"""Estimating each rank's memory, placing the tables in it, and ``clickmill plan``'s report."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

import torch
from tabulate import tabulate

from clickmill.config.recipe import Recipe
from clickmill.config.train import BackendName, TrainConfig
from clickmill.core.errors import UserError
from clickmill.core.resources import describe_bytes, total_memory
from clickmill.modeling.networks.network import Network
from clickmill.modeling.training.backend import choose_backend
from clickmill.modeling.training.local.local_model import most_distinct_rows
from clickmill.modeling.training.placement.capacity import RESERVED_SHARE, Capacity, Placement
from clickmill.modeling.training.plan import rehearsals_and_batch_size, tables_of
from clickmill.modeling.training.ranks.world import choose_device, has_bf16, ranks_per_machine
from clickmill.schema.columns import Schema, TableSpec

#: What Python, torch and the reader, or the CUDA context, take before any model.
_RUNTIME_BYTES = 700 * 10**6
#: The vocabulary's hash table has 2.2 slots per id, each an int64 id and an int32 row.
_VOCABULARY_BYTES_PER_ID = 26.4
#: Extra copies of the dense weights: the gradient, and the optimizer's state.
_DENSE_COPIES = {"adam": 3, "adagrad": 2, "sgd": 1}
_CACHED_SHARE = 0.2  # of a host table, on the GPU; TorchRec's default


@dataclass
class RankMemory:
    """One rank's estimated memory in bytes, and its share of a step's lookups."""

    rank: int
    #: On the rank's device.
    weights: int = 0
    optimizer: int = 0
    vocabulary: int = 0
    activations: int = 0
    #: In host memory.
    host_tables: int = 0
    rehearsal_copy: int = 0
    #: On the device if there is room, or else in host memory.
    save_buffer: int = 0
    #: Lookups per example, assuming that all rows of a table are read equally often.
    lookups: float = 0

    @property
    def on_device(self) -> int:
        return self.weights + self.optimizer + self.vocabulary + self.activations


@dataclass(frozen=True)
class ShardingReport:
    """Each table's placement, and each rank's memory."""

    device: str
    batch_size: int
    #: The memory of each rank's device.
    device_bytes: int
    tables: list[dict[str, Any]]
    ranks: list[RankMemory]
    #: The back end that holds the tables, as in ``train.tables``.
    held_by: str
    #: The GPU model whose bandwidths the planner assumed.
    gpu: str | None = None

    def to_json(self) -> dict[str, Any]:
        """The object that ``clickmill plan --json`` prints."""
        return asdict(self)

    def text(self) -> str:
        """The text that ``clickmill plan`` prints."""
        placed = [
            [t["table"], f"{t['rows']:,}", t["dim"], t["sharding"], _describe_ranks(t["ranks"])]
            for t in self.tables
        ]
        sizes = [name for name in asdict(self.ranks[0]) if name not in ("rank", "lookups")]
        memory = [
            [rank.rank, *(describe_bytes(getattr(rank, name)) for name in sizes), rank.lookups]
            for rank in self.ranks
        ]
        columns = ["rank", *(name.replace("_", " ") for name in sizes), "lookups"]
        in_host = self.device == "cpu"
        held = [rank.on_device + (rank.rehearsal_copy if in_host else 0) for rank in self.ranks]
        lines = [
            f"The model fits on {len(self.ranks)} {self.device} rank(s) at batch size "
            f"{self.batch_size:,}: the fullest holds {describe_bytes(max(held))} of "
            f"{describe_bytes(self.device_bytes)}."
        ]
        if self.held_by == "local":
            lines.append("Plain torch holds the tables (train.tables).")
        if len(self.ranks) > 1:
            lookups = [rank.lookups for rank in self.ranks]
            lines.append(
                f"The most on a rank is {max(held) / fmean(held):.2f} times the mean bytes, and "
                f"{max(lookups) / fmean(lookups):.2f} times the mean lookups."
            )
        if self.gpu:
            lines.append(f"The planner assumed the bandwidths of the {self.gpu.upper()}.")
        where = "host memory" if in_host else "on the GPU, or else in host memory"
        lines.append(f"The save buffer is {where}, and is used only where it fits.")
        by_table = tabulate(placed, ["table", "rows", "dim", "sharding", "ranks"], stralign="right")
        by_rank = tabulate(memory, columns, stralign="right", floatfmt=".1f")
        return "\n\n".join([by_table, by_rank, "\n".join(lines)])


def _describe_ranks(ranks: list[int]) -> str:
    if len(ranks) > 2 and ranks == list(range(ranks[0], ranks[-1] + 1)):
        return f"{ranks[0]}-{ranks[-1]}"
    return ", ".join(map(str, ranks))


def describe_sharding(
    recipe: Recipe, schema: Schema, table_rows: Mapping[str, int], train_rows: int | None = None
) -> ShardingReport:
    """Plan the placement without training. What ``[launch]`` omits is taken from this machine."""
    launch, tables = recipe.launch, tables_of(recipe, schema, table_rows)
    described = launch.gpu_memory_gb is not None and launch.device != "cpu"
    if launch.device == "cuda" and not described and not torch.cuda.is_available():
        raise UserError(
            "There is no GPU here to measure. Set launch.gpu_memory_gb to plan for one."
        )
    device = "cuda" if described else choose_device(launch, ranks_per_machine(launch))
    rehearsals, batch_size = recipe.train.rehearsals or 0, recipe.train.batch_size or 2048
    if train_rows:
        rehearsals, batch_size = rehearsals_and_batch_size(recipe.train, train_rows, tables)
    here = torch.device("cuda", 0) if device == "cuda" and not described else None
    backend = choose_backend(recipe, device, here)
    # A custom model may need real values to run, so it cannot use the meta device.
    with torch.device("cpu" if recipe.model.import_path else "meta"):
        network = Network.of(recipe.model, schema, tables)
    choices = batch_size, device, rehearsals, backend
    return make_sharding(recipe, schema, tables, network, *choices)[1]


def make_sharding(
    recipe: Recipe,
    schema: Schema,
    tables: Sequence[TableSpec],
    network: Network,
    batch_size: int,
    device: str,
    rehearsals: int,
    backend: BackendName,
) -> tuple[Placement, ShardingReport]:
    """Place the tables in the memory that the dense layers, a batch and the vocabulary leave.

    This runs ``network`` to measure it, so give a copy of one that is to be trained.
    """
    launch, config = recipe.launch, recipe.train
    _check_settings(config, [table.name for table in tables], device)
    micro_batch = -(-batch_size // config.micro_batches)
    with network.prior.device:
        per_row = _activation_bytes(network)
    automatic = config.precision == "auto" and (device == "cuda" or has_bf16(device))
    if automatic or config.precision == "bf16":
        per_row //= 2
    # A tensor-parallel group pools its rows.
    activations = per_row * -(-micro_batch // launch.world_size) * config.tensor_parallel
    if backend == "local" and device == "cuda":
        activations *= 2  # The step's graph keeps its memory, so validation needs its own.
    dense = sum(parameter.nbytes for parameter in network.parameters())
    dense_state = dense * _DENSE_COPIES[config.dense_optimizer]
    if config.dense_sharding == "fsdp":
        # An upper bound: the weights are gathered for a step, and some layers stay whole.
        dense_state = (dense + dense_state) * config.tensor_parallel // launch.world_size
    vocabulary = 0
    if recipe.features.ids == "vocabulary":
        ids = sum(table.rows for table in tables if table.features[0] not in schema.dense)
        vocabulary = int(ids * _VOCABULARY_BYTES_PER_ID)

    host = total_memory() // ranks_per_machine(launch)
    if launch.memory_gb is not None:
        host = int(launch.memory_gb * 1e9) // launch.procs_per_node
    taken = _RUNTIME_BYTES + dense + dense_state + vocabulary + activations
    averaged = rehearsals > 1
    if device == "cuda":
        total = int((launch.gpu_memory_gb or 0) * 1e9) or torch.cuda.mem_get_info()[1]
        free_host, free_gpu = host - _RUNTIME_BYTES, total - taken
    else:
        # The planner knows nothing of the rehearsals' copy, which grows with a rank's weights.
        dim = recipe.model.embedding_dim
        stored = dim + config.table_state_values(dim)
        total, free_gpu = host, 0
        free_host = (host - taken) * stored // (stored + (dim if averaged else 0))
    capacity = Capacity(device, launch.world_size, total, free_host, free_gpu)
    if backend == "local":
        placement = _place_locally(config, tables, micro_batch, capacity)
    else:
        from clickmill.modeling.training.sharded.planner import plan_sharding

        placement = plan_sharding(recipe, tables, batch_size, capacity)

    placed, ranks = _describe(recipe, tables, placement, micro_batch, averaged)
    for rank in ranks:
        if config.background_checkpoints:
            rank.save_buffer = rank.weights + rank.optimizer + rank.host_tables
            rank.save_buffer += rank.rehearsal_copy
        rank.weights += dense + int(rank.host_tables * _CACHED_SHARE)
        rank.optimizer += dense_state
        rank.vocabulary = vocabulary
        rank.activations += activations + placement.work_bytes
        if averaged and (needed := rank.rehearsal_copy + rank.host_tables) > host:
            raise UserError(
                f"With the rehearsals' copy of its tables, rank {rank.rank} needs "
                f"{describe_bytes(needed)} of host memory, and has {describe_bytes(host)}. Set "
                "train.rehearsals to 0 or 1, or raise launch.memory_gb."
            )
    report = ShardingReport(device, batch_size, total, placed, ranks, backend, placement.gpu)
    return placement, report


def _place_locally(
    config: TrainConfig, tables: Sequence[TableSpec], batch_size: int, capacity: Capacity
) -> Placement:
    """Put every table on the one rank, or raise if they do not fit beside a batch's lookups."""
    dim = tables[0].dim
    stored = dim + config.table_state_values(dim)
    work = 0
    if capacity.device == "cuda":
        # The update holds a gradient for each lookup, and several copies of each distinct row.
        lookups = batch_size * sum(table.lookups for table in tables)
        copies = 6 if config.table_optimizer == "adagrad" else 4
        work = (lookups + copies * most_distinct_rows(tables, batch_size)) * dim
    pooled = 2 * batch_size * sum(table.bag_count for table in tables) * dim
    needed = 4 * (sum(table.rows for table in tables) * stored + pooled + work)
    if needed > capacity.free_bytes * (1 - RESERVED_SHARE):
        raise capacity.exceeded_by(tables)
    return Placement([("table_wise", [(0, t.rows, dim)]) for t in tables], work_bytes=4 * work)


def _activation_bytes(network: Network) -> int:
    """Measure the fp32 activations that the dense layers save for backward, per example."""

    def kept_for_backward(rows: int) -> int:
        storages = set()

        def keep(tensor: torch.Tensor) -> None:
            storages.add(tensor.untyped_storage())

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda packed: packed):
            network(network.zero_inputs(rows))
        return sum(storage.nbytes() for storage in storages)

    return kept_for_backward(3) - kept_for_backward(2)


def _check_settings(config: TrainConfig, tables: Sequence[str], device: str) -> None:
    named = {"sharding": config.sharding.keys() - {"*"}, "host_tables": set(config.host_tables)}
    for setting, names in named.items():
        if unknown := sorted(names - {*tables}):
            raise UserError(
                f"train.{setting} names {unknown[0]!r}, which is not a table. "
                f"Choose from {', '.join(tables)}."
            )
    for table in config.host_tables:
        if config.sharding_of(table) == "data_parallel":
            raise UserError(
                f"{table} is both data_parallel and in train.host_tables. Choose one of the two."
            )
    if device != "cuda" and (config.host_tables or config.collectives != "fp32"):
        setting = "host_tables" if config.host_tables else "collectives"
        raise UserError(f"train.{setting} needs CUDA, and this job is on CPU. Remove the setting.")


def _describe(
    recipe: Recipe, tables: Sequence[TableSpec], where: Placement, batch_size: int, averaged: bool
) -> tuple[list[dict[str, Any]], list[RankMemory]]:
    """Return each table's placement for the report, and each rank's memory for the tables alone."""
    placed, held = [], [RankMemory(rank) for rank in range(recipe.launch.world_size)]
    for table, (sharding, shards) in zip(tables, where.places, strict=True):
        replicated = sharding == "data_parallel"
        values = sum(rows * columns for _, rows, columns in shards)
        examples = -(-batch_size // len(held)) if replicated else batch_size
        for rank, rows, columns in shards:
            memory, state = held[rank], recipe.train.table_state_values(columns)
            if table.name in recipe.train.host_tables:
                memory.host_tables += 4 * rows * (columns + state)
            else:
                memory.weights += 4 * rows * columns
                gradient = columns if replicated else 0
                memory.optimizer += 4 * rows * (state + gradient)
            if averaged:
                memory.rehearsal_copy += 4 * rows * columns
            lookups = table.lookups * rows * columns / values
            memory.lookups += lookups
            # The pooled embeddings with their gradient, and the indices of two batches.
            pooled = examples * columns * table.bag_count
            memory.activations += int(8 * pooled + 16 * batch_size * lookups)
        size = {"table": table.name, "rows": table.rows, "dim": table.dim}
        placed.append(size | {"sharding": sharding, "ranks": sorted({r for r, _, _ in shards})})
    return placed, held
