"""Starting from an earlier model, whose tables may since have gained and lost ids."""

from dataclasses import replace

import safetensors.torch
import torch

from clickmill import storage
from clickmill.checkpoints.reading import Checkpoint
from clickmill.events import Events
from clickmill.features import NEW_ROWS_FILE
from clickmill.spec import Spec
from clickmill.training.learner import Learner

_OPTIMIZERS = ("table_optimizer", "dense_optimizer")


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
