"""Where the planner puts each table, within the memory that everything else leaves."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from clickmill.config.recipe import Recipe
from clickmill.config.train import TrainConfig
from clickmill.core.errors import UserError
from clickmill.core.resources import describe_bytes, total_memory
from clickmill.core.schema import Schema, TableSpec
from clickmill.models.predictor import Network
from clickmill.training import balancing, rec
from clickmill.training.plan import rehearsals_and_batch_size
from clickmill.training.sharder import Sharder
from clickmill.training.sharding_report import RankMemory, ShardingReport
from clickmill.training.tables import (
    TABLES,
    chosen_sharding,
    make_tables,
    padded_width,
    table_keys,
    tables_of,
)
from clickmill.training.world import choose_device, has_bf16, ranks_per_machine

#: Smaller tables stay whole unless the recipe says otherwise: splitting them only adds traffic.
#: Between CPU ranks that traffic is so dear that only memory is a reason to split.
_SPLIT_ROWS = {"cuda": 128, "cpu": 1_000_000}
_RESERVED_SHARE = 0.1
#: What Python, torch and the reader, or the CUDA context, take before any model.
_RUNTIME_BYTES = 700 * 10**6
#: 2.2 slots of an int64 id and an int32 row.
_VOCABULARY_BYTES_PER_ID = 26.4
#: Copies of the dense weights besides themselves: the gradient, and the optimizer's state.
_DENSE_COPIES = {"adam": 3, "adagrad": 2, "sgd": 1}
_CACHED_SHARE = 0.2  # of a host table, on the GPU; TorchRec's default


@dataclass(frozen=True)
class _Capacity:
    """The ranks, and the bytes that each has left for tables."""

    device: str
    ranks: int
    ranks_per_node: int
    host_bytes: int
    gpu_bytes: int = 0
    bandwidths: dict[str, float] = field(default_factory=dict)


def describe_sharding(
    recipe: Recipe, schema: Schema, table_rows: Mapping[str, int], train_rows: int | None = None
) -> ShardingReport:
    """Plan for the hardware that ``[launch]`` describes, and this machine's where it is silent."""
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
    return make_sharding(recipe, schema, tables, batch_size, device, rehearsals)[1]


