"""Running TorchRec's sharding planner, which decides where each table goes."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from clickmill.config.recipe import Recipe
from clickmill.config.train import TrainConfig
from clickmill.modeling.training.initial_tables import padded_width
from clickmill.modeling.training.placement.capacity import (
    RESERVED_SHARE,
    Capacity,
    Placement,
    TablePlacement,
)
from clickmill.modeling.training.sharded import balancing, rec
from clickmill.modeling.training.sharded.collection import TABLES, make_tables, table_keys
from clickmill.modeling.training.sharded.sharder import Sharder
from clickmill.schema.table_specs import TableSpec

#: Smaller tables stay whole unless the recipe says otherwise: splitting them only adds traffic.
#: Between CPU ranks that traffic is so slow that only memory is a reason to split.
_SPLIT_ROWS = {"cuda": 128, "cpu": 1_000_000}


def plan_sharding(
    recipe: Recipe, tables: Sequence[TableSpec], batch_size: int, capacity: Capacity
) -> Placement:
    """Place the tables on the ranks, or raise if they do not fit."""
    gpu, bandwidths = None, {}
    if capacity.device == "cuda":
        gpu = balancing.gpu_of(recipe.launch, capacity.device_bytes)
        bandwidths = balancing.bandwidths(recipe.launch, capacity.device_bytes)
    plan = _run_planner(recipe.train, tables, batch_size, capacity, bandwidths)
    places = []
    for table, key in zip(tables, table_keys(tables).values(), strict=True):
        sharding = plan.plan[TABLES][key]
        if sharding.sharding_spec is None:
            shards = [(rank, table.rows, padded_width(table)) for rank in range(capacity.ranks)]
        else:
            shards = [(s.placement.rank(), *s.shard_sizes) for s in sharding.sharding_spec.shards]
        places.append(TablePlacement(sharding.sharding_type, shards))
    return Placement(places, plan, gpu)


def _run_planner(
    config: TrainConfig,
    tables: Sequence[TableSpec],
    batch_size: int,
    capacity: Capacity,
    bandwidths: dict[str, float],
) -> rec.ShardingPlan:
    keys = table_keys(tables)
    constraints = {keys[table.name]: _constraints(config, table, capacity) for table in tables}
    topology = rec.Topology(
        world_size=capacity.ranks,
        local_world_size=capacity.ranks_per_node,
        compute_device=capacity.device,
        hbm_cap=max(capacity.gpu_bytes, 1),
        # The reservation below only applies to a GPU's memory.
        ddr_cap=max(int(capacity.host_bytes * (1 - RESERVED_SHARE)), 1),
        **bandwidths,
    )
    search: dict[str, Any] = {}
    if capacity.device == "cuda":
        search["proposer"] = [balancing.SpreadingProposer(capacity.ranks), rec.GreedyProposer()]
        search["performance_model"] = balancing.BalancedPerfModel(topology)
    planner = rec.EmbeddingShardingPlanner(
        topology=topology,
        batch_size=-(-batch_size // capacity.ranks),
        constraints=constraints,
        storage_reservation=rec.FixedPercentageStorageReservation(RESERVED_SHARE),
        stats=[],
        **search,
    )
    model = nn.ModuleDict({TABLES: make_tables(config, tables, config.epsilon)})
    try:
        return planner.plan(model, [Sharder()])
    except rec.PlannerError:
        raise capacity.exceeded_by(tables) from None


def _constraints(
    config: TrainConfig, table: TableSpec, capacity: Capacity
) -> rec.ParameterConstraints:
    if chosen := config.sharding_of(table.name):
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
        # Each column shard has its own Adagrad sums, so its width must not depend on the ranks.
        min_partition=min(max(padded_width(table) // 2, 4), 128),
    )
