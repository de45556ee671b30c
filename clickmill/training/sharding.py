"""The tables as TorchRec sees them, where the planner puts each one, and the memory that takes."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch
from tabulate import tabulate
from torch import nn

from clickmill.config.recipe import Recipe
from clickmill.core.errors import UserError
from clickmill.core.resources import describe_bytes, total_memory
from clickmill.models.predictor import Network
from clickmill.training import rec
from clickmill.training.optimizers import table_optimizer
from clickmill.training.plan import rehearsals_and_batch_size
from clickmill.training.world import choose_device, ranks_per_machine

#: The name of the tables within the model, which is how a plan refers to them.
TABLES = "tables"
#: Smaller tables stay whole unless the recipe says otherwise: splitting them only adds traffic.
#: Between CPU ranks that traffic is so dear that only memory is a reason to split.
_SPLIT_ROWS = {"cuda": 10_000, "cpu": 1_000_000}
_RESERVED_SHARE = 0.1

#: What Python, torch and the reader, or the CUDA context, take before any model.
_RUNTIME_BYTES = 700 * 10**6
#: 2.2 slots of an int64 id and an int32 row.
_VOCABULARY_BYTES_PER_ID = 26.4
#: Copies of the dense weights besides themselves: the gradient, and the optimizer's state.
_DENSE_COPIES = {"adam": 3, "adagrad": 2, "sgd": 1}
_CACHED_SHARE = 0.2  # of a host table, on the GPU; TorchRec's default


@dataclass(frozen=True)
class Capacity:
    """The ranks, and the bytes that each has left for tables."""

    device: str
    ranks: int
    ranks_per_node: int
    host_bytes: int
    gpu_bytes: int = 0


def table_keys(tables: Mapping[str, int]) -> dict[str, str]:
    """TorchRec's name for each table. A column's own name may not be a valid module name."""
    return {name: f"t{number}" for number, name in enumerate(tables)}


def stored_dim(recipe: Recipe) -> int:
    """FBGEMM needs a multiple of 4. The extra columns are never used or saved."""
    return -(-recipe.model.embedding_dim // 4) * 4


def chosen_sharding(recipe: Recipe, table: str) -> str | None:
    return recipe.train.sharding.get(table, recipe.train.sharding.get("*"))


def make_tables(recipe: Recipe, tables: Mapping[str, int]) -> rec.EmbeddingBagCollection:
    """The tables, without memory behind them, and with their optimizer fused into backward."""
    keys = table_keys(tables)
    configs = [
        rec.EmbeddingBagConfig(
            name=key, feature_names=[key], num_embeddings=rows, embedding_dim=stored_dim(recipe)
        )
        for key, rows in zip(keys.values(), tables.values(), strict=True)
    ]
    collection = rec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    kind, settings = table_optimizer(recipe.train)
    for name, key in keys.items():
        if chosen_sharding(recipe, name) != "data_parallel":
            weights = collection.embedding_bags[key].parameters()
            rec.apply_optimizer_in_backward(kind, weights, settings)
    return collection


class Sharder(rec.EmbeddingBagCollectionSharder):
    def sharding_types(self, compute_device_type: str) -> list[str]:
        # TorchRec offers the row-wise types on CUDA only, yet they work on gloo as well.
        return super().sharding_types("cuda")


def make_sharder(recipe: Recipe, device: torch.device) -> Sharder:
    if recipe.train.collectives == "fp32":
        return Sharder()
    # Gradients are too small for fp16, so they travel as bf16 in either case.
    config = rec.QCommsConfig(rec.CommType(recipe.train.collectives), rec.CommType.BF16)
    return Sharder(qcomm_codecs_registry=rec.get_qcomm_codecs_registry(config, device=device))


def plan_sharding(
    recipe: Recipe, tables: Mapping[str, int], batch_size: int, capacity: Capacity
) -> rec.ShardingPlan:
    _check_settings(recipe, tables, capacity.device)
    # Categories come first among the tables.
    reads = dict(zip(tables, recipe.features.multi_hot_sizes, strict=False)) | recipe.data.lists
    constraints = {
        key: _constraints(recipe, name, tables[name], reads.get(name, 1), capacity)
        for name, key in table_keys(tables).items()
    }
    topology = rec.Topology(
        world_size=capacity.ranks,
        local_world_size=capacity.ranks_per_node,
        compute_device=capacity.device,
        hbm_cap=max(capacity.gpu_bytes, 1),
        # The reservation below only applies to a GPU's memory.
        ddr_cap=max(int(capacity.host_bytes * (1 - _RESERVED_SHARE)), 1),
    )
    planner = rec.EmbeddingShardingPlanner(
        topology=topology,
        batch_size=-(-batch_size // capacity.ranks),
        constraints=constraints,
        storage_reservation=rec.FixedPercentageStorageReservation(_RESERVED_SHARE),
        stats=[],
    )
    try:
        return planner.plan(nn.ModuleDict({TABLES: make_tables(recipe, tables)}), [Sharder()])
    except rec.PlannerError:
        raise _does_not_fit(recipe, tables, capacity) from None


def _constraints(
    recipe: Recipe, table: str, rows: int, reads: int, capacity: Capacity
) -> rec.ParameterConstraints:
    if chosen := chosen_sharding(recipe, table):
        types = [chosen]
    else:
        types = ["table_wise"]
        if capacity.ranks > 1 and rows >= _SPLIT_ROWS[capacity.device]:
            types.append("row_wise")
            if 1 < capacity.ranks_per_node < capacity.ranks:
                types.append("table_row_wise")
    kernel = "fused_uvm_caching" if table in recipe.train.host_tables else "fused"
    return rec.ParameterConstraints(
        sharding_types=types,
        pooling_factors=[float(reads)],
        compute_kernels=["dense" if chosen == "data_parallel" else kernel],
        # Each column shard has its own Adagrad sums, so its width may not follow the ranks.
        min_partition=min(max(stored_dim(recipe) // 2, 4), 128),
    )


def _check_settings(recipe: Recipe, tables: Mapping[str, int], device: str) -> None:
    config = recipe.train
    named = {"sharding": config.sharding.keys() - {"*"}, "host_tables": set(config.host_tables)}
    for setting, names in named.items():
        if unknown := sorted(names - tables.keys()):
            raise UserError(
                f"train.{setting} names {unknown[0]!r}, which is not a table. "
                f"Choose from {', '.join(tables)}."
            )
    for table in config.host_tables:
        if chosen_sharding(recipe, table) == "data_parallel":
            raise UserError(
                f"{table} is both data_parallel and in train.host_tables. Choose one of the two."
            )
    if device != "cuda" and (config.host_tables or config.collectives != "fp32"):
        setting = "host_tables" if config.host_tables else "collectives"
        raise UserError(f"train.{setting} needs CUDA, and this job is on CPU. Remove the setting.")


def _does_not_fit(recipe: Recipe, tables: Mapping[str, int], capacity: Capacity) -> UserError:
    row_bytes = 4 * stored_dim(recipe)
    largest = max(tables, key=tables.__getitem__)
    on_gpu = capacity.device == "cuda"
    room = max(capacity.gpu_bytes if on_gpu else capacity.host_bytes, 0)
    whole, alone = sum(tables.values()) * row_bytes, tables[largest] * row_bytes
    return UserError(
        f"The model does not fit: its tables take {describe_bytes(whole)} before optimizer state "
        f"and batches ({largest} alone {describe_bytes(alone)}), and each of {capacity.ranks} "
        f"rank(s) has {describe_bytes(room)} of {'GPU' if on_gpu else 'host'} memory left for "
        "them. Add nodes, "
        "lower model.embedding_dim or the number of table rows, or loosen train.sharding"
        + (", or name the largest tables in train.host_tables." if on_gpu else ".")
    )


@dataclass(frozen=True)
class RankMemory:
    """Bytes on the rank's device, except for the last two, which are in host memory."""

    rank: int
    weights: int
    optimizer: int
    vocabulary: int
    host_tables: int
    save_buffer: int


