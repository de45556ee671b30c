"""A profiler trace of a few steps, for chrome://tracing or Perfetto."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import profiler

from clickmill import storage
from clickmill.spec import Spec
from clickmill.training.world import World

PROFILE_FOLDER = "profile"
_SKIPPED_STEPS = 3  # The first steps trace the model and allocate, so they are not typical.


@contextmanager
def profiled(spec: Spec, world: World, steps_left: int) -> Iterator[Callable[[], None]]:
    """Yields the function to call after each step."""
    steps = min(spec.recipe.train.profile_steps, steps_left)
    if not steps:
        yield lambda: None
        return

    def store(trace: profiler.profile) -> None:
        name = f"rank-{world.rank}.json.gz"
        with tempfile.TemporaryDirectory() as folder:
            trace.export_chrome_trace(os.path.join(folder, name))
            storage.copy(os.path.join(folder, name), spec.path(PROFILE_FOLDER, name))

    warmup = min(_SKIPPED_STEPS, steps_left - steps)
    schedule = profiler.schedule(wait=0, warmup=warmup, active=steps, repeat=1)
    with profiler.profile(schedule=schedule, on_trace_ready=store) as trace:
        yield trace.step
