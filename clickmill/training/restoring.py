"""Where training starts: its own checkpoint, a given one, an earlier model, or fresh weights."""

from dataclasses import replace

import safetensors.torch
import torch

from clickmill import storage
from clickmill.checkpoints.index import Index, is_checkpoint
from clickmill.checkpoints.tensors import Checkpoint, read_tensors
from clickmill.config.section import changed_settings
from clickmill.core.errors import DamagedError, UserError
from clickmill.core.events import Events
from clickmill.features import NEW_ROWS_FILE
from clickmill.storage.spec import Spec
from clickmill.training.learner import Learner
from clickmill.training.saving import Progress, checkpoint_name, discard, stored_steps
from clickmill.training.world import World

#: A model's own code may change, as long as its weights keep their names and shapes.
_KEEP_THE_WEIGHTS = ("model.dropout", "model.import_path", "model.source_code")

_OPTIMIZERS = ("table_optimizer", "dense_optimizer")


def check_starting_points(spec: Spec, template: Index) -> None:
    """Refuse a given checkpoint that does not suit this training, before anything is allocated."""
    config = spec.recipe.train
    if config.resume_from is not None:
        _check_resumable(Checkpoint.open(config.resume_from), template)
    if parent := warm_checkpoint(spec):
        differences = _differences(parent.index, template, "model")
        keys = [key for key in differences if key not in _KEEP_THE_WEIGHTS]
        if keys:
            raise UserError(
                f"Cannot warm-start from {parent.folder}: it has another {', '.join(keys)}. "
                "Change that back, or run once without train.warm_start."
            )


def restore(spec: Spec, learner: Learner, template: Index, events: Events) -> Progress:
    """Load the newest sound checkpoint into the learner, on whatever ranks it was written."""
    config, world = spec.recipe.train, learner.world
    own = [spec.path(checkpoint_name(step)) for step in stored_steps(spec)]
    own = world.gather(own)[0]
    given = -1
    if config.resume_from is not None:
        given = Checkpoint.open(config.resume_from).index.progress["step"]

    for folder in own:
        if is_checkpoint(folder):
            try:
                checkpoint = _verified(folder, world, events)
            except DamagedError as error:
                events.warn(f"A checkpoint is damaged, so training goes back further: {error}")
            else:
                _check_resumable(checkpoint, template)
                if checkpoint.index.progress["step"] < given:
                    break
                return _resume(spec, learner, checkpoint, events)
        world.barrier()
        if world.rank == 0:
            discard(folder)

    if config.resume_from is not None:
        return _resume(spec, learner, _verified(config.resume_from, world, events), events)
    if parent := warm_checkpoint(spec):
        inherit(spec, learner, _verified(parent.folder, world, events), events)
    else:
        learner.initialise_tables()
    return Progress()


def _resume(spec: Spec, learner: Learner, checkpoint: Checkpoint, events: Events) -> Progress:
    learner.load(checkpoint, with_state=True, events=events)
    progress = Progress(**checkpoint.index.progress)
    events.info(f"Resuming from step {progress.step:,}.")
    best = progress.result_step(spec.recipe.train)
    if best != progress.step:
        try:
            _verified(spec.path(checkpoint_name(best)), learner.world, events)
        except DamagedError:
            events.warn(
                f"The best checkpoint so far, of step {best:,}, is absent or damaged, so the "
                "result will be the best of those to come."
            )
            progress = replace(progress, best_step=None, best_auc=None)
    return progress


def _verified(folder: str, world: World, events: Events) -> Checkpoint:
    """Check every file, a share on each rank. If one is damaged, all ranks raise."""
    problem = None
    try:
        if not is_checkpoint(folder):
            raise DamagedError(f"{folder} has no index.")
        checkpoint = Checkpoint.open(folder)
        mine = [*checkpoint.index.checksums.items()][world.rank :: world.size]
        for done, (name, checksum) in enumerate(mine, 1):
            read_tensors(folder, name, checksum)
            events.progress("verify checkpoint", done, len(mine), "files")
    except DamagedError as error:
        problem = str(error)
    if problems := [each for each in world.gather(problem) if each]:
        raise DamagedError(problems[0])
    return checkpoint


def _check_resumable(checkpoint: Checkpoint, template: Index) -> None:
    if checkpoint.index.compact:
        raise UserError(
            f"{checkpoint.folder} is a compact checkpoint, which has no optimizer state to resume "
            "from. Give it as train.warm_start instead."
        )
    if checkpoint.index.training != template.training:
        sections = ("seed", "data", "features", "model", "train")
        keys = [key for each in sections for key in _differences(checkpoint.index, template, each)]
        raise UserError(
            f"{checkpoint.folder} is a checkpoint of another recipe: it differs in "
            f"{', '.join(keys) or 'the data, or the weights it started from'}. Use the recipe and "
            "data that it was trained with, or start without it."
        )


def _differences(stored: Index, wanted: Index, section: str) -> list[str]:
    """The keys of a section that change what is learnt and have other values."""
    theirs, ours = stored.recipe[section], wanted.recipe[section]
    if not isinstance(ours, dict):
        return [section] if theirs != ours else []
    return [f"{section}.{key}" for key in changed_settings(theirs, ours)]


def warm_checkpoint(spec: Spec) -> Checkpoint | None:
    """The checkpoint to start from, unless the features stage found that it no longer applies."""
    folder = spec.recipe.train.warm_start
    return Checkpoint.open(folder) if folder and spec.manifest("features")["warm_start"] else None


def inherit(spec: Spec, learner: Learner, parent: Checkpoint, events: Events) -> None:
    theirs, ours = parent.index.recipe["train"], spec.recipe.train.keyed()
    with_state = not parent.index.compact and all(theirs[key] == ours[key] for key in _OPTIMIZERS)
    learner.load(parent, with_state, events)

    location = storage.join(spec.inputs["features"], NEW_ROWS_FILE)
    new_rows = safetensors.torch.load(storage.read_bytes(location))
    for part in learner.table_parts():
        if part.table in new_rows:
            rows = new_rows[part.table]
            rows = rows[(rows >= part.rows[0]) & (rows < part.rows[1])] - part.first_row
            # Until now such an id shared row 0, so starting from that changes no prediction.
            shared = replace(part, first_row=0, weight=torch.empty_like(part.weight[:1]))
            parent.fill(shared, with_state=False)
            part.weight[rows] = shared.weight
            if part.state is not None:
                part.state[rows] = 0
    state = "and optimizer state" if with_state else "(the optimizers start afresh)"
    events.info(f"Starting from the weights {state} of {parent.folder}.")
