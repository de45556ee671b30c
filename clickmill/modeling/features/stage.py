"""The features stage: split the rows, and fit the encoder on the training ones."""

import tempfile
from dataclasses import replace
from typing import Any

import numpy as np
import safetensors.numpy

from clickmill import storage
from clickmill.config.data import DataConfig
from clickmill.core.errors import NothingNew, UserError
from clickmill.core.events import Events
from clickmill.core.hashing import fingerprint
from clickmill.data.shards.days import RunDays
from clickmill.data.shards.learnt import learn
from clickmill.data.shards.row_sets import COUNTS_FILE, SAMPLED, RowSet, Selection, count_rows
from clickmill.data.shards.splits import SPLITS, all_rows, split_new_rows, split_rules
from clickmill.formats.manifests import FeaturesManifest, RowCounts
from clickmill.modeling.features import ENCODER_FILE, NEW_ROWS_FILE
from clickmill.modeling.features.fitting import fit_encoder
from clickmill.modeling.features.outcomes import base_rates, check_weights, segment_values
from clickmill.modeling.features.parent import Parent, after_warm_start, find_parent
from clickmill.schema.rules import RowRule
from clickmill.storage.checksums import write_checksum
from clickmill.storage.spec import Spec

#: All training rows, also those that a warm start skips. The encoder is fitted on them.
_WINDOW = "window"
_NAMES = {_WINDOW: "training", "val": "validation", "test": "test"}


def run(spec: Spec, events: Events) -> FeaturesManifest:
    """Write the encoder, and how many rows of each split every block holds."""
    recipe, days = spec.recipe, RunDays.of(spec.manifests, spec.recipe.data)
    parent = find_parent(spec, days, events)
    rules = split_rules(days, recipe.data)
    if (
        parent
        and recipe.catches_up
        and (other := split_new_rows(days, recipe.data, rules, parent.learnt))
    ):
        events.info("Validation and test each get at most a quarter of the rows that are new.")
        rules = other
    rules[_WINDOW] = rules["train"]
    if parent:
        rules |= after_warm_start(rules, parent, recipe.train.only_new_rows, events)
    return _fit(spec, days, rules, parent, events)


def run_held_out(spec: Spec, events: Events) -> FeaturesManifest:
    """The features stage of a catch-up, which trains on the rows that were held out."""
    days = RunDays.of(spec.manifests, spec.recipe.data)
    parent = find_parent(spec, days, events)
    assert parent is not None, "it is this run's own checkpoint"
    every = all_rows(days, spec.recipe.data)
    rules = dict.fromkeys(SPLITS, RowRule({})) | {_WINDOW: every}
    rules["train"] = every.without(parent.learnt)
    return _fit(spec, days, rules, parent, events)


def _fit(
    spec: Spec, days: RunDays, rules: dict[str, RowRule], parent: Parent | None, events: Events
) -> FeaturesManifest:
    """Count the rows of each rule, check the splits, then fit and save the encoder."""
    recipe, files, shards = spec.recipe, spec.manifests.preprocess.files, days.data.shards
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
        _explain_empty_splits(days, recipe.data, rows, parent)
        _check_classes(rows, clicks, events)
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
    content: list[Any] = [[file.digest for file in files], splits, sampling, checksums, warm_start]
    schema = shards.schema
    content += [recipe.data.logged_negatives, *schema.keep_last, *schema.labels[1:]]
    if schema.weight:
        content.append(schema.weight.stored)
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
        content=fingerprint(content),
        first_values=fitted.first_values,
        times=days.row_times({name: span for name in SPLITS if (span := counted[name].times)}),
        base_rates=rates,
        mean_weight=mean_weight,
    )


def _explain_empty_splits(
    days: RunDays, config: DataConfig, rows: dict[str, int], parent: Parent | None
) -> None:
    """Raise if a warm start or ``data.as_of`` has left a held-out split empty."""
    for name in (name for name in SPLITS[1:] if not rows[name]):
        if parent and split_rules(days, config)[name].within(parent.learnt).ranges:
            raise UserError(
                f"The checkpoint to start from has already learnt all of this run's {_NAMES[name]} "
                "rows, so they cannot measure it. To repeat a past night, give its --as-of, or "
                "name an earlier version in train.warm_start."
            )
        if name in days.held_out and not days.held_out[name].rows:
            raise UserError(
                f"No row of data.{name}_paths is earlier than {config.as_of}. Give a later "
                f"--as-of, or take the {_NAMES[name]} rows from data.paths."
            )


def _check_classes(rows: dict[str, int], clicks: dict[str, int], events: Events) -> None:
    """Raise unless training and validation each have both clicks and other rows."""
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
    """Save tensors and return their checksum. Without a file, memory would hold them thrice."""
    with storage.explain_full_disk(tempfile.gettempdir()), tempfile.TemporaryDirectory() as folder:
        safetensors.numpy.save_file(tensors, path := f"{folder}/tensors")
        storage.copy(path, location)
        write_checksum(location, digest := storage.digest(path))
        return digest
