"""The checkpoint that a warm start builds on: whether it applies, and which rows it leaves."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import accumulate

import numpy as np
import safetensors.numpy
import xxhash

from clickmill import storage
from clickmill.config.data import DataConfig, label_meaning
from clickmill.config.recipe import Recipe
from clickmill.config.section import changed_settings
from clickmill.core.errors import DamagedError, NothingNew, UserError
from clickmill.core.events import Events
from clickmill.data.files.partitions import date_of
from clickmill.data.shards.learnt import Recalled, recall
from clickmill.data.shards.splits import SPLITS, divide, rows_in, rules_of_run
from clickmill.data.shards.timeline import now_of
from clickmill.formats.manifests import Source
from clickmill.modeling.checkpoints.index import Index, corrected_files, read_index
from clickmill.modeling.features import ENCODER_FILE
from clickmill.schema.columns import Schema
from clickmill.schema.rules import RowRule
from clickmill.storage.spec import Spec
from clickmill.storage.store import Manifests

#: These only choose the columns and the ids. Any other gives embedding indices their meaning.
_FREE_SETTINGS = ("min_count", "max_ids", "max_ids_by_column", "drop_stale_ids", "calendar")


@dataclass(frozen=True)
class Parent:
    """A checkpoint to start from, with its encoder's tensors."""

    index: Index
    tensors: dict[str, np.ndarray]
    #: The rows that it has learnt, also where this run has them in other files.
    learnt: RowRule

    @cached_property
    def schema(self) -> Schema:
        return Schema.from_json(self.index.schema)


def find_parent(spec: Spec, schema: Schema, events: Events) -> Parent | None:
    """The checkpoint that ``train.warm_start`` names, if there is one and it still applies."""
    folder = spec.recipe.train.warm_start
    if folder is None:
        return None
    index = read_index(folder)
    run = spec.manifests, spec.sources
    found = _recall(index, *run, spec.recipe.data)
    # When catching up, the checkpoint is this run's own.
    name, own = f"the checkpoint in {folder}", spec.stage == "held_out"
    if not own and (reason := _objection(index, found, *run, spec.recipe, name)):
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
    if change := _column_change(theirs, schema):
        if spec.recipe.model.kind == "custom":
            events.note(
                "warm start",
                f"The columns have changed ({change}), and nothing says which weights of "
                f"{spec.recipe.model.import_path} belong to which, so training starts from "
                "scratch.",
            )
            return None
        events.info(f"The columns have changed ({change}). The others keep their weights.")
    location = storage.join(folder, ENCODER_FILE)
    content = storage.read_bytes(location) if storage.exists(location) else b""
    if xxhash.xxh3_128_hexdigest(content) != index.files[ENCODER_FILE]:
        raise DamagedError(f"{location} is missing, or does not match its checksum.", location)
    return Parent(index, safetensors.numpy.load(content), found.rule)


def objection_to(
    index: Index, name: str, manifests: Manifests, sources: Sequence[Source], recipe: Recipe
) -> str | None:
    """Why a run on these rows must go back beyond the checkpoint that is called ``name``."""
    found = _recall(index, manifests, sources, recipe.data)
    return _objection(index, found, manifests, sources, recipe, name)


def _recall(
    index: Index, manifests: Manifests, sources: Sequence[Source], config: DataConfig
) -> Recalled:
    learnt, changed = RowRule.from_json(index.trained_on), corrected_files(index, sources)
    theirs, ours = Schema.from_json(index.schema).clock, config.columns.clock
    if theirs and replace(theirs, calendar=()) != ours:
        if partly := [source.path for source in sources if learnt.goes_by_time(source.digest)]:
            raise UserError(
                f"Cannot warm-start: the checkpoint has learnt {partly[0]} up to a certain time, "
                "under another data.time, time_format or timezone. Change that back, or run once "
                "without train.warm_start."
            )
        learnt = replace(learnt, tallies={})
    if not learnt.tallies:
        return Recalled(learnt, (*changed,))
    digests = {source.path: source.digest for source in sources}
    return recall(manifests, config, learnt, {digests[p]: index.sources[p] for p in changed})


