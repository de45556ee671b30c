"""Watching the training job, and starting it again from its last checkpoint after a fault."""

import os
import time
from collections.abc import Callable
from typing import Any

from torchx.specs import AppDef

from clickmill import storage
from clickmill.errors import ClickmillError, JobError, UserError
from clickmill.events import EventReader, Events, Listener
from clickmill.spec import Spec
from clickmill.training.failures import Failure, read_failures
from clickmill.training.launch import LaunchConfig
from clickmill.training.worker import RESULT_FILE
from components.launching import launched
from components.training import training_app

_POLL_SECONDS = 0.1
#: After the first failure, the time that the other processes get to record theirs.
_GRACE_SECONDS = 3
#: Starting Python and importing torch on a busy node is no hang, however short the time-out.
_START_SECONDS = 300


def run_job(
    spec: Spec, listener: Listener, make_app: Callable[[Spec, str], AppDef] = training_app
) -> dict[str, Any]:
    """Train to the end, and return the body of the stage's manifest."""
    launch, reader = spec.recipe.launch, EventReader(spec.folder)

    def relay(**marks: bool) -> bool:
        events = reader.poll()
        for event in events:
            place = {"location": spec.path(event["path"])} if "path" in event else {}
            listener(event | place | marks)
        return bool(events)

    relay(replayed=True)
    restarts = 0
    while not storage.exists(spec.path(RESULT_FILE)):
        job = spec.path("jobs", str(len(storage.names(spec.path("jobs"))) + 1))
        storage.write_bytes(storage.join(job, "failures", ".keep"), b"")
        with launched(make_app(spec, job), job) as running:
            failures = _watch(running, relay, job, launch)
        relay()
        if storage.exists(spec.path(RESULT_FILE)):
            break
        cause = _explain(failures, launch, job)
        if restarts == launch.max_restarts:
            raise JobError(
                f"Training failed after {restarts} restart(s): {cause}. Its logs are in {job}. "
                "Run the same command again to resume from the last checkpoint."
            )
        restarts += 1
        Events(spec.folder).warn(
            f"Training failed: {cause}. Restarting from the last checkpoint "
            f"({restarts} of {launch.max_restarts})."
        )
        relay()
        time.sleep(min(2 ** (restarts - 1), 60))

    result = storage.read_json(spec.path(RESULT_FILE))
    # The other checkpoints were only for resuming.
    for name in storage.names(spec.path("checkpoints")):
        if name != os.path.basename(result["checkpoint"]):
            storage.remove(spec.path("checkpoints", name))
    return result | {"restarts": restarts}


def _watch(
    running: Callable[[], bool], relay: Callable[[], bool], job: str, launch: LaunchConfig
) -> list[Failure]:
    """Wait until the job ends, fails in part or hangs, and return what went wrong."""
    # The ranks time out on each other first, and can say more. This is for when all are stuck.
    patience = launch.timeout_seconds * 1.5 + _GRACE_SECONDS
    deadline = time.monotonic() + max(patience, _START_SECONDS)
    while running():
        if relay():
            deadline = time.monotonic() + patience
        if read_failures(job):
            deadline = time.monotonic() + _GRACE_SECONDS
            while running() and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
            break
        if time.monotonic() > deadline:
            return [Failure("timeout", "the job", "", time.time())]
        time.sleep(_POLL_SECONDS)
    return read_failures(job)


def _explain(failures: list[Failure], launch: LaunchConfig, job: str) -> str:
    """The cause of a fault that a restart may cure. Any other failure is raised."""
    if not failures:
        return "its processes ended without a word: they were killed, or the disk is full"
    first = failures[0]
    if first.kind == "user":
        raise UserError(first.message)
    if first.kind == "fatal":
        raise ClickmillError(first.message)
    if not first.passing:
        raise JobError(
            f"Training failed on {first.who}: {first.message}\n"
            f"The traceback is in {storage.join(job, 'failures', first.who)}.json."
        )
    if first.kind == "timeout":
        waiting = {failure.who for failure in failures}
        silent = [f"rank {n}" for n in range(launch.world_size) if f"rank {n}" not in waiting]
        who = ", ".join(silent) if 0 < len(silent) < launch.world_size else "the job"
        return (
            f"{who} hung or was cut off, and made no progress for {launch.timeout_seconds:g} s "
            "(launch.timeout_seconds)"
        )
    if first.kind == "peer" and first.who.startswith("rank"):
        return f"{first.who} lost its connection to the others"
    return first.message.rstrip(".")