@dataclass(frozen=True)
class ShardingReport:
    device: str
    batch_size: int
    #: The memory of each rank's device.
    device_bytes: int
    tables: list[dict[str, Any]]
    ranks: list[RankMemory]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def text(self) -> str:
        placed = [
            [t["table"], f"{t['rows']:,}", t["dim"], t["sharding"], _describe_ranks(t["ranks"])]
            for t in self.tables
        ]
        memory = [
            [rank.rank, *map(describe_bytes, [*asdict(rank).values()][1:])] for rank in self.ranks
        ]
        columns = ["rank", "weights", "optimizer", "vocabulary", "host tables", "save buffer"]
        most = max(rank.weights + rank.optimizer + rank.vocabulary for rank in self.ranks)
        return "\n\n".join(
            [
                tabulate(placed, ["table", "rows", "dim", "sharding", "ranks"], stralign="right"),
                tabulate(memory, columns, stralign="right"),
                f"The model fits on {len(self.ranks)} {self.device} rank(s) at batch size "
                f"{self.batch_size:,}: the fullest holds {describe_bytes(most)} of "
                f"{describe_bytes(self.device_bytes)}.\nThe save buffer is host memory, and is "
                "used only where it fits.",
            ]
        )


def describe_sharding(
    recipe: Recipe, tables: Mapping[str, int], numbers: int, train_rows: int | None
) -> ShardingReport:
    """Plan for the hardware that ``[launch]`` describes, and this machine's where it is silent."""
    launch = recipe.launch
    described = launch.gpu_memory_gb is not None and launch.device != "cpu"
    if launch.device == "cuda" and not described and not torch.cuda.is_available():
        raise UserError(
            "There is no GPU here to measure. Set launch.gpu_memory_gb to plan for one."
        )
    device = "cuda" if described else choose_device(launch, ranks_per_machine(launch))
    values = sum(tables.values()) * recipe.model.embedding_dim
    sampled = train_rows and rehearsals_and_batch_size(recipe.train, train_rows, values)[1]
    batch_size = recipe.train.batch_size or sampled or 2048
    return make_sharding(recipe, tables, numbers, batch_size, device)[1]