def _objection(
    index: Index,
    found: Recalled,
    manifests: Manifests,
    sources: Sequence[Source],
    recipe: Recipe,
    name: str,
) -> str | None:
    config = recipe.data
    if found.corrected:
        return f"{found.corrected[0]} has been corrected since {name} learnt from it"
    if config.as_of and _knows_the_future(index, found.rule, sources, config):
        return f"The rows from {config.as_of} on are unseen, and {name} has learnt some of them"
    rules = rules_of_run(manifests, config)
    held_out = [rules[split] for split in SPLITS[1:] if not getattr(config, f"{split}_paths")]
    if not held_out or any(rule.without(found.rule).ranges for rule in held_out):
        return None
    skips = recipe.train.only_new_rows and index.progress["whole_epoch"]
    if skips and not rules["train"].without(found.rule).ranges:
        return None  # The run ends as one that has nothing new.
    return f"The newest rows are needed for validation, and {name} has already learnt them"


def _knows_the_future(
    index: Index, learnt: RowRule, sources: Sequence[Source], config: DataConfig
) -> bool:
    if learnt.tallies:
        return any(tally.last >= now_of(config) for tally in learnt.tallies.values())
    # The checkpoint has only paths, and a date above the table's root would pass for theirs.
    if config.time or any(date_of(s.path) != s.date for s in sources if s.role == "data"):
        return False
    today = f"{config.as_of_time:%Y-%m-%d}"
    return any((date_of(path) or "") >= today for path in index.sources)


def shared_features(ours: Schema, theirs: Schema) -> set[str]:
    """The features that both have. One that has changed its kind is another feature."""
    roles = {(column.name, column.role) for column in theirs.columns}
    return {c.name for c in ours.columns if (c.name, c.role) in roles} & {*ours.features}


def has_other_calendar(ours: Schema, theirs: Schema) -> bool:
    """Whether a calendar feature that both have goes by another time zone."""
    zones = {clock.timezone for clock in (ours.clock, theirs.clock) if clock}
    return len(zones) > 1 and bool(ours.calendar.keys() & theirs.calendar.keys())


def _differences(index: Index, theirs: Schema, recipe: Recipe, ours: Schema) -> list[str]:
    """The settings that a warm start cannot change, and that have changed."""
    shared = shared_features(ours, theirs)
    stored, wanted = (
        recipe.features.with_defaults(index.recipe["features"]),
        recipe.features.keyed(),
    )
    for settings in (stored, wanted):
        for key in ("hash_rows_by_column", "pooling"):
            own = settings[key].items()
            settings[key] = {
                name: value for name, value in own if name in shared and value != "sum"
            }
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
    if only_new_rows and not parent.index.progress["whole_epoch"]:
        events.note(
            "warm start",
            "The checkpoint to start from did not finish an epoch, so no row is skipped.",
        )
        only_new_rows = False
    changed = SPLITS if only_new_rows else SPLITS[1:]
    return {name: rules[name].without(parent.learnt) for name in changed}


def split_new_rows(
    manifests: Manifests, config: DataConfig, rules: dict[str, RowRule], parent: Parent
) -> dict[str, RowRule] | None:
    """Other splits, where the usual ones would leave too few of the new rows for training.

    A parent that caught up has learnt all but the newest day, which those hold out entirely. So
    validation and test each get at most a quarter of the rows that it has not learnt.
    """
    if config.split == "random":
        return None
    every = all_rows(manifests, config)
    new = every.without(parent.learnt)
    rows = rows_in(manifests, new)
    held_out = {name: rules[name] for name in SPLITS[1:] if not getattr(config, f"{name}_paths")}
    wanted = {name: rows_in(manifests, rule) for name, rule in held_out.items()}
    if max(wanted.values()) <= rows // 4 or not rows:
        return None
    sizes = [min(count, rows // 4) for count in wanted.values()]
    parts = divide(manifests, new, [*accumulate(sizes, initial=rows - sum(sizes))])
    if not all(rows_in(manifests, part) for part in (*parts, reduce(RowRule.without, parts, new))):
        raise NothingNew(
            f"The {rows:,} new rows are too few, or have too few distinct times, to hold some of "
            "them out. They wait for more."
        )
    train = reduce(RowRule.without, parts, every)
    return rules | {"train": train} | dict(zip(held_out, parts, strict=True))


def all_rows(manifests: Manifests, config: DataConfig) -> RowRule:
    """The rows of the three splits together, but for files that are a split of their own."""
    unlimited = config.model_copy(update={"max_val_rows": None, "max_test_rows": None})
    rules = rules_of_run(manifests, unlimited)
    if config.split == "random":
        return replace(rules["train"], hashes=(0.0, 1.0))
    shared = [rules[name] for name in SPLITS[1:] if not getattr(config, f"{name}_paths")]
    return reduce(RowRule.together_with, shared, rules["train"])
