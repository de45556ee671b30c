"""A recipe's embedding tables, and their initial values, which are the same in every back end."""

import math
from collections.abc import Mapping

import numpy as np
import torch

from clickmill.config.recipe import Recipe
from clickmill.core.hashing import salt
from clickmill.modeling.checkpoints.tensors import TablePart
from clickmill.schema.columns import Schema
from clickmill.schema.table_specs import TableSpec, table_specs

_STD = 0.01
_VALUES_AT_ONCE = 2**18


def tables_of(recipe: Recipe, schema: Schema, rows: Mapping[str, int]) -> tuple[TableSpec, ...]:
    """Describe the recipe's embedding tables, given each table's number of rows."""
    config, dim = recipe.features, recipe.model.embedding_dim
    return table_specs(schema, rows, dim, config.multi_hot_sizes, config.shared_tables)


def padded_width(table: TableSpec) -> int:
    """A table's width rounded up to a multiple of 4, for FBGEMM. The padding is never saved."""
    return -(-table.dim // 4) * 4


def initialise(part: TablePart, dim: int, seed: int) -> None:
    """Give a shard of a ``dim``-wide table its initial values, and clear its optimizer state."""
    if part.state is not None:
        part.state.zero_()
    stream = np.random.PCG64(salt("table", seed, part.table)).advance(part.first_row * dim)
    for block in part.weight.split(max(_VALUES_AT_ONCE // dim, 1)):
        # numpy keeps the raw stream the same in every release, but not its distributions.
        bits = stream.random_raw(len(block) * dim).view(np.int32)[1::2].reshape(-1, dim)
        values = bits[:, slice(*part.columns)].astype(np.float32)
        values *= np.float32(_STD * math.sqrt(3) / 2**31)
        block.copy_(torch.from_numpy(values))