def make_sharding(
    recipe: Recipe, tables: Mapping[str, int], numbers: int, batch_size: int, device: str
) -> tuple[rec.ShardingPlan, ShardingReport]:
    launch = recipe.launch
    with torch.device("meta"):
        dense = sum(p.nbytes for p in Network(recipe.model, numbers, len(tables)).parameters())
    dense_state = dense * _DENSE_COPIES[recipe.train.dense_optimizer]
    if recipe.train.dense_sharding == "fsdp":
        # At most: the weights are gathered for a step, and not every layer is split further.
        dense_state = (dense + dense_state) * recipe.train.tensor_parallel // launch.world_size
    categories = [*tables.values()][
        : len(tables) - (numbers if recipe.features.number_buckets else 0)
    ]
    vocabulary = 0
    if recipe.features.ids == "vocabulary":
        vocabulary = int(sum(categories) * _VOCABULARY_BYTES_PER_ID)

    host = total_memory() // ranks_per_machine(launch)
    if launch.memory_gb is not None:
        host = int(launch.memory_gb * 1e9) // launch.procs_per_node
    taken = _RUNTIME_BYTES + dense + dense_state + vocabulary
    shape = (device, launch.world_size, launch.procs_per_node)
    if device == "cuda":
        own = int((launch.gpu_memory_gb or 0) * 1e9) or torch.cuda.mem_get_info()[1]
        capacity = Capacity(*shape, host - _RUNTIME_BYTES, own - taken)
    else:
        own, capacity = host, Capacity(*shape, host - taken)
    plan = plan_sharding(recipe, tables, batch_size, capacity)

    placed, held = _place(recipe, tables, plan)
    ranks = []
    for rank, (weights, state, on_host) in enumerate(held):
        cache = int(on_host * _CACHED_SHARE)
        save = weights + state + on_host if recipe.train.background_checkpoints else 0
        ranks.append(
            RankMemory(
                rank, weights + dense + cache, state + dense_state, vocabulary, on_host, save
            )
        )
    return plan, ShardingReport(device, batch_size, own, placed, ranks)


def _place(
    recipe: Recipe, tables: Mapping[str, int], plan: rec.ShardingPlan
) -> tuple[list[dict[str, Any]], list[list[int]]]:
    """Each table's place, and each rank's bytes of weights, optimizer state and host tables."""
    placed, held = [], [[0, 0, 0] for _ in range(recipe.launch.world_size)]
    for name, key in table_keys(tables).items():
        sharding = plan.plan[TABLES][key]
        if sharding.sharding_spec is None:
            shards = [(rank, tables[name], stored_dim(recipe)) for rank in range(len(held))]
        else:
            shards = [(s.placement.rank(), *s.shard_sizes) for s in sharding.sharding_spec.shards]
        for rank, rows, columns in shards:
            state = {"rowwise_adagrad": 1, "adagrad": columns, "sgd": 0}[
                recipe.train.table_optimizer
            ]
            if name in recipe.train.host_tables:
                held[rank][2] += 4 * rows * (columns + state)
            else:
                gradient = columns if sharding.sharding_spec is None else 0
                held[rank][0] += 4 * rows * columns
                held[rank][1] += 4 * rows * (state + gradient)
        placed.append(
            {
                "table": name,
                "rows": tables[name],
                "dim": recipe.model.embedding_dim,
                "sharding": sharding.sharding_type,
                "ranks": sorted({rank for rank, _, _ in shards}),
            }
        )
    return placed, held


def _describe_ranks(ranks: list[int]) -> str:
    if len(ranks) > 2 and ranks == list(range(ranks[0], ranks[-1] + 1)):
        return f"{ranks[0]}-{ranks[-1]}"
    return ", ".join(map(str, ranks))
