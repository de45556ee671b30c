"""Reusing or running one stage, in this process or as a TorchX job."""

import threading
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from clickmill import storage
from clickmill.config.recipe import Recipe
from clickmill.core.events import Events, Listener
from clickmill.formats.manifests import Source, to_record
from clickmill.modeling.training.checkpointing.resuming import adopt_stopped_training
from clickmill.operations.stages import as_run, stage_function, stage_key, stage_needs, with_id_rule
from clickmill.storage.event_log import logged_events
from clickmill.storage.store import Output, Spec, Store


def execute(
    store: Store,
    stage: str,
    recipe: Recipe,
    sources: Sequence[Source],
    outputs: Mapping[str, Output],
    listener: Listener = lambda event: None,
    redo: str | None = None,
    stopping: threading.Event | None = None,
) -> Output:
    """Return the stage's output, from the store or by running the stage on earlier outputs.

    The listener is called in this thread. Any exception here, including one from a signal handler,
    stops the job. Another thread can stop it by setting ``stopping``.
    """
    events, needs = Events(listener=listener), stage_needs(stage, outputs)
    if stage == "preprocess":
        recipe = with_id_rule(recipe, events)

    def build(folder: str) -> dict[str, Any]:
        name, settings, inputs = as_run(stage, recipe, needs)
        spec = Spec(name, settings, store.root, folder, inputs, tuple(sources), redo)
        if stage == "train" and redo is None and not storage.exists(spec.location):
            adopt_stopped_training(spec)
        spec.write()
        if name in ("train", *recipe.launch.jobs):
            from components.jobs import run_job

            with storage.explain_full_disk(folder):
                result = run_job(spec, listener, stopping)
        else:
            result = to_record(stage_function(name)(spec, logged_events(folder, listener)))
        return {"inputs": {need: output.id for need, output in needs.items()}, **result}

    announce_wait = partial(events.info, f"Another run is working on {stage}; waiting for it.")
    key = stage_key(stage, recipe, outputs, sources)
    return store.produce(stage, key, build, redo, announce_wait)
