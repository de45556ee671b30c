"""The parent checkpoint of a warm start: whether it can be used, and which rows it has learnt."""

import json
import os
from dataclasses import dataclass, replace

import numpy as np
import safetensors.numpy

from clickmill import storage
from clickmill.config.data import DataConfig
from clickmill.config.file_form import label_meaning
from clickmill.config.recipe import Recipe
from clickmill.config.section import changed_settings
from clickmill.core.errors import UserError
from clickmill.core.events import Events
from clickmill.data.files.partitions import date_of
from clickmill.data.shards.days import RunDays, now_of
from clickmill.data.shards.learnt import Recalled, aligned, recall, refiltered
from clickmill.data.shards.splits import SPLITS, split_rules
from clickmill.formats.manifests import Sources
from clickmill.modeling.checkpoints.index import (
    Index,
    corrected_files,
    read_index,
    rewritten_files,
)
from clickmill.modeling.features import ENCODER_FILE
from clickmill.schema.columns import Clock, Schema
from clickmill.schema.derived import Past
from clickmill.schema.rules import RowRule
from clickmill.scorer.time_text import TimeFormat
from clickmill.scorer.times import Trait
from clickmill.storage.store import Manifests, Spec

#: The ``[features]`` settings that a warm start may change, as they only choose columns and ids.
#: Every other setting gives the embedding indices their meaning.
_FREE_SETTINGS = (
    *("min_count", "max_ids", "max_ids_by_column", "drop_stale_ids"),
    *("calendar", "click_rates", "histories"),
)


@dataclass(frozen=True)
class Parent:
    """A checkpoint to start from, with its encoder's tensors."""

    index: Index
    schema: Schema
    tensors: dict[str, np.ndarray]
    #: The rows that it has learnt, including those that this run has in rewritten files.
    learnt: RowRule


def find_parent(spec: Spec, days: RunDays, events: Events) -> Parent | None:
    """The checkpoint that ``train.warm_start`` names, if there is one and it still applies."""
    folder = spec.recipe.train.warm_start
    if folder is None:
        return None
    index, schema = read_index(folder), days.data.shards.schema
    found = _recall(index, spec.manifests, spec.sources, spec.recipe.data)
    if spec.stage != "held_out":  # When catching up, the checkpoint is this run's own.
        name = f"the checkpoint in {folder}"
        if reason := _objection(index, found, days, spec.sources, spec.recipe, name):
            events.note("warm start", f"{reason}, so training starts from scratch.")
            return None
    if found.late_clicks:
        events.note(
            "warm start",
            f"{found.late_clicks:,} rows became clicks after they had been learnt, and are not "
            "learnt again. If that is many, raise data.label_delay_hours.",
        )
    theirs = Schema.from_json(index.schema)
    if refused := _differences(index, theirs, spec.recipe, schema):
        raise UserError(
            f"Cannot warm-start from {folder}: it has another {', '.join(refused)}. Change that "
            "back, or run once without train.warm_start."
        )
    change, model = _column_change(theirs, schema), spec.recipe.model
    layered = [[(f.name, f.slots) for f in s.layout.own_layer_features] for s in (theirs, schema)]
    if layered[0] != layered[1] or (change and model.kind == "custom"):
        events.note(
            "warm start",
            f"The columns have changed ({change or 'in their lengths'}), and nothing says which "
            f"weights of {model.import_path or 'the network'} belong to which, so training starts "
            "from scratch.",
        )
        return None
    if change:
        events.info(f"The columns have changed ({change}). The others keep their weights.")
    if names := redefined(schema, theirs):
        events.info(f"The definition of {', '.join(names)} has changed. Training adapts to it.")
    content = storage.read_checked(storage.join(folder, ENCODER_FILE), index.files[ENCODER_FILE])
    return Parent(index, theirs, safetensors.numpy.load(content), found.rule)


def objection_to(
    index: Index, name: str, manifests: Manifests, sources: Sources, recipe: Recipe
) -> str | None:
    """Why a run on these rows cannot warm-start from the checkpoint, which is called ``name``."""
    found = _recall(index, manifests, sources, recipe.data)
    return _objection(index, found, RunDays.of(manifests, recipe.data), sources, recipe, name)


