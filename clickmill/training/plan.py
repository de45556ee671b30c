"""The sharding plan and the memory that each rank needs, worked out without allocating."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch
from tabulate import tabulate

from clickmill.errors import UserError
from clickmill.models.network import Network
from clickmill.recipe import Recipe
from clickmill.resources import describe_bytes, total_memory
from clickmill.training import rec
from clickmill.training.devices import choose_device
from clickmill.training.schedule import rehearsals_and_batch_size
from clickmill.training.sharding import TABLES, Capacity, plan_sharding, stored_dim, table_keys
from clickmill.training.world import ranks_per_machine

#: What Python, torch and the reader, or the CUDA context, take before any model.
_RUNTIME_BYTES = 700 * 10**6
#: 2.2 slots of an int64 id and an int32 row.
_VOCABULARY_BYTES_PER_ID = 26.4
#: Copies of the dense weights besides themselves: the gradient, and the optimizer's state.
_DENSE_COPIES = {"adam": 3, "adagrad": 2, "sgd": 1}
_CACHED_SHARE = 0.2  # of a host table, on the GPU; TorchRec's default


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
class PlanReport:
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


def describe_plan(
    recipe: Recipe, tables: Mapping[str, int], numbers: int, train_rows: int | None
) -> PlanReport:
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
    return make_plan(recipe, tables, numbers, batch_size, device)[1]


def make_plan(
    recipe: Recipe, tables: Mapping[str, int], numbers: int, batch_size: int, device: str
) -> tuple[rec.ShardingPlan, PlanReport]:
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
    return plan, PlanReport(device, batch_size, own, placed, ranks)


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
