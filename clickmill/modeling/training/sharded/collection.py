"""The embedding tables as TorchRec sees them: their names, widths and optimizer."""

from collections.abc import Sequence
from typing import Any

import torch

from clickmill.config.train import TrainConfig
from clickmill.modeling.training.initial_tables import padded_width
from clickmill.modeling.training.sharded import rec
from clickmill.schema.table_specs import TableSpec

#: The tables' module name within the model, by which a sharding plan refers to them.
TABLES = "tables"


def table_keys(tables: Sequence[TableSpec]) -> dict[str, str]:
    """TorchRec's name for each table. A column's own name may not be a valid module name."""
    return {table.name: f"t{number}" for number, table in enumerate(tables)}


def feature_keys(tables: Sequence[TableSpec]) -> dict[str, str]:
    """TorchRec's name for each feature that reads a table."""
    return {
        feature: f"{key}_{place}" if place else key
        for table, key in zip(tables, table_keys(tables).values(), strict=True)
        for place, feature in enumerate(table.features)
    }


def make_tables(
    config: TrainConfig, tables: Sequence[TableSpec], epsilon: float
) -> rec.EmbeddingBagCollection:
    """Build the tables on the meta device, with their optimizer fused into backward."""
    keys, features = table_keys(tables), feature_keys(tables)
    bags = [
        rec.EmbeddingBagConfig(
            name=key,
            feature_names=[features[name] for name in table.features],
            num_embeddings=table.rows,
            embedding_dim=padded_width(table),
        )
        for key, table in zip(keys.values(), tables, strict=True)
    ]
    collection = rec.EmbeddingBagCollection(bags, device=torch.device("meta"))
    kind, settings = table_optimizer(config, epsilon)
    for name, key in keys.items():
        if config.sharding_of(name) != "data_parallel":
            weights = collection.embedding_bags[key].parameters()
            rec.apply_optimizer_in_backward(kind, weights, settings)
    return collection


def table_optimizer(
    config: TrainConfig, epsilon: float
) -> tuple[type[torch.optim.Optimizer], dict[str, Any]]:
    """The class of the tables' optimizer, and its arguments."""
    if config.table_optimizer == "sgd":
        return torch.optim.SGD, {"lr": config.table_lr}
    rowwise = config.table_optimizer == "rowwise_adagrad"
    kind = rec.RowWiseAdagrad if rowwise else torch.optim.Adagrad
    return kind, {"lr": config.table_lr, "eps": epsilon}