def make_sharding(
    recipe: Recipe,
    schema: Schema,
    tables: Sequence[TableSpec],
    batch_size: int,
    device: str,
    rehearsals: int = 0,
) -> tuple[rec.ShardingPlan, ShardingReport]:
    """Place the tables in the memory that the dense layers, a batch and the vocabulary leave."""
    launch, config = recipe.launch, recipe.train
    at_once = -(-batch_size // config.micro_batches)
    # A model of the user's own may need real values to run.
    with torch.device("cpu" if recipe.model.import_path else "meta"):
        network = Network.of(recipe.model, schema, tables)
        per_row = _activation_bytes(network, len(schema.dense), tables)
    automatic = config.precision == "auto" and (device == "cuda" or has_bf16(device))
    if automatic or config.precision == "bf16":
        per_row //= 2
    # A tensor-parallel group pools its rows.
    activations = per_row * -(-at_once // launch.world_size) * config.tensor_parallel
    dense = sum(parameter.nbytes for parameter in network.parameters())
    dense_state = dense * _DENSE_COPIES[recipe.train.dense_optimizer]
    if recipe.train.dense_sharding == "fsdp":
        # At most: the weights are gathered for a step, and not every layer is split further.
        dense_state = (dense + dense_state) * recipe.train.tensor_parallel // launch.world_size
    vocabulary = 0
    if recipe.features.ids == "vocabulary":
        ids = sum(table.rows for table in tables if table.features[0] not in schema.dense)
        vocabulary = int(ids * _VOCABULARY_BYTES_PER_ID)

    host = total_memory() // ranks_per_machine(launch)
    if launch.memory_gb is not None:
        host = int(launch.memory_gb * 1e9) // launch.procs_per_node
    taken = _RUNTIME_BYTES + dense + dense_state + vocabulary + activations
    shape = (device, launch.world_size, launch.procs_per_node)
    averaged, gpu = rehearsals > 1, None
    if device == "cuda":
        own = int((launch.gpu_memory_gb or 0) * 1e9) or torch.cuda.mem_get_info()[1]
        gpu, rates = balancing.gpu_of(launch, own), balancing.bandwidths(launch, own)
        capacity = _Capacity(*shape, host - _RUNTIME_BYTES, own - taken, rates)
    else:
        # The planner knows nothing of the rehearsals' copy, which grows with a rank's weights.
        dim = recipe.model.embedding_dim
        stored = dim + config.table_state_values(dim)
        own, capacity = (
            host,
            _Capacity(*shape, (host - taken) * stored // (stored + averaged * dim)),
        )
    plan = _run_planner(config, tables, batch_size, capacity)

    placed, ranks = _place(recipe, tables, plan, at_once, averaged)
    for rank in ranks:
        if config.background_checkpoints:
            rank.save_buffer = rank.weights + rank.optimizer + rank.host_tables
            rank.save_buffer += rank.rehearsal_copy
        rank.weights += dense + int(rank.host_tables * _CACHED_SHARE)
        rank.optimizer += dense_state
        rank.vocabulary = vocabulary
        rank.activations += activations
        if averaged and (needed := rank.rehearsal_copy + rank.host_tables) > host:
            raise UserError(
                f"With the rehearsals' copy of its tables, rank {rank.rank} needs "
                f"{describe_bytes(needed)} of host memory, and has {describe_bytes(host)}. Set "
                "train.rehearsals to 0 or 1, or raise launch.memory_gb."
            )
    return plan, ShardingReport(device, batch_size, own, placed, ranks, gpu)


def _activation_bytes(network: Network, dense_features: int, tables: Sequence[TableSpec]) -> int:
    """What the dense layers keep for backward of one more example, in fp32."""

    def kept_for_backward(rows: int) -> int:
        storages = set()

        def keep(tensor: torch.Tensor) -> None:
            storages.add(tensor.untyped_storage())

        features = sum(len(table.features) for table in tables)
        embeddings = torch.zeros(rows, features, tables[0].dim, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda nothing: nothing):
            network(torch.zeros(rows, 2 * dense_features), embeddings)
        return sum(storage.nbytes() for storage in storages)

    return kept_for_backward(3) - kept_for_backward(2)


def _run_planner(
    config: TrainConfig, tables: Sequence[TableSpec], batch_size: int, capacity: _Capacity
) -> rec.ShardingPlan:
    _check_settings(config, [table.name for table in tables], capacity.device)
    keys = table_keys(tables)
    constraints = {keys[table.name]: _constraints(config, table, capacity) for table in tables}
    topology = rec.Topology(
        world_size=capacity.ranks,
        local_world_size=capacity.ranks_per_node,
        compute_device=capacity.device,
        hbm_cap=max(capacity.gpu_bytes, 1),
        # The reservation below only applies to a GPU's memory.
        ddr_cap=max(int(capacity.host_bytes * (1 - _RESERVED_SHARE)), 1),
        **capacity.bandwidths,
    )
    search: dict[str, Any] = {}
    if capacity.device == "cuda":
        proposers = [balancing.Spreading(capacity.ranks), rec.GreedyProposer()]
        search = {"proposer": proposers, "performance_model": balancing.Balanced(topology)}
    planner = rec.EmbeddingShardingPlanner(
        topology=topology,
        batch_size=-(-batch_size // capacity.ranks),
        constraints=constraints,
        storage_reservation=rec.FixedPercentageStorageReservation(_RESERVED_SHARE),
        stats=[],
        **search,
    )
    model = nn.ModuleDict({TABLES: make_tables(config, tables, config.epsilon)})
    try:
        return planner.plan(model, [Sharder()])
    except rec.PlannerError:
        raise _does_not_fit(tables, capacity) from None


def _constraints(
    config: TrainConfig, table: TableSpec, capacity: _Capacity
) -> rec.ParameterConstraints:
    if chosen := chosen_sharding(config, table.name):
        types = [chosen]
    else:
        types = ["table_wise"]
        if capacity.ranks > 1 and table.rows >= _SPLIT_ROWS[capacity.device]:
            types.append("row_wise")
            if 1 < capacity.ranks_per_node < capacity.ranks:
                types.append("table_row_wise")
    kernel = "fused_uvm_caching" if table.name in config.host_tables else "fused"
    return rec.ParameterConstraints(
        sharding_types=types,
        pooling_factors=[table.lookups / len(table.features)] * len(table.features),
        compute_kernels=["dense" if chosen == "data_parallel" else kernel],
        # Each column shard has its own Adagrad sums, so its width may not follow the ranks.
        min_partition=min(max(padded_width(table) // 2, 4), 128),
    )


def _check_settings(config: TrainConfig, tables: Sequence[str], device: str) -> None:
    named = {"sharding": config.sharding.keys() - {"*"}, "host_tables": set(config.host_tables)}
    for setting, names in named.items():
        if unknown := sorted(names - {*tables}):
            raise UserError(
                f"train.{setting} names {unknown[0]!r}, which is not a table. "
                f"Choose from {', '.join(tables)}."
            )
    for table in config.host_tables:
        if chosen_sharding(config, table) == "data_parallel":
            raise UserError(
                f"{table} is both data_parallel and in train.host_tables. Choose one of the two."
            )
    if device != "cuda" and (config.host_tables or config.collectives != "fp32"):
        setting = "host_tables" if config.host_tables else "collectives"
        raise UserError(f"train.{setting} needs CUDA, and this job is on CPU. Remove the setting.")


def _does_not_fit(tables: Sequence[TableSpec], capacity: _Capacity) -> UserError:
    sizes = {table.name: 4 * table.rows * padded_width(table) for table in tables}
    largest = max(sizes, key=sizes.__getitem__)
    on_gpu = capacity.device == "cuda"
    room = max(capacity.gpu_bytes if on_gpu else capacity.host_bytes, 0)
    whole, alone = sum(sizes.values()), sizes[largest]
    return UserError(
        f"The model does not fit: its tables take {describe_bytes(whole)} before optimizer state "
        f"and batches ({largest} alone {describe_bytes(alone)}), and each of {capacity.ranks} "
        f"rank(s) has {describe_bytes(room)} of {'GPU' if on_gpu else 'host'} memory left for "
        "them. Add nodes, "
        "lower train.batch_size, model.embedding_dim or the number of table rows, or loosen "
        "train.sharding" + (", or name the largest tables in train.host_tables." if on_gpu else ".")
    )


def _place(
    recipe: Recipe,
    tables: Sequence[TableSpec],
    plan: rec.ShardingPlan,
    batch_size: int,
    averaged: bool,
) -> tuple[list[dict[str, Any]], list[RankMemory]]:
    """Each table's place, and what the tables alone cost each rank."""
    placed, held = [], [RankMemory(rank) for rank in range(recipe.launch.world_size)]
    for table, key in zip(tables, table_keys(tables).values(), strict=True):
        sharding = plan.plan[TABLES][key]
        if replicated := sharding.sharding_spec is None:
            shards = [(rank, table.rows, padded_width(table)) for rank in range(len(held))]
        else:
            shards = [(s.placement.rank(), *s.shard_sizes) for s in sharding.sharding_spec.shards]
        values = sum(rows * columns for _, rows, columns in shards)
        examples = -(-batch_size // len(held)) if replicated else batch_size
        for rank, rows, columns in shards:
            memory, state = held[rank], recipe.train.table_state_values(columns)
            if table.name in recipe.train.host_tables:
                memory.host_tables += 4 * rows * (columns + state)
            else:
                memory.weights += 4 * rows * columns
                memory.optimizer += 4 * rows * (state + replicated * columns)  # The gradient.
            memory.rehearsal_copy += averaged * 4 * rows * columns
            lookups = table.lookups * rows * columns / values
            memory.lookups += lookups
            # The pooled embeddings with their gradient, and the indices of two batches.
            pooled = examples * columns * len(table.features)
            memory.activations += int(8 * pooled + 16 * batch_size * lookups)
        placed.append(
            {
                "table": table.name,
                "rows": table.rows,
                "dim": table.dim,
                "sharding": sharding.sharding_type,
                "ranks": sorted({rank for rank, _, _ in shards}),
            }
        )
    return placed, held
