"""Running a stage as a job: watching it, explaining its failures and restarting it."""

import os
import threading
import time
from collections.abc import Callable
from typing import Any

from clickmill import storage
from clickmill.core.errors import ClickmillError, DamagedError, GateError, JobError, UserError
from clickmill.core.events import Events, Listener
from clickmill.core.exhaustion import check_room
from clickmill.operations.job.agent import CLOCK
from clickmill.operations.job.worker import GATE, RESULT_FILE, Failure, read_failures, record
from clickmill.storage.event_log import EventReader, logged_events
from clickmill.storage.store import Spec
from components.launch import Launch, QueueWait, find_orphan, launched
from components.preflight import check_launch, check_secrets, remarks
from components.schedulers import Job, JobStatus

#: How long the other processes get to record their failures after the first one.
_RECORDING_SECONDS = 3
#: How long a job gets to exit by itself, once it has a result or its scheduler is ending it.
_EXIT_SECONDS = 120
#: The least time allowed for start-up, since importing torch on a busy node is slow.
_START_SECONDS = 300


def run_job(
    spec: Spec, listener: Listener, stopping: threading.Event | None = None
) -> dict[str, Any]:
    """Run the stage to its end, and return the body of its manifest."""
    config, reader = spec.recipe.launch, EventReader(spec.folder)
    # These events bypass the stage's log, which only the job may write to while it runs.
    events = Events(listener=listener)

    def relay(**marks: bool) -> bool:
        if stopping and stopping.is_set():
            raise KeyboardInterrupt
        new_events = reader.poll()
        for event in new_events:
            location = {"location": spec.path(event["path"])} if "path" in event else {}
            listener(event | location | marks)
        return bool(new_events)

    check_launch(spec.recipe, spec.store)
    check_secrets(config)
    for remark in remarks(config) if spec.stage == "train" else []:
        events.note("job", remark)
    relay(replayed=True)
    restarts, orphan = 0, find_orphan(spec, events)
    while orphan or not storage.exists(spec.path(RESULT_FILE)):
        with launched(spec, events, orphan) as launch:
            status, failures = _watch(launch, relay, events, spec.path(RESULT_FILE))
            if status.alive and not storage.exists(spec.path(RESULT_FILE)):
                # This tells the job's agents that no checkpoint is coming.
                record(launch.job.folder, Failure("peer", "the launcher", "the launcher gave up"))
        orphan = None
        relay()
        if storage.exists(spec.path(RESULT_FILE)):
            break
        if status.phase == "cancelled":
            raise JobError(f"{launch} was cancelled from outside. Run the same command to retry.")
        work = "Training" if spec.stage == "train" else f"The {spec.stage} job"
        cause = _explain(failures, launch.job, work)
        if status.reason:
            cause += f" ({config.scheduler.capitalize()} says: {status.reason})"
        if restarts == config.max_restarts:
            goal = "resume from the last checkpoint" if spec.stage == "train" else "retry"
            raise JobError(
                f"{work} failed after {restarts} restart(s): {cause}. Its logs are in "
                f"{launch.job.folder}. Run the same command again to {goal}."
            )
        restarts += 1
        start = " from the last checkpoint" if spec.stage == "train" else ""
        restart = f"Restarting{start} ({restarts} of {config.max_restarts})"
        logged_events(spec.folder).note("job", f"{work} failed: {cause}. {restart}.")
        relay()
        time.sleep(min(2 ** (restarts - 1), 60))

    result = storage.read_json(spec.path(RESULT_FILE))
    # The other checkpoints were only for resuming.
    for name in storage.names(spec.path("checkpoints")):
        if name != os.path.basename(result["checkpoint"]):
            storage.remove(spec.path("checkpoints", name))
    return result | {"restarts": restarts}


def _watch(
    launch: Launch, relay: Callable[[], bool], events: Events, result: str
) -> tuple[JobStatus, list[Failure]]:
    """Wait until the job ends, fails in part or hangs, and return what went wrong."""
    folder, config = launch.job.folder, launch.job.launch
    pause = 0.1 if config.scheduler == "local" and storage.is_local(folder) else 1.0
    # The ranks' own time-outs come first and say more. This one is for when all ranks are stuck.
    timeout = config.timeout_seconds * 1.5 + _RECORDING_SECONDS
    deadline = time.monotonic() + max(timeout, _START_SECONDS)
    waiting: QueueWait | None = None
    while (status := launch.status()).phase in ("queued", "running"):
        if relay():
            deadline = time.monotonic() + timeout
        if status.phase == "queued":
            now = time.monotonic()
            deadline = now + max(timeout, _START_SECONDS)
            waiting = waiting or QueueWait(launch, events, now)
            waiting.update(status.reason, now)
        elif waiting:
            events.info(f"{launch} has started.")
            waiting = None
        if read_failures(folder) or storage.exists(result):
            break
        if time.monotonic() > deadline:
            return status, [Failure("timeout", "the job", "")]
        time.sleep(pause)

    began, finished = time.monotonic(), storage.exists(result)
    while (status := launch.status(soon=True)).alive:
        patient = finished or status.phase == "ending" or _is_saving(read_failures(folder))
        timeout = _EXIT_SECONDS + launch.job.grace_seconds if patient else _RECORDING_SECONDS
        if time.monotonic() - began > timeout:
            break
        time.sleep(pause)
    return status, read_failures(folder)


def _is_saving(failures: list[Failure]) -> bool:
    """Whether the job was stopped by its own time limit, and its ranks have yet to report."""
    return bool(failures) and all(failure.who.startswith(CLOCK) for failure in failures)


def _explain(failures: list[Failure], job: Job, work: str) -> str:
    """Describe a failure that a restart may cure, and raise any other as its own error."""
    if not failures:
        check_room(job.folder)  # On a full disk the processes could not record a failure.
        return "its processes reported no error: they were killed, or could not start"
    first, launch = failures[0], job.launch
    nccl = f" ({first.nccl})" if first.nccl else ""
    if first.kind == "user":
        raise UserError(first.message)
    if first.damaged:
        raise DamagedError(first.message, first.damaged)
    if first.kind == "fatal":
        raise (GateError if first.who == GATE else ClickmillError)(first.message + nccl)
    if not first.is_transient:
        raise JobError(
            f"{work} failed on {first.who}: {first.message}{nccl}\n"
            f"The traceback is in {storage.join(job.folder, 'failures', first.who)}.json."
        )
    if first.kind == "timeout":
        waiting = {failure.who for failure in failures}
        silent = [f"rank {n}" for n in range(launch.world_size) if f"rank {n}" not in waiting]
        who = ", ".join(silent) if 0 < len(silent) < launch.world_size else "the job"
        return (
            f"{who} hung or was cut off, and made no progress for {launch.timeout_seconds:g} s "
            f"(launch.timeout_seconds){nccl}"
        )
    if first.kind == "peer" and first.who.startswith("rank"):
        return f"{first.who} lost its connection to the others{nccl}"
    return first.message.rstrip(".") + nccl
