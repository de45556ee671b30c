"""Loading a training's first state: from a checkpoint to resume, a warm start, or fresh weights."""

from dataclasses import replace
from functools import partial

import safetensors.torch
import torch
from torch import Tensor

from clickmill import storage
from clickmill.core.errors import DamagedError, UserError
from clickmill.core.events import Events
from clickmill.modeling.checkpoints.index import Index, is_checkpoint
from clickmill.modeling.checkpoints.tensors import Checkpoint, read_tensors
from clickmill.modeling.features import NEW_ROWS_FILE
from clickmill.modeling.features.parent import shared_features
from clickmill.modeling.networks.custom import is_copied
from clickmill.modeling.networks.resizing import Relabelling, Resizing
from clickmill.modeling.training.checkpointing import resuming
from clickmill.modeling.training.checkpointing.saving import Progress, discard
from clickmill.modeling.training.learner import Learner
from clickmill.modeling.training.ranks.world import ChunkTasks, World
from clickmill.schema.columns import embedded_features
from clickmill.storage.store import Spec

#: The settings that a warm start may change, as long as the weights keep their names and shapes.
_FREE_IN_WARM_START = ("model.dropout", "model.import_path", "model.source_code", "model.params")
_OPTIMIZERS = ("table_optimizer", "dense_optimizer")


def checkpoint_to_resume(
    spec: Spec, template: Index, world: World, events: Events
) -> Checkpoint | None:
    """The newest undamaged checkpoint of the attempt or of ``train.resume_from``, if there is one.

    A checkpoint or warm start that does not suit the recipe is refused before tables are built.
    """
    given, given_step = spec.recipe.train.resume_from, -1
    if given is not None:
        checkpoint = Checkpoint.open(given)
        _check_resumable(spec, checkpoint, template)
        given_step = checkpoint.index.progress["step"]
    if parent := _warm_checkpoint(spec):
        differences = parent.index.differences(template, "model")
        if keys := [key for key in differences if key not in _FREE_IN_WARM_START]:
            raise UserError(
                f"Cannot warm-start from {parent.folder}: it has another {', '.join(keys)}. "
                "Change that back, or run once without train.warm_start."
            )

    for step in world.gather(resuming.stored_steps(spec.folder))[0]:
        if is_checkpoint(folder := spec.path(resuming.checkpoint_name(step))):
            try:
                checkpoint = _verified(folder, world, events)
            except DamagedError as error:
                message = f"A checkpoint is damaged, so training goes back further: {error}"
                events.note("damage", message)
            else:
                _check_resumable(spec, checkpoint, template)
                if step < given_step:
                    break
                return checkpoint
        world.barrier()
        if world.rank == 0:
            discard(folder)
    return None if given is None else _verified(given, world, events)


def restore(spec: Spec, learner: Learner, resumed: Checkpoint | None, events: Events) -> Progress:
    """Give the learner its first weights. A checkpoint may have been written by other ranks."""
    if resumed:
        return _resume(spec, learner, resumed, events)
    if parent := _warm_checkpoint(spec):
        _warm_start(spec, learner, _verified(parent.folder, learner.world, events), events)
    else:
        learner.initialise_tables(events)
    return Progress()


def _warm_checkpoint(spec: Spec) -> Checkpoint | None:
    """The warm start's checkpoint, unless the features stage found that it does not apply."""
    folder = spec.recipe.train.warm_start
    return Checkpoint.open(folder) if folder and spec.manifests.features.warm_start else None


def _resume(spec: Spec, learner: Learner, checkpoint: Checkpoint, events: Events) -> Progress:
    learner.load(checkpoint, with_state=True, events=events)
    progress = Progress(**checkpoint.index.progress)
    if progress.step >= learner.plan.first_epoch_end:
        learner.rehearsal_sums.clear()
    events.info(f"Resuming from step {progress.step:,}.")
    best = progress.result_step(spec.recipe.train)
    if best != progress.step:
        try:
            _verified(spec.path(resuming.checkpoint_name(best)), learner.world, events)
        except DamagedError:
            events.note(
                "damage",
                f"The best checkpoint so far, of step {best:,}, is absent or damaged, so the "
                "result will be the best of those to come.",
            )
            progress = replace(progress, best_step=None, best_auc=None)
    return progress


