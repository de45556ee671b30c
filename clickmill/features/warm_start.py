"""What a warm start inherits from its checkpoint, and whether that checkpoint still applies."""

from dataclasses import dataclass

import numpy as np
import safetensors.numpy
import xxhash

from clickmill import storage
from clickmill.checkpoints.index import Index, corrected_files, read_index
from clickmill.core.errors import DamagedError, UserError
from clickmill.core.events import Events
from clickmill.core.manifests import RowRule
from clickmill.core.schema import Schema
from clickmill.features import ENCODER_FILE
from clickmill.storage.spec import Spec

#: The settings that give a table's rows their meaning.
_FIXED = (
    "ids",
    "hash_rows",
    "hash_rows_by_column",
    "number_buckets",
    "bucket_edges",
    "multi_hot_sizes",
    "multi_hot_distribution",
)


@dataclass(frozen=True)
class Parent:
    index: Index
    encoder: dict[str, np.ndarray]

    @property
    def trained_on(self) -> RowRule:
        return RowRule.from_json(self.index.trained_on)


def find_parent(spec: Spec, schema: Schema, events: Events) -> Parent | None:
    folder = spec.recipe.train.warm_start
    if folder is None:
        return None
    index = read_index(folder)
    if corrected := corrected_files(index, spec.sources):
        events.warn(
            f"{corrected[0]} has been corrected since the checkpoint in {folder} learnt from it, "
            "so training starts from scratch."
        )
        return None
    ours = spec.recipe.features.keyed()
    changed = [f"features.{key}" for key in _FIXED if index.recipe["features"][key] != ours[key]]
    if changed or Schema.from_json(index.schema) != schema:
        raise UserError(
            f"Cannot warm-start from {folder}: it has another "
            f"{', '.join(changed) or 'set of columns'}. Change that back, or run once without "
            "train.warm_start."
        )
    location = storage.join(folder, ENCODER_FILE)
    content = storage.read_bytes(location) if storage.exists(location) else b""
    if xxhash.xxh3_128_hexdigest(content) != index.files[ENCODER_FILE]:
        raise DamagedError(f"{location} is missing, or does not match its checksum.")
    return Parent(index, safetensors.numpy.load(content))
