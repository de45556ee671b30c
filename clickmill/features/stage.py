"""The features stage: split the rows, and fit the encoder on the training ones."""

import tempfile
from typing import Any

import numpy as np
import safetensors.numpy

from clickmill import storage
from clickmill.core.errors import NothingNew, UserError
from clickmill.core.events import Events
from clickmill.core.hashing import fingerprint
from clickmill.core.manifests import FeaturesManifest, RowCounts, RowRule
from clickmill.core.workers import executor
from clickmill.dataset.shards import Shards
from clickmill.dataset.splits import COUNTS_FILE, SAMPLED, SPLITS, RowSet, Selection, split_rules
from clickmill.features import ENCODER_FILE, NEW_ROWS_FILE
from clickmill.features.fitting import fit_encoder
from clickmill.features.parent import Parent, after_warm_start, all_rows, find_parent, left_to_learn
from clickmill.storage.spec import Spec

_BLOCKS_AT_ONCE = 256
#: All training rows, also those that a warm start skips. The encoder is fitted on them.
_WINDOW = "window"
_NAMES = {_WINDOW: "training", "val": "validation", "test": "test"}


def run(spec: Spec, events: Events) -> FeaturesManifest:
    """Write the encoder, and how many rows of each split every block holds."""
    recipe, shards, files = spec.recipe, Shards.of(spec.manifests), spec.manifests.preprocess.files
    parent = find_parent(spec, shards.schema, events)
    rules = split_rules(recipe.data, files)
    rules[_WINDOW] = trained_on = rules["train"]
    if parent:
        rules |= after_warm_start(rules, parent, recipe.train.only_new_rows, events)
        trained_on = parent.learnt.together_with(trained_on)
    return _fit(spec, shards, rules, trained_on, parent, events)


def run_held_out(spec: Spec, events: Events) -> FeaturesManifest:
    """The same for catching up: the rows that the measured model lacks are the training rows."""
    shards, files = Shards.of(spec.manifests), spec.manifests.preprocess.files
    parent = find_parent(spec, shards.schema, events)
    assert parent is not None, "it is this run's own checkpoint"
    unlimited = spec.recipe.data.model_copy(update={"max_val_rows": None, "max_test_rows": None})
    every = all_rows(split_rules(unlimited, files), unlimited)
    rules = dict.fromkeys(SPLITS, RowRule({})) | {_WINDOW: every}
    rules["train"], trained_on = left_to_learn(every, parent.learnt)
    return _fit(spec, shards, rules, trained_on, parent, events)


def _fit(
    spec: Spec,
    shards: Shards,
    rules: dict[str, RowRule],
    trained_on: RowRule,
    parent: Parent | None,
    events: Events,
) -> FeaturesManifest:
    recipe, files = spec.recipe, spec.manifests.preprocess.files
    catching_up = spec.stage == "held_out"
    sampling: dict[str, Any] = {}
    if recipe.train.keep_negatives < 1:
        sampling = {"keep_negatives": recipe.train.keep_negatives, "seed": recipe.seed}
    selections = {name: Selection(rule) for name, rule in rules.items()}
    selections[SAMPLED] = Selection(rules["train"], **sampling)

    counts, clicks = _count(shards, selections, events)
    rows = {name: int(counts[name].sum()) for name in selections}
    if parent and not rows[SAMPLED]:
        raise NothingNew("The checkpoint to start from has already learnt every training row.")
    if not catching_up:
        _check(rows, clicks, events)
    window = RowSet(shards, selections[_WINDOW], counts.pop(_WINDOW))
    new = RowSet(shards, selections["train"], counts["train"])
    fitted = fit_encoder(recipe.features, window, new, parent, spec.path("counting"), events)

    outputs = {ENCODER_FILE: fitted.tensors, COUNTS_FILE: counts, NEW_ROWS_FILE: fitted.new_indices}
    checksums = [_save(tensors, spec.path(name)) for name, tensors in outputs.items()]
    splits = {name: rules[name].to_json() for name in SPLITS}
    warm_start = parent.index.checksum if parent else None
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
        first_values=fitted.first_values,
        catching_up=catching_up,
    )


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
