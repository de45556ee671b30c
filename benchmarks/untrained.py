"""A checkpoint of random weights, for what needs a model's shape and not its skill."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import torch

from clickmill.config.recipe import Recipe
from clickmill.modeling.checkpoints.index import DENSE_FILE, Chunk, Index, write_index
from clickmill.modeling.checkpoints.tensors import (
    CHUNK_BYTES,
    Checkpoint,
    TablePart,
    write_chunk,
    write_tensors,
)
from clickmill.modeling.features import ENCODER_FILE
from clickmill.modeling.networks.network import Network
from clickmill.schema.columns import Schema
from clickmill.schema.rules import RowRule


def write_untrained(
    folder: str,
    recipe: Recipe,
    schema: Schema,
    encoder: Mapping[str, np.ndarray],
    tables: dict[str, int],
    spread: float = 0.05,
) -> Checkpoint:
    torch.manual_seed(0)
    dim = recipe.model.embedding_dim

    def parts() -> Iterator[TablePart]:
        step = CHUNK_BYTES // (4 * dim)
        for number, (name, size) in enumerate(tables.items()):
            for first in range(0, size, step):
                weight = torch.empty(min(step, size - first), dim).normal_(std=spread)
                yield TablePart(name, number, first, 0, weight, None)

    with_layers = schema.layout.with_layers
    network = Network(recipe.model, len(schema.dense), len(tables), with_layers=with_layers)
    contents = {
        ENCODER_FILE: {name: torch.tensor(array) for name, array in encoder.items()},
        DENSE_FILE: {f"weights.{name}": each for name, each in network.state_dict().items()},
    }
    index = Index(
        training="",
        recipe={
            "seed": recipe.seed,
            **{n: getattr(recipe, n).keyed() for n in ("data", "features", "model", "train")},
        },
        schema=schema.to_json(),
        tables=tables,
        trained_on=RowRule({}).to_json(),
        sources={},
        progress={},
        files={name: write_tensors(folder, name, each) for name, each in contents.items()},
        chunks=tuple(write_tables(folder, parts())),
    )
    write_index(folder, index)
    return Checkpoint.open(folder)


def write_tables(folder: str, parts: Iterable[TablePart]) -> Iterator[Chunk]:
    """Write the parts on this thread, yielding each chunk once it is stored."""
    return (write_chunk(folder, piece) for part in parts for piece in part.chunks())
