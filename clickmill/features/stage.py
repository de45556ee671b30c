"""The features stage: split the rows, and fit the encoder on the training ones."""

import tempfile
from typing import Any

import numpy as np
import safetensors.numpy
import xxhash

from clickmill import storage
from clickmill.checkpoints.index import Index, corrected_files, read_index
from clickmill.config.section import changed_settings
from clickmill.core.errors import DamagedError, NothingNew, UserError
from clickmill.core.events import Events
from clickmill.core.hashing import fingerprint
from clickmill.core.manifests import FeaturesManifest, RowCounts, RowRule
from clickmill.core.schema import Schema
from clickmill.core.workers import executor
from clickmill.dataset.shards import Shards
from clickmill.dataset.splits import COUNTS_FILE, SAMPLED, SPLITS, RowSet, Selection, split_rules
from clickmill.features import ENCODER_FILE, NEW_ROWS_FILE
from clickmill.features.fitting import Tensors, fit_encoder
from clickmill.storage.spec import Spec

_BLOCKS_AT_ONCE = 256
#: All training rows, also those that a warm start skips. The encoder is fitted on them.
_WINDOW = "window"
_NAMES = {_WINDOW: "training", "val": "validation", "test": "test"}
#: These only choose which ids are kept. Any other setting gives embedding indices their meaning.
_FREE_IN_A_WARM_START = ("min_count", "max_ids", "max_ids_by_column", "drop_stale_ids")


def run(spec: Spec, events: Events) -> FeaturesManifest:
    """Write the encoder, and how many rows of each split every block holds."""
    recipe, shards, files = spec.recipe, Shards.of(spec.manifests), spec.manifests.preprocess.files
    parent, inherited = _find_parent(spec, shards.schema, events)
    rules = split_rules(recipe.data, files)
    rules[_WINDOW] = trained_on = rules["train"]
    if parent:
        rules |= _after_warm_start(rules, parent, recipe.train.only_new_rows, events)
        trained_on = RowRule.from_json(parent.trained_on).together_with(trained_on)
    sampling: dict[str, Any] = {}
    if recipe.train.keep_negatives < 1:
        sampling = {"keep_negatives": recipe.train.keep_negatives, "seed": recipe.seed}
    selections = {name: Selection(rule) for name, rule in rules.items()}
    selections[SAMPLED] = Selection(rules["train"], **sampling)

    counts, clicks = _count(shards, selections, events)
    rows = {name: int(counts[name].sum()) for name in selections}
    if parent and not rows[SAMPLED]:
        raise NothingNew("The checkpoint to start from has already learnt every training row.")
    _check(rows, clicks, events)
    window = RowSet(shards, selections[_WINDOW], counts.pop(_WINDOW))
    fitted = fit_encoder(recipe.features, window, inherited, spec.path("counting"), events)

    outputs = {ENCODER_FILE: fitted.tensors, COUNTS_FILE: counts, NEW_ROWS_FILE: fitted.new_indices}
    checksums = [_save(tensors, spec.path(name)) for name, tensors in outputs.items()]
    splits = {name: rules[name].to_json() for name in SPLITS}
    warm_start = parent.checksum if parent else None
    content = [[file.digest for file in files], splits, sampling, checksums, warm_start]
    return FeaturesManifest(
        schema=shards.schema,
        rows={name: rows[name] for name in SPLITS},
        clicks={name: clicks[name] for name in SPLITS},
        splits={name: rules[name] for name in SPLITS},
        window=RowCounts(rows[_WINDOW], clicks[_WINDOW]),
        trained_on=trained_on,
        sampling=sampling,
        tables=fitted.tables,
        warm_start=warm_start,
        encoder_checksum=checksums[0],
        content=fingerprint([*content, recipe.data.logged_negatives]),
    )


def _find_parent(spec: Spec, schema: Schema, events: Events) -> tuple[Index | None, Tensors]:
    """The checkpoint to warm-start from, if there is one that still applies, and its encoder."""
    folder = spec.recipe.train.warm_start
    if folder is None:
        return None, {}
    index = read_index(folder)
    if corrected := corrected_files(index, spec.sources):
        events.warn(
            f"{corrected[0]} has been corrected since the checkpoint in {folder} learnt from it, "
            "so training starts from scratch."
        )
        return None, {}
    changed = changed_settings(index.recipe["features"], spec.recipe.features.keyed())
    refused = [f"features.{key}" for key in changed if key not in _FREE_IN_A_WARM_START]
    if refused or Schema.from_json(index.schema) != schema:
        raise UserError(
            f"Cannot warm-start from {folder}: it has another "
            f"{', '.join(refused) or 'set of columns'}. Change that back, or run once without "
            "train.warm_start."
        )
    location = storage.join(folder, ENCODER_FILE)
    content = storage.read_bytes(location) if storage.exists(location) else b""
    if xxhash.xxh3_128_hexdigest(content) != index.files[ENCODER_FILE]:
        raise DamagedError(f"{location} is missing, or does not match its checksum.")
    return index, safetensors.numpy.load(content)