def _recall(index: Index, manifests: Manifests, sources: Sources, config: DataConfig) -> Recalled:
    """Find the rows that the checkpoint has learnt in this run's files."""
    sources = [source for source in sources if source.role not in ("join", "past")]
    learnt, changed = RowRule.from_json(index.trained_on), corrected_files(index, sources)
    theirs, ours = Schema.from_json(index.schema).clock, config.columns.clock
    if theirs and not (ours and _reads_alike(theirs, ours)):
        if partly := [source.path for source in sources if learnt.goes_by_time(source.digest)]:
            raise UserError(
                f"Cannot warm-start: the checkpoint has learnt {partly[0]} up to a certain time, "
                "under another data.time, time_format or timezone. Change that back, or run once "
                "without train.warm_start."
            )
        learnt = replace(learnt, tallies={})
    rewritten = [source for source in rewritten_files(index, sources) if source.role == "data"]
    if learnt.tallies:
        replaced = {s.digest: index.sources[s.path] for s in sources if s.path in changed}
        return recall(manifests, config, learnt, replaced, {s.digest for s in rewritten})
    unknown = [source.path for source in rewritten if source.digest not in learnt.ranges]
    if unknown and not config.time:
        raise UserError(
            f"Cannot warm-start: the Delta table has rewritten {os.path.dirname(unknown[0])} since "
            "the checkpoint learnt from it, so rows would be learnt twice. Set data.time to the "
            "column of event times, or run once without train.warm_start."
        )
    return Recalled(aligned(learnt, manifests.preprocess.files), (*changed,), mixed=(*unknown,))


def _reads_alike(theirs: Clock, ours: Clock) -> bool:
    """Whether a run's clock gives the checkpoint's rows the times and days that they had."""
    then, now = TimeFormat.of(theirs.format), TimeFormat.of(ours.format)
    all_had_offsets = not then.zone and bool(theirs.traits) and Trait.NO_OFFSET not in theirs.traits
    same_zone = (then.zone == "UTC") == (now.zone == "UTC") or ours.timezone == "UTC"
    return (
        (theirs.column, theirs.timezone) == (ours.column, ours.timezone)
        and (then.pattern, then.unit) == (now.pattern, now.unit)
        and (same_zone or all_had_offsets)
    )


def _objection(
    index: Index, found: Recalled, days: RunDays, sources: Sources, recipe: Recipe, name: str
) -> str | None:
    config = recipe.data
    if found.corrected:
        return f"{found.corrected[0]} has been corrected since {name} learnt from it"
    if found.relabelled:
        return f"The labels of {found.relabelled[0]} have changed since {name} learnt them"
    other_filter = index.recipe.get("data", {}).get("where", {}) != config.where
    if other_filter and refiltered(
        RowRule.from_json(index.trained_on), [*days.data.files.values()]
    ):
        return f"data.where keeps other rows than when {name} learnt them"
    if found.mixed:
        return f"In {found.mixed[0]}, the rows that {name} has learnt cannot be told from new ones"
    if config.as_of and _knows_the_future(index, found.rule, sources, config):
        return f"The rows from {config.as_of} on are unseen, and {name} has learnt some of them"
    rules = split_rules(days, config)
    held_out = [rules[split] for split in SPLITS[1:] if split not in days.held_out]
    if not held_out or any(rule.without(found.rule).ranges for rule in held_out):
        return None
    skips = recipe.train.only_new_rows and index.progress["whole_epoch"]
    if skips and not rules["train"].without(found.rule).ranges:
        return None  # The run will end with `NothingNew`.
    return f"The newest rows are needed for validation, and {name} has already learnt them"


