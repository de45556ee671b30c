"""The features stage: split the rows, and fit the encoder on the training ones."""

import tempfile
from dataclasses import replace
from typing import Any

import numpy as np
import safetensors.numpy

from clickmill import storage
from clickmill.core.errors import NothingNew, UserError
from clickmill.core.events import Events
from clickmill.core.hashing import fingerprint
from clickmill.data.shards.blocks import Shards
from clickmill.data.shards.learnt import learn
from clickmill.data.shards.row_sets import COUNTS_FILE, SAMPLED, RowSet, Selection, count_rows
from clickmill.data.shards.splits import SPLITS, rules_of_run
from clickmill.data.shards.timeline import TimeWindow
from clickmill.formats.manifests import FeaturesManifest, RowCounts, RowTimes
from clickmill.modeling.features import ENCODER_FILE, NEW_ROWS_FILE
from clickmill.modeling.features.fitting import fit_encoder
from clickmill.modeling.features.outcomes import base_rates, check_weights, segment_values
from clickmill.modeling.features.parent import (
    Parent,
    after_warm_start,
    all_rows,
    find_parent,
    split_new_rows,
)
from clickmill.schema.rules import RowRule
from clickmill.storage.checksums import write_checksum
from clickmill.storage.spec import Spec

#: All training rows, also those that a warm start skips. The encoder is fitted on them.
_WINDOW = "window"
_NAMES = {_WINDOW: "training", "val": "validation", "test": "test"}


def run(spec: Spec, events: Events) -> FeaturesManifest:
    """Write the encoder, and how many rows of each split every block holds."""
    recipe, shards = spec.recipe, Shards.of(spec.manifests)
    parent = find_parent(spec, shards.schema, events)
    rules = rules_of_run(spec.manifests, recipe.data)
    if (
        parent
        and recipe.catches_up
        and (other := split_new_rows(spec.manifests, recipe.data, rules, parent))
    ):
        events.info("Validation and test each get at most a quarter of the rows that are new.")
        rules = other
    rules[_WINDOW] = rules["train"]
    if parent:
        rules |= after_warm_start(rules, parent, recipe.train.only_new_rows, events)
    return _fit(spec, shards, rules, parent, events)


def run_held_out(spec: Spec, events: Events) -> FeaturesManifest:
    """The same for catching up: the rows that the measured model lacks are the training rows."""
    shards = Shards.of(spec.manifests)
    parent = find_parent(spec, shards.schema, events)
    assert parent is not None, "it is this run's own checkpoint"
    every = all_rows(spec.manifests, spec.recipe.data)
    rules = dict.fromkeys(SPLITS, RowRule({})) | {_WINDOW: every}
    rules["train"] = every.without(parent.learnt)
    return _fit(spec, shards, rules, parent, events)


def _fit(
    spec: Spec,
    shards: Shards,
    rules: dict[str, RowRule],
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

    counted = count_rows(shards, selections, events)
    counts = {name: each.rows for name, each in counted.items()}
    clicks = {name: each.clicks for name, each in counted.items()}
    rows = {name: int(counts[name].sum()) for name in selections}
    if parent and not rows[SAMPLED]:
        raise NothingNew("The checkpoint to start from has already learnt every training row.")
    if not catching_up:
        _check_some_are_left(spec, rows, parent)
        _check(rows, clicks, events)
    window = RowSet(shards, selections[_WINDOW], counts.pop(_WINDOW))
    new = RowSet(shards, selections["train"], counts["train"])
    rates, mean_weight = base_rates(window, 1 / recipe.data.logged_negatives, events)
    if catching_up:
        assert parent is not None
        segments = parent.schema.segment_values
    else:
        held_out = [RowSet(shards, selections[name], counts[name]) for name in SPLITS[1:]]
        check_weights(held_out[0])
        segments = segment_values(held_out, events)
    fitted = fit_encoder(recipe.features, window, new, parent, spec.path("counting"), events)

    outputs = {ENCODER_FILE: fitted.tensors, COUNTS_FILE: counts, NEW_ROWS_FILE: fitted.new_indices}
    checksums = [_save(tensors, spec.path(name)) for name, tensors in outputs.items()]
    splits = {name: rules[name].to_json() for name in SPLITS}
    warm_start = parent.index.checksum if parent else None
    content = [[file.digest for file in files], splits, sampling, checksums, warm_start]
    schema, times = shards.schema, None
    later = [
        *schema.keep_last,
        *schema.labels[1:],
        *([schema.weight.stored] if schema.weight else []),
    ]
    if recipe.data.time:
        seen = TimeWindow.of(spec.manifests, recipe.data)
        spans = {name: span for name in SPLITS if (span := counted[name].times)}
        times = RowTimes(spans, [*seen.timeline.days], seen.waiting, seen.newest)
    return FeaturesManifest(
        schema=replace(shards.schema, segment_values=segments),
        rows={name: rows[name] for name in SPLITS},
        clicks={name: clicks[name] for name in SPLITS},
        splits={name: rules[name] for name in SPLITS},
        window=RowCounts(rows[_WINDOW], clicks[_WINDOW]),
        trained_on=learn(spec.manifests, parent.learnt if parent else RowRule({}), rules[_WINDOW]),
        sampling=sampling,
        tables=fitted.tables,
        warm_start=warm_start,
        encoder_checksum=checksums[0],
        content=fingerprint([*content, recipe.data.logged_negatives, *later]),
        first_values=fitted.first_values,
        times=times,
        base_rates=rates,
        mean_weight=mean_weight,
    )


def _check_some_are_left(spec: Spec, rows: dict[str, int], parent: Parent | None) -> None:
    """Say why a held-out split is empty, where its size is not the reason."""
    config = spec.recipe.data
    for name in (name for name in SPLITS[1:] if not rows[name]):
        if parent and rules_of_run(spec.manifests, config)[name].within(parent.learnt).ranges:
            raise UserError(
                f"The checkpoint to start from has already learnt all of this run's {_NAMES[name]} "
                "rows, so they cannot measure it. To repeat a past night, give its --as-of, or "
                "name an earlier version in train.warm_start."
            )
        if config.time and config.as_of and getattr(config, f"{name}_paths"):
            raise UserError(
                f"No row of data.{name}_paths is earlier than {config.as_of}. Give a later "
                f"--as-of, or take the {_NAMES[name]} rows from data.paths."
            )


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
            events.note("metrics", f"{problem}, so it will have no AUC.")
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
        write_checksum(location, digest := storage.digest(path))
        return digest
