"""Running TorchRec's sharding planner, which decides where each table goes.

Left alone, the planner minimises a step's time, and leaves one rank with several times the mean of
the tables. That rank then decides what fits, and how long every save and restart takes. So on GPUs
the planner is given the cluster's bandwidths, and made to balance the ranks.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn

from clickmill.config.launch import LaunchConfig
from clickmill.config.recipe import Recipe
from clickmill.modeling.training.backend import padded_width
from clickmill.modeling.training.placement.capacity import RESERVED_SHARE, Capacity, Placement
from clickmill.modeling.training.sharded import rec
from clickmill.modeling.training.sharded.sharder import TABLES, Sharder, make_tables, table_keys
from clickmill.schema.columns import TableSpec

#: The largest allowed ratio of a rank's load to the mean: of table values, and of lookups.
_MAX_IMBALANCE = (1.25, 1.45)
#: Loads below these never count as imbalance. Splitting a table costs every rank about one lookup.
_NEGLIGIBLE = (2**28, 4)
#: Sharding types, from the fewest ranks per table to the most.
_BY_SPREAD = ("table_wise", "table_row_wise", "row_wise")
_IMBALANCE_PENALTY_MS = 1e9
_TCP_GB_PER_NODE = 3
#: Smaller tables stay whole unless the recipe says otherwise: splitting them only adds traffic.
#: Between CPU ranks that traffic is so slow that only memory is a reason to split.
_SPLIT_ROWS = {"cuda": 128, "cpu": 1_000_000}


class Gpu(NamedTuple):
    """A GPU model's data sheet. Bandwidths are in GB/s for one GPU, in one direction."""

    memory_gb: int
    memory_bandwidth: int
    within_node: int
    between_nodes: int


GPUS = {
    "l40": Gpu(48, 864, 32, 12),
    "l4": Gpu(24, 300, 32, 3),
    "a100": Gpu(40, 1555, 300, 25),
    "a10": Gpu(24, 600, 32, 3),
    "h100": Gpu(80, 3350, 450, 50),
    "h200": Gpu(141, 4800, 450, 50),
    "b200": Gpu(180, 8000, 900, 50),
}


def _gpu_of(launch: LaunchConfig, memory: int) -> str:
    """The GPU model that ``launch.gpu_type`` names, or else the one nearest in memory size."""
    named = (name for name in GPUS if name in (launch.gpu_type or "").lower())
    return next(named, min(GPUS, key=lambda name: abs(GPUS[name].memory_gb - memory / 1e9)))


def _bandwidths(launch: LaunchConfig, gpu: Gpu) -> dict[str, float]:
    """The bandwidth arguments of TorchRec's ``Topology``, in bytes per millisecond."""
    without_rdma = launch.scheduler == "kubernetes" and launch.rdma_resource is None
    tcp = without_rdma or launch.scheduler == "docker"
    between = _TCP_GB_PER_NODE / launch.procs_per_node if tcp else gpu.between_nodes
    return {
        "hbm_mem_bw": gpu.memory_bandwidth * 1e6,
        "intra_host_bw": gpu.within_node * 1e6,
        "inter_host_bw": between * 1e6,
    }


class BalancedPerfModel(rec.PerfModel):
    """Rates a plan by its slowest rank's time, plus a penalty that puts unbalanced plans last."""

    def __init__(self, topology: rec.Topology) -> None:
        self._ranks, self._time = topology.world_size, rec.NoopPerfModel(topology)

    def rate(self, plan: list[rec.ShardingOption]) -> float:
        excess = max((excess for excess, _ in _overloads(plan, self._ranks)), default=0)
        return self._time.rate(plan) + _IMBALANCE_PENALTY_MS * excess


