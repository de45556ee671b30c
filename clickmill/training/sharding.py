"""The tables as TorchRec sees them, and the planner's choice of where each one lives."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import nn

from clickmill.errors import UserError
from clickmill.recipe import Recipe
from clickmill.resources import describe_bytes
from clickmill.training import rec
from clickmill.training.optimizers import table_optimizer

#: The name of the tables within the model, which is how a plan refers to them.
TABLES = "tables"
#: Smaller tables stay whole unless the recipe says otherwise: splitting them only adds traffic.
#: Between CPU ranks that traffic is so dear that only memory is a reason to split.
_SPLIT_ROWS = {"cuda": 10_000, "cpu": 1_000_000}
_RESERVED_SHARE = 0.1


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
