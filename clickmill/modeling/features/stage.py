"""The features stage: split the rows, fit the encoder, and find base rates and segment values."""

import tempfile
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import safetensors.numpy

from clickmill import storage
from clickmill.config.data import DataConfig
from clickmill.core.errors import NothingNew, UserError
from clickmill.core.events import Events
from clickmill.core.hashing import fingerprint
from clickmill.data.shards.days import RunDays
from clickmill.data.shards.learnt import learn
from clickmill.data.shards.row_sets import COUNTS_FILE, SAMPLED, Counted, Selection, count_rows
from clickmill.data.shards.splits import SPLITS, all_rows, split_new_rows, split_rules
from clickmill.formats.manifests import FeaturesManifest, RowCounts, RowTimes
from clickmill.modeling.features import ENCODER_FILE, NEW_ROWS_FILE
from clickmill.modeling.features.fitting import fit_encoder
from clickmill.modeling.features.own_histories import has_changing_history
from clickmill.modeling.features.parent import Parent, find_parent
from clickmill.schema.columns import Column
from clickmill.schema.rows import Rows
from clickmill.schema.rules import RowRule
from clickmill.scorer.spelling import usual_spelling
from clickmill.storage.store import Spec

#: All training rows, also those that a warm start skips. The encoder is fitted on them.
_WINDOW = "window"
_NAMES = {_WINDOW: "training", "val": "validation", "test": "test"}
_SAMPLE_ROWS = 2**20
#: A segment is one of a column's commonest values, with at least this share and these rows.
_MOST_SEGMENTS, _LEAST_SHARE, _FEWEST_ROWS = 20, 0.005, 100
_NO_VALUE = "(missing)"


def run(spec: Spec, events: Events) -> FeaturesManifest:
    """Write the encoder, and how many rows of each split every block holds."""
    recipe, days = spec.recipe, RunDays.of(spec.manifests, spec.recipe.data)
    parent = find_parent(spec, days, events)
    rules = split_rules(days, recipe.data)
    learnt = parent.learnt if parent and recipe.catches_up else None
    if learnt and (other := split_new_rows(days, recipe.data, rules, learnt)):
        events.info("Validation and test each get at most a quarter of the rows that are new.")
        rules = other
    rules[_WINDOW] = rules["train"]
    if parent:
        rules |= {name: rules[name].without(parent.learnt) for name in SPLITS[1:]}
        if recipe.train.only_new_rows and parent.index.progress["whole_epoch"]:
            rules["train"] = rules["train"].without(parent.learnt)
        elif recipe.train.only_new_rows:
            note = "The checkpoint to start from did not finish an epoch, so no row is skipped."
            events.note("warm start", note)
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

    sets = count_rows(shards, selections, events)
    window = sets[_WINDOW]
    if parent and not sets[SAMPLED].rows:
        raise NothingNew("The checkpoint to start from has already learnt every training row.")
    if not catching_up:
        _explain_empty_splits(days, recipe.data, sets, parent)
        _check_classes({title: sets[name] for name, title in _NAMES.items()}, events)
    rates, mean_weight = _base_rates(window, recipe.data, events)
    if parent and catching_up:
        segments, histories = parent.schema.segment_values, parent.schema.other_histories
    else:
        _check_weights(sets["val"])
        segments = _segment_values([sets["val"], sets["test"]], events)
        timed = any(join.time for join in recipe.data.joins)
        histories = timed or any(has_changing_history(sets[name]) for name in SPLITS[1:])
    fitted = fit_encoder(spec, window, sets["train"], parent, events)

    counts = {name: sets[name].counts.astype(np.int32) for name in (*SPLITS, SAMPLED)}
    outputs = {ENCODER_FILE: fitted.tensors, COUNTS_FILE: counts, NEW_ROWS_FILE: fitted.new_indices}
    checksums = [_save(tensors, spec.path(name)) for name, tensors in outputs.items()]
    splits = {name: rules[name].to_json() for name in SPLITS}
    warm_start = parent.index.checksum if parent else None
    content: list[Any] = [[file.digest for file in files], splits, sampling, checksums, warm_start]
    schema = shards.schema
    content += [recipe.data.logged_negatives, *schema.keep_last, *schema.labels[1:]]
    if schema.weight:
        content.append(schema.weight.stored)
    if schema.joined or schema.past or recipe.data.where:
        content += [[s.content, s.role, s.role == "join" and s.day] for s in spec.sources]
    spans = {name: span for name in SPLITS if (span := sets[name].times)}
    newest = days.newest
    times = None if newest is None else RowTimes(spans, days.data.dates, days.waiting, newest)
    return FeaturesManifest(
        schema=replace(schema, segment_values=segments, other_histories=histories),
        rows={name: sets[name].rows for name in SPLITS},
        clicks={name: sets[name].clicks for name in SPLITS},
        splits={name: rules[name] for name in SPLITS},
        window=RowCounts(window.rows, window.clicks),
        trained_on=learn(spec.manifests, parent.learnt if parent else RowRule({}), rules[_WINDOW]),
        sampling=sampling,
        tables=fitted.tables,
        warm_start=warm_start,
        encoder_checksum=checksums[0],
        content=fingerprint(content),
        first_values=fitted.first_values,
        times=times,
        base_rates=rates,
        mean_weight=mean_weight,
    )