class SpreadingProposer(rec.Proposer):
    """Proposes table-wise sharding first, then splits the fullest rank's largest tables in turn."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        #: For each table, its current sharding option and then the wider ones.
        self._choices: dict[str, list[rec.ShardingOption]] = {}

    def load(self, search_space: list[rec.ShardingOption], enumerator: object = None) -> None:
        self._choices = defaultdict(list)
        for option in search_space:
            self._choices[option.name].append(option)
        for options in self._choices.values():
            if len(options) > 1:
                options.sort(key=lambda option: _BY_SPREAD.index(option.sharding_type))

    def propose(self) -> list[rec.ShardingOption] | None:
        return [options[0] for options in self._choices.values()] or None

    def feedback(
        self,
        partitionable: bool,
        plan: list[rec.ShardingOption] | None = None,
        perf_rating: float | None = None,
        storage_constraint: object = None,
    ) -> None:
        assert plan is not None
        if partitionable:
            to_split = [name for _, names in _overloads(plan, self._ranks) for name in names]
        else:
            largest = sorted(plan, key=lambda option: -math.prod(option.shards[0].size))
            to_split = [option.name for option in largest]
        for name in to_split:
            if len(self._choices[name]) > 1:
                del self._choices[name][0]
                return
        self._choices = {}


def _overloads(plan: Sequence[rec.ShardingOption], ranks: int) -> Iterator[tuple[float, list[str]]]:
    """For each exceeded limit, yield the factor, and the fullest rank's tables, largest first."""
    for kind, (limit, negligible) in enumerate(zip(_MAX_IMBALANCE, _NEGLIGIBLE, strict=True)):
        held: list[dict[str, float]] = [defaultdict(float) for _ in range(ranks)]
        for option in plan:
            whole = sum(math.prod(shard.size) for shard in option.shards)
            for shard in option.shards:
                values = math.prod(shard.size)
                load = (values, sum(option.input_lengths) * values / whole)[kind]
                held[shard.rank][option.name] += load
        totals = [sum(tables.values()) for tables in held]
        if (excess := max(totals) / max(limit * sum(totals) / ranks, negligible)) > 1:
            fullest = held[totals.index(max(totals))]
            yield excess, sorted(fullest, key=lambda name: -fullest[name])


def plan_sharding(
    recipe: Recipe, tables: Sequence[TableSpec], batch_size: int, capacity: Capacity
) -> Placement:
    """Place the tables on the ranks, or raise if they do not fit."""
    config, keys = recipe.train, table_keys(tables)
    gpu = _gpu_of(recipe.launch, capacity.device_bytes) if capacity.device == "cuda" else None
    constraints = {keys[table.name]: _constraints(recipe, table, capacity) for table in tables}
    topology = rec.Topology(
        world_size=capacity.ranks,
        local_world_size=recipe.launch.procs_per_node,
        compute_device=capacity.device,
        hbm_cap=max(capacity.gpu_bytes, 1),
        # The reservation below only applies to a GPU's memory.
        ddr_cap=max(int(capacity.host_bytes * (1 - RESERVED_SHARE)), 1),
        **(_bandwidths(recipe.launch, GPUS[gpu]) if gpu else {}),
    )
    search: dict[str, Any] = {}
    if gpu:
        search["proposer"] = [SpreadingProposer(capacity.ranks), rec.GreedyProposer()]
        search["performance_model"] = BalancedPerfModel(topology)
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
        plan = planner.plan(model, [Sharder()])
    except rec.PlannerError:
        raise capacity.exceeded_by(tables) from None
    places = []
    for table in tables:
        sharding = plan.plan[TABLES][keys[table.name]]
        if sharding.sharding_spec is None:
            shards = [(rank, table.rows, padded_width(table)) for rank in range(capacity.ranks)]
        else:
            shards = [(s.placement.rank(), *s.shard_sizes) for s in sharding.sharding_spec.shards]
        places.append((sharding.sharding_type, shards))
    return Placement(places, plan, gpu)


def _constraints(recipe: Recipe, table: TableSpec, capacity: Capacity) -> rec.ParameterConstraints:
    if chosen := recipe.train.sharding_of(table.name):
        types = [chosen]
    else:
        types = ["table_wise"]
        if capacity.ranks > 1 and table.rows >= _SPLIT_ROWS[capacity.device]:
            types.append("row_wise")
            if 1 < recipe.launch.procs_per_node < capacity.ranks:
                types.append("table_row_wise")
    kernel = "fused_uvm_caching" if table.name in recipe.train.host_tables else "fused"
    return rec.ParameterConstraints(
        sharding_types=types,
        pooling_factors=[table.lookups / table.bag_count] * table.bag_count,
        compute_kernels=["dense" if chosen == "data_parallel" else kernel],
        # Each column shard has its own Adagrad sums, so its width must not depend on the ranks.
        min_partition=min(max(padded_width(table) // 2, 4), 128),
    )