def _warm_start(spec: Spec, learner: Learner, parent: Checkpoint, events: Events) -> None:
    stored, wanted = parent.index.settings("train"), spec.recipe.train.keyed()
    with_state = not parent.index.compact and all(stored[key] == wanted[key] for key in _OPTIMIZERS)
    features = spec.manifests.features
    shared = shared_features(features.schema, parent.schema)
    labels = parent.schema.labels[1:], features.schema.labels[1:]
    model = spec.recipe.model
    if model.kind == "custom" and not is_copied(model) and labels[0] != labels[1]:
        raise UserError(
            f"data.other_labels has changed, and nothing says which weights of {model.import_path} "
            "belong to which label. Change it back, or run once without train.warm_start."
        )
    relabel = Relabelling(*labels, is_copied(model))
    learner.load(parent, with_state, events, _resizing(spec, parent, shared), relabel)

    location = storage.join(spec.inputs["features"], NEW_ROWS_FILE)
    new_rows = safetensors.torch.load(storage.read_checked(location))
    for part in learner.table_parts():
        # A new row starts as a copy of the row that its id read before, which changes no score.
        rows: Tensor | slice = slice(None)
        if part.table not in shared:
            source = None
        elif part.table in features.first_values:
            # A missing id has index 1, a missing number index 0, and an empty list reads none.
            source = 1 if part.table in features.schema.sparse else 0
            source = None if part.table in dict(features.schema.multi_hot) else source
        elif part.table in new_rows:
            own, source = new_rows[part.table], 0
            rows = own[(own >= part.rows[0]) & (own < part.rows[1])] - part.first_row
        else:
            continue
        start = replace(part, first_row=source or 0, weight=torch.zeros_like(part.weight[:1]))
        if source is not None:
            parent.fill(start, with_state=False)
        part.weight[rows] = start.weight
        if part.state is not None:
            part.state[rows] = 0
    state = "and optimizer state" if with_state else "(the optimizers start afresh)"
    events.info(f"Starting from the weights {state} of {parent.folder}.")


def _resizing(spec: Spec, parent: Checkpoint, shared: set[str]) -> Resizing | None:
    """How the dense network's inputs change. None if they stay, as a custom model's always do."""
    features, old = spec.manifests.features, parent.schema
    dense, tables = features.schema.dense, embedded_features(features.schema, features.tables)
    embedded = embedded_features(old, parent.index.tables)
    old_tables = [name if name in shared else None for name in embedded]
    missing = [name for name in features.first_values if name in dense]
    same = (old.dense, old_tables) == (dense, tables) and not missing
    if same or spec.recipe.model.kind == "custom":
        return None
    # The features with a layer of their own are unchanged, and their embeddings come last.
    layered = [feature.name for feature in old.layout.own_layer_features]
    embeddings = [*old_tables, *layered], [*tables, *layered]
    owners = spec.recipe.features.table_owners
    sharing = [name for name, owner in owners.items() if name not in shared and owner in shared]
    model, labels = spec.recipe.model, len(old.labels)
    return Resizing(model, old.dense, dense, *embeddings, missing, labels, sharing)


def _verified(folder: str, world: World, events: Events) -> Checkpoint:
    """Check every file, a share on each rank. If one is damaged, all ranks raise."""

    def damage(name: str, checksum: str) -> DamagedError | None:
        try:
            read_tensors(folder, name, checksum)
        except DamagedError as error:
            return error
        return None

    problems: list[DamagedError | None] = []
    try:
        if not is_checkpoint(folder):
            raise DamagedError(f"{folder} has no index.")
        checkpoint = Checkpoint.open(folder)
        mine = [*checkpoint.index.checksums.items()][world.rank :: world.size]
    except DamagedError as error:
        mine, problems = [], [error]
    checks = ChunkTasks(world, [partial(damage, *file) for file in mine])
    problems += checks.wait("verify checkpoint", events)
    for problem in world.gather(next(filter(None, problems), None)):
        if problem:
            raise problem
    return checkpoint


def _check_resumable(spec: Spec, checkpoint: Checkpoint, template: Index) -> None:
    if checkpoint.index.compact:
        raise UserError(
            f"{checkpoint.folder} is a compact checkpoint, which has no optimizer state to resume "
            "from. Give it as train.warm_start instead."
        )
    if keys := resuming.resume_differences(spec, checkpoint.index, template):
        raise UserError(
            f"{checkpoint.folder} is a checkpoint of another recipe: it differs in "
            f"{', '.join(keys)}. Use the recipe and data that it was trained with, or start "
            "without it."
        )
