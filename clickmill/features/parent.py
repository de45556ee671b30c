"""The checkpoint that a warm start builds on: whether it applies, and which rows it leaves."""

from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np
import safetensors.numpy
import xxhash

from clickmill import storage
from clickmill.checkpoints.index import Index, corrected_files, read_index
from clickmill.config.data import DataConfig
from clickmill.config.recipe import Recipe
from clickmill.config.section import changed_settings
from clickmill.core.errors import DamagedError, UserError
from clickmill.core.events import Events
from clickmill.core.manifests import RowRule
from clickmill.core.schema import Schema
from clickmill.dataset.splits import SPLITS
from clickmill.features import ENCODER_FILE
from clickmill.storage.spec import Spec

#: These only choose the columns and the ids. Any other gives embedding indices their meaning.
_FREE_SETTINGS = ("min_count", "max_ids", "max_ids_by_column", "drop_stale_ids", "calendar")


@dataclass(frozen=True)
class Parent:
    """A checkpoint to start from, with its encoder's tensors."""

    index: Index
    tensors: dict[str, np.ndarray]

    @cached_property
    def schema(self) -> Schema:
        return Schema.from_json(self.index.schema)

    @cached_property
    def learnt(self) -> RowRule:
        return RowRule.from_json(self.index.trained_on)


def find_parent(spec: Spec, schema: Schema, events: Events) -> Parent | None:
    """The checkpoint that ``train.warm_start`` names, if there is one and it still applies."""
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
    theirs = Schema.from_json(index.schema)
    if refused := _differences(index, theirs, spec.recipe, schema):
        raise UserError(
            f"Cannot warm-start from {folder}: it has another {', '.join(refused)}. Change that "
            "back, or run once without train.warm_start."
        )
    if change := _column_change(theirs, schema):
        if spec.recipe.model.kind == "custom":
            events.warn(
                f"The columns have changed ({change}), and nothing says which weights of "
                f"{spec.recipe.model.import_path} belong to which, so training starts from scratch."
            )
            return None
        events.info(f"The columns have changed ({change}). The others keep their weights.")
    location = storage.join(folder, ENCODER_FILE)
    content = storage.read_bytes(location) if storage.exists(location) else b""
    if xxhash.xxh3_128_hexdigest(content) != index.files[ENCODER_FILE]:
        raise DamagedError(f"{location} is missing, or does not match its checksum.")
    return Parent(index, safetensors.numpy.load(content))


def shared_features(ours: Schema, theirs: Schema) -> set[str]:
    """The features that both have. One that has changed its kind is another feature."""
    roles = {(column.name, column.role) for column in theirs.columns}
    return {c.name for c in ours.columns if (c.name, c.role) in roles} & {*ours.features}


def _differences(index: Index, theirs: Schema, recipe: Recipe, ours: Schema) -> list[str]:
    """The settings that a warm start cannot change, and that have changed."""
    shared = shared_features(ours, theirs)
    stored, wanted = dict(index.recipe["features"]), recipe.features.keyed()
    for settings in (stored, wanted):
        sizes = settings["hash_rows_by_column"].items()
        settings["hash_rows_by_column"] = {name: rows for name, rows in sizes if name in shared}
    changed = changed_settings(stored, wanted)
    found = [f"features.{key}" for key in changed if key not in _FREE_SETTINGS]
    if recipe.features.multi_hot_sizes and [*theirs.slots] != [*ours.slots]:
        found.append("set of columns for features.multi_hot_sizes")
    if theirs.label != ours.label:
        found.append(f"data.label ({theirs.label})")
    if theirs.id_rule != ours.id_rule:
        found.append(f"data.id_rule ({theirs.id_rule})")
    return found


def _column_change(theirs: Schema, ours: Schema) -> str:
    shared = shared_features(ours, theirs)
    parts = [
        f"{verb} {', '.join(names)}"
        for verb, schema in (("added", ours), ("dropped", theirs))
        if (names := [name for name in schema.features if name not in shared])
    ]
    return "; ".join(parts) or ("in their order" if theirs.features != ours.features else "")


def after_warm_start(
    rules: dict[str, RowRule], parent: Parent, only_new_rows: bool, events: Events
) -> dict[str, RowRule]:
    """Rows that the parent learnt can no longer be held out, and need not be learnt again."""
    if parent.learnt.hashes != rules["train"].hashes:
        raise UserError(
            "Cannot warm-start: the checkpoint's rows were split in another way, so held-out rows "
            "could be ones that it has learnt. Change data.split and the fractions back, or run "
            "once without train.warm_start."
        )
    if only_new_rows and not parent.index.progress["whole_epoch"]:
        events.warn("The checkpoint to start from did not finish an epoch, so no row is skipped.")
        only_new_rows = False
    changed = SPLITS if only_new_rows else SPLITS[1:]
    return {name: rules[name].without(parent.learnt) for name in changed}


def all_rows(rules: dict[str, RowRule], config: DataConfig) -> RowRule:
    """The rows of the three splits together, but for files that are a split of their own."""
    if config.split == "random":
        return replace(rules["train"], hashes=(0.0, 1.0))
    shared = [rules[name] for name in SPLITS[1:] if not getattr(config, f"{name}_paths")]
    return reduce(RowRule.together_with, shared, rules["train"])


def left_to_learn(every: RowRule, learnt: RowRule) -> tuple[RowRule, RowRule]:
    """What a model that was just trained has yet to learn, and what it has learnt after that."""
    if learnt.hashes == every.hashes:
        return every.without(learnt), learnt.together_with(every)
    held_out = replace(every, hashes=(learnt.hashes[1], 1.0))
    return held_out, replace(learnt, hashes=every.hashes).together_with(every)
