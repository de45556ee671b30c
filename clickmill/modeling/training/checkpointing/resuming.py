"""Which checkpoints belong to a training, so that it can resume from them. This needs no torch."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from clickmill import storage
from clickmill.config.section import changed_settings
from clickmill.core.errors import ClickmillError, DamagedError, UserError
from clickmill.core.hashing import fingerprint
from clickmill.modeling.checkpoints.index import (
    INDEX_FILE,
    NOT_LEARNT,
    TRAINING_VERSION,
    Index,
    read_index,
    warm_start_checksum,
)
from clickmill.modeling.features import ENCODER_FILE
from clickmill.storage.event_log import copy_events
from clickmill.storage.store import Spec, Store


def checkpoint_name(step: int) -> str:
    """The folder of a step's checkpoint, relative to the attempt's folder."""
    return f"checkpoints/step-{step}"


def stored_steps(attempt: str) -> list[int]:
    """The steps that have a checkpoint folder in an attempt, complete or not, newest first."""
    names = storage.names(storage.join(attempt, "checkpoints"))
    found = (re.fullmatch(r"step-(\d+)", name) for name in names)
    return sorted((int(match[1]) for match in found if match), reverse=True)


def checkpoint_template(spec: Spec) -> Index:
    """The part of the index that all checkpoints of this training have in common."""
    recipe, features = spec.recipe, spec.manifests.features
    settings = {name: getattr(recipe, name).keyed() for name in ("data", "features", "model")}
    # How the result is stored does not change what is learnt on the way.
    settings["train"] = recipe.train.keyed() | {"compact_checkpoint": False}
    settings["seed"] = recipe.seed
    learnt = [each for each in spec.sources if each.digest in features.trained_on.ranges]
    parent = features.warm_start and recipe.train.warm_start
    inherited = read_index(parent).sources if parent else {}
    return Index(
        training=_training_hash(spec, settings),
        recipe=settings,
        schema=features.schema.to_json(),
        tables=features.tables,
        trained_on=features.trained_on.to_json(),
        sources=inherited | {each.path: each.digest for each in learnt},
        progress={},
        files={ENCODER_FILE: features.encoder_checksum},
        chunks=(),
    )


def _training_hash(spec: Spec, recipe: Mapping[str, Any]) -> str:
    """``Index.training`` for the spec's rows, encoder and warm start, under a stored recipe."""
    settings = [recipe["seed"], recipe["model"], recipe["train"], warm_start_checksum(spec.recipe)]
    return fingerprint([TRAINING_VERSION, spec.manifests.features.content, settings])


def resume_differences(spec: Spec, stored: Index, template: Index) -> list[str]:
    """Why the spec's training cannot resume from a checkpoint. Empty if it can."""
    stored_inputs, inputs = stored.input_settings, template.input_settings
    found = changed_settings(stored_inputs, inputs)
    learning = [] if stored.recipe["seed"] == template.recipe["seed"] else ["seed"]
    learning += stored.differences(template, "model", "train")
    # The data is hashed under the checkpoint's own recipe, which lacks any setting added since.
    if not learning and stored.training == _training_hash(spec, stored.recipe):
        return found
    others = stored.differences(template, "data", "features")
    found += [key for key in others if key not in (*stored_inputs, *inputs, *NOT_LEARNT)]
    return found + learning or ["the data, or the weights it started from"]


def adopt_stopped_training(spec: Spec) -> None:
    """Copy into a new attempt the checkpoints and events of the same training, if one stopped.

    The stopped attempt lies under another key: an upgrade changes the keys, and so does a setting
    that leaves the weights alone.
    """
    others = {*Store(spec.store).unfinished("train")} - {spec.folder}
    if not (found := [each for attempt in sorted(others) if (each := _newest(spec, attempt))]):
        return
    _, attempt = max(found)
    # The training may still be running, and prune these. An index goes last, so that a partial
    # copy is no checkpoint.
    for name in map(checkpoint_name, stored_steps(attempt)):
        with suppress(UserError, DamagedError, FileNotFoundError):
            for file in (*read_index(storage.join(attempt, name)).checksums, INDEX_FILE):
                storage.copy(storage.join(attempt, name, file), spec.path(name, file))
    copy_events(attempt, spec.folder)


def _newest(spec: Spec, attempt: str) -> tuple[int, str] | None:
    """The step of an attempt's newest checkpoint of this training, and the attempt."""
    with suppress(OSError):  # It may be another user's.
        for step in stored_steps(attempt):
            with suppress(ClickmillError):  # It is incomplete or damaged.
                index = read_index(storage.join(attempt, checkpoint_name(step)))
                if resume_differences(spec, index, checkpoint_template(spec)):
                    return None
                return step, attempt
    return None