def _after_warm_start(
    rules: dict[str, RowRule], parent: Index, only_new_rows: bool, events: Events
) -> dict[str, RowRule]:
    """Rows that the parent learnt can no longer be held out, and need not be learnt again."""
    learnt = RowRule.from_json(parent.trained_on)
    if learnt.hashes != rules["train"].hashes:
        raise UserError(
            "Cannot warm-start: the checkpoint's rows were split in another way, so held-out rows "
            "could be ones that it has learnt. Change data.split and the fractions back, or run "
            "once without train.warm_start."
        )
    if only_new_rows and not parent.progress["whole_epoch"]:
        events.warn("The checkpoint to start from did not finish an epoch, so no row is skipped.")
        only_new_rows = False
    changed = SPLITS if only_new_rows else SPLITS[1:]
    return {name: rules[name].without(learnt) for name in changed}


def _count(
    shards: Shards, selections: dict[str, Selection], events: Events
) -> tuple[dict[str, np.ndarray], dict[str, int]]:
    """For each selection, its rows in every block, and its clicks."""
    groups = np.split(np.arange(len(shards)), range(_BLOCKS_AT_ONCE, len(shards), _BLOCKS_AT_ONCE))
    futures, parts, ends = [], [], np.cumsum(shards.block_rows)
    with executor() as pool:
        for part in map(shards.part, groups):
            own = [selection.within(part) for selection in selections.values()]
            futures.append(pool.submit(_count_blocks, part, own))
        for group, future in zip(groups, futures, strict=True):
            parts.append(future.result())
            events.progress("split", int(ends[group[-1]]), int(ends[-1]))
    rows, clicks = np.concatenate(parts, axis=2)
    counts = {name: each.copy() for name, each in zip(selections, rows, strict=True)}
    return counts, dict(zip(selections, clicks.sum(axis=1).tolist(), strict=True))


def _count_blocks(shards: Shards, selections: list[Selection]) -> np.ndarray:
    counts = np.zeros((2, len(selections), len(shards)), np.int32)
    shards.prefetch(range(len(shards)), all_columns=False)
    for block in range(len(shards)):
        labels = shards.read(block)[shards.schema.label].to_numpy()
        digest, positions = shards.origin(block)
        whole = len(labels), np.count_nonzero(labels)
        for number, selection in enumerate(selections):
            held = selection.rule.holds(digest, int(positions[0]), int(positions[-1]) + 1)
            if held and selection.keep_negatives == 1:
                counts[:, number, block] = whole
            elif held is not False:
                mask = selection.mask(shards, block)
                counts[:, number, block] = np.count_nonzero(mask), np.count_nonzero(labels & mask)
    return counts


def _check(rows: dict[str, int], clicks: dict[str, int], events: Events) -> None:
    total_rows, total_clicks = (sum(each[name] for name in _NAMES) for each in (rows, clicks))
    if total_clicks in (0, total_rows):
        kind = "clicks" if total_clicks == 0 else "rows without a click"
        raise UserError(
            f"There are no {kind} in the data's {total_rows:,} rows, so there is nothing to learn. "
            "Check that the label column holds real labels."
        )
    for name in _NAMES:
        if 0 < clicks[name] < rows[name]:
            continue
        problem = f"The {_NAMES[name]} split has {rows[name]:,} rows with {clicks[name]:,} clicks"
        if name == "test" and rows[name]:
            events.warn(f"{problem}, so it will have no AUC.")
        else:
            raise UserError(
                f"{problem}, and needs both clicks and other rows. Give more data, or change "
                "data.val_fraction and data.test_fraction."
            )


def _save(tensors: dict[str, np.ndarray], location: str) -> str:
    """Returns the checksum. Saving to bytes would hold the vocabulary three times over."""
    with storage.explain_full_disk(tempfile.gettempdir()), tempfile.TemporaryDirectory() as folder:
        safetensors.numpy.save_file(tensors, path := f"{folder}/tensors")
        storage.copy(path, location)
        return storage.digest(path)