def _knows_the_future(index: Index, learnt: RowRule, sources: Sources, config: DataConfig) -> bool:
    """Whether the checkpoint has learnt rows from ``data.as_of`` or later."""
    if learnt.tallies:
        return any(tally.last >= now_of(config) for tally in learnt.tallies.values())
    # The checkpoint has only paths, where a date above the table's root could pass for a file's.
    if config.time or any(date_of(s.path) != s.date for s in sources if s.role == "data"):
        return False
    today = f"{config.as_of_time:%Y-%m-%d}"
    return any((date_of(path) or "") >= today for path in index.sources)


def shared_features(ours: Schema, theirs: Schema) -> set[str]:
    """The features that both schemas have with the same role. Histories must list one column."""
    roles = {(column.name, column.role) for column in theirs.columns}
    shared = {c.name for c in ours.columns if (c.name, c.role) in roles} & {*ours.features}
    listed = [{h.name: h.of for h in (each.past or Past()).histories} for each in (ours, theirs)]
    return shared - {name for name, of in listed[0].items() if listed[1].get(name, of) != of}


def redefined(ours: Schema, theirs: Schema) -> list[str]:
    """The shared features that one of the schemas derives, and the other does not derive alike."""
    definitions, shared = [*map(_definitions, (ours, theirs))], shared_features(ours, theirs)
    differing = (n for n in ours.features if definitions[0].get(n) != definitions[1].get(n))
    return [name for name in differing if name in shared]


def _definitions(schema: Schema) -> dict[str, object]:
    """By derived feature, all that its values depend on, besides the log."""
    if not (schema.past and schema.clock):
        return {}
    past, nights = schema.past, (schema.past.delay_hours, schema.clock.timezone)
    found: dict[str, object] = {n: "fresh" if n in past.fresh else nights for n in past.dense}
    return found | {each.name: each if each.fresh else (each, nights) for each in past.histories}


def has_other_calendar(ours: Schema, theirs: Schema) -> bool:
    """Whether the schemas share a calendar feature but differ in their time zones."""
    zones = {clock.timezone for clock in (ours.clock, theirs.clock) if clock}
    return len(zones) > 1 and bool(ours.calendar.keys() & theirs.calendar.keys())


def _differences(index: Index, theirs: Schema, recipe: Recipe, ours: Schema) -> list[str]:
    """The settings that a warm start cannot change, and that have changed."""
    shared = shared_features(ours, theirs)
    stored = recipe.features.with_defaults(index.recipe["features"])
    wanted = recipe.features.keyed()
    for settings in (stored, wanted):
        for key in ("hash_rows_by_column", "pooling"):
            settings[key] = {n: v for n, v in settings[key].items() if n in shared and v != "sum"}
        # A list that is added or dropped has no rows of its own in the table that it shares.
        tables = settings["shared_tables"].items()
        settings["shared_tables"] = {name: owner for name, owner in tables if name in shared}
    changed = changed_settings(stored, wanted)
    found = [f"features.{key}" for key in changed if key not in _FREE_SETTINGS]
    if recipe.features.multi_hot_sizes and [*theirs.slots] != [*ours.slots]:
        found.append("set of columns for features.multi_hot_sizes")
    # With Criteo's columns, the schema calls the label "label" whichever column it is read from.
    data = index.recipe.get("data", {})
    if (label := data.get("label", theirs.label)) != recipe.data.label:
        found.append(f"data.label ({label})")
    if label_meaning(positive := data.get("positive")) != label_meaning(recipe.data.positive):
        shown = "not set" if positive is None else json.dumps(positive, ensure_ascii=False)
        found.append(f"data.positive ({shown})")
    if has_other_calendar(ours, theirs):
        found.append("data.timezone for features.calendar")
    if theirs.id_rule != ours.id_rule:
        found.append(f"data.id_rule ({theirs.id_rule})")
    return found


def _column_change(theirs: Schema, ours: Schema) -> str:
    """A phrase that says how the features have changed. Empty if they have not."""
    shared = shared_features(ours, theirs)
    parts = [
        f"{verb} {', '.join(names)}"
        for verb, schema in (("added", ours), ("dropped", theirs))
        if (names := [name for name in schema.features if name not in shared])
    ]
    return "; ".join(parts) or ("in their order" if theirs.features != ours.features else "")