def _explain_empty_splits(
    days: RunDays, config: DataConfig, sets: dict[str, Counted], parent: Parent | None
) -> None:
    """Raise if a warm start or ``data.as_of`` has left a held-out split empty."""
    for name in (name for name in SPLITS[1:] if not sets[name].rows):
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


def _check_classes(splits: dict[str, Counted], events: Events) -> None:
    """Raise unless training and validation each have both clicks and other rows."""
    total_rows = sum(split.rows for split in splits.values())
    total_clicks = sum(split.clicks for split in splits.values())
    if total_clicks in (0, total_rows):
        kind = "clicks" if total_clicks == 0 else "rows without a click"
        raise UserError(
            f"There are no {kind} in the data's {total_rows:,} rows, so there is nothing to learn. "
            "Check that the label column holds real labels."
        )
    for title, split in splits.items():
        if 0 < split.clicks < split.rows:
            continue
        problem = f"The {title} split has {split.rows:,} rows with {split.clicks:,} clicks"
        if title != "test" or not split.rows:
            raise UserError(
                f"{problem}, and needs both clicks and other rows. Give more data, or change "
                "data.val_fraction and data.test_fraction."
            )
        events.note("metrics", f"{problem}, so it will have no AUC.")


def _save(tensors: dict[str, np.ndarray], location: str) -> str:
    """Save tensors and return their checksum. Without a file, memory would hold them thrice."""
    with storage.explain_full_disk(tempfile.gettempdir()), tempfile.TemporaryDirectory() as folder:
        safetensors.numpy.save_file(tensors, path := f"{folder}/tensors")
        storage.copy(path, location)
        storage.write_checksum(location, digest := storage.digest(path))
        return digest


def _base_rates(train: Counted, config: DataConfig, events: Events) -> tuple[list[float], float]:
    """Estimate each label's rate before any downsampling, and the rows' mean weight."""
    schema = train.shards.schema
    if not schema.weight and len(schema.labels) == 1:
        return [], 1.0
    rows = _sample(train)
    weights, rates = rows.weights(schema, 1 / config.logged_negatives), []
    for name, labels in rows.by_label(schema).items():
        ones, zeros = (float(weights[labels == value].sum()) for value in (1, 0))
        if ones and zeros:
            rates.append(ones / (ones + zeros))
            continue
        problem = f"The label {name} is never {int(not ones)} in {len(rows):,} training rows"
        if schema.weight:
            problem += f" that have a weight in {schema.weight.name}"
        if name == schema.label or len(rows) == train.rows:
            remedy = "Check the data, or the recipe."
            raise UserError(f"{problem}, so there is nothing to learn. {remedy}")
        events.note("metrics", f"{problem}, which are a sample of {train.rows:,}.")
        rates.append(0.5 / len(rows) if zeros else 1 - 0.5 / len(rows))
    mean = rows.extras[schema.weight.stored].mean(dtype=np.float64) if schema.weight else 1
    return rates, float(mean)


def _check_weights(val: Counted) -> None:
    """Raise unless both classes have weight in validation, as the AUC needs them."""
    if weight := val.shards.schema.weight:
        rows = _sample(val)
        if len({*rows.labels[rows.extras[weight.stored] > 0].tolist()}) < 2:
            raise UserError(
                f"The validation rows need both clicks and other rows with a {weight.name} above "
                "0. Check that column, or give more data."
            )


def _segment_values(splits: list[Counted], events: Events) -> dict[str, dict[str, int]]:
    """By segment column, the name and id of each value that is frequent in these rows."""
    if not (columns := splits[0].shards.schema.segments):
        return {}
    rows, found = Rows.concatenate([*map(_sample, splits)]), {}
    for column in columns:
        ids, counts = np.unique(rows.extras[column.stored], return_counts=True)
        order = np.argsort(-counts, kind="stable")[:_MOST_SEGMENTS]
        frequent = ids[order[counts[order] >= max(_FEWEST_ROWS, _LEAST_SHARE * len(rows))]]
        if not len(frequent):
            events.note(
                "metrics",
                f"No value of the segment column {column.name} has {_FEWEST_ROWS} held-out rows "
                f"and {_LEAST_SHARE:.1%} of them, so it gets no metrics. Is it a data.group?",
            )
        found[column.name] = _named(splits, column, frequent.tolist())
    return found


def _sample(rows: Counted) -> Rows:
    return Rows.concatenate([*rows.without_features().sample(_SAMPLE_ROWS).batches(2**15)])


def _named(splits: list[Counted], column: Column, wanted: list[int]) -> dict[str, int]:
    """The wanted ids, each under the text that it was made from."""
    shards, names = splits[0].shards, {-1: _NO_VALUE}
    blocks = np.flatnonzero(sum(split.sample(_SAMPLE_ROWS).counts for split in splits))
    for block in blocks.tolist():
        if names.keys() >= {*wanted}:
            break
        batch = shards.read(block)
        ids = batch[column.stored].fill_null(-1).to_numpy()
        for each in {*wanted} & {*ids.tolist()} - names.keys():
            text = batch[column.stored_text][int(np.argmax(ids == each))].as_py().strip()
            names[each] = usual_spelling(pa.array([text], pa.large_string()))[0][0].as_py()
    return {names[each]: each for each in wanted}
