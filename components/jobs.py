"""A stage's job: submitting it or finding it again, watching it, restarting it and ending it.

A crash of this process leaves a job running, and ``job.json`` in the job's folder lets the next
run find it. The name is written there before the job is submitted, and the handle after.
"""

import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torchx.specs import AppDef

from clickmill import storage
from clickmill.config.launch import LaunchConfig
from clickmill.core.errors import ClickmillError, DamagedError, GateError, JobError, UserError
from clickmill.core.events import Events, Listener
from clickmill.core.exhaustion import check_room
from clickmill.runtime.agent import CLOCK, LEAST_GRACE_SECONDS
from clickmill.runtime.worker import GATE, RESULT_FILE, Failure, read_failures
from clickmill.runtime.worker import record as record_failure
from clickmill.storage.event_log import EventReader, logged_events
from clickmill.storage.spec import Spec
from components.app import grace_seconds, stage_app
from components.preflight import check_launch, check_secrets, remarks
from components.queueing import Wait
from components.schedulers import Job, Status, Unanswered, scheduler_for

FORMAT_VERSION = 1
_RECORD = "job.json"
#: A cancelled flow run is killed after 30 s, and has its own records to close.
_PARTING_SECONDS = 10
_ENDING_SECONDS = 600
_SLOWEST_POLL_SECONDS = 30
#: After the first failure, the time that the other processes get to record theirs.
_RECORDING_SECONDS = 3
#: The time that a job gets to go by itself, once it has its result or its scheduler is ending it.
_LEAVING_SECONDS = 120
#: Starting Python and importing torch on a busy node is no hang, however short the time-out.
_START_SECONDS = 300


class Launch:
    """A job, and what this process knows of it."""

    def __init__(self, job: Job, events: Events, sent: bool, handle: str | None = None) -> None:
        self.job = job
        self.handle = handle
        self._events = events
        self._scheduler = scheduler_for(job)
        self._local = job.launch.scheduler == "local"
        self._status = Status("running")
        self._asked = -float("inf")
        self._answered = self._began = time.monotonic()
        self._silent = False
        self._sent = sent

    def __str__(self) -> str:
        return f"{self.job.launch.scheduler.capitalize()} job {self.handle or self.job.name}"

    def submit(self, app: AppDef) -> None:
        # A scheduler that is not there fails here, and leaves no record for later runs to doubt.
        self._scheduler.find()
        self.record()
        self._sent = True
        self.handle = self._scheduler.submit(app)
        self.record()
        if not self._local:
            self._events.info(f"Submitted {self}.")

    def find(self) -> bool:
        """Whether the job was ever submitted."""
        if self._sent and self.handle is None:
            self.handle = self._scheduler.find()
        return self.handle is not None

    def ask(self) -> Status:
        return self._scheduler.status(self.handle) if self.handle else Status("failed")

    def status(self, soon: bool = False) -> Status:
        """The latest answer. A scheduler is shared, so the older the job, the less we ask."""
        now = time.monotonic()
        pause = 1 if soon else min(max((now - self._began) / 30, 1), _SLOWEST_POLL_SECONDS)
        if self._status.alive and (self._local or now - self._asked >= pause):
            try:
                self._status, self._silent = self.ask(), False
                self._answered = time.monotonic()
            except Unanswered as error:
                # Jobs outlive a restart of their scheduler.
                if now - self._answered > self.job.launch.timeout_seconds:
                    raise
                if not self._silent:
                    self._events.warn(f"No news of {self}; still trying. {error}")
                self._silent = True
            self._asked = time.monotonic()
        return self._status

    def let_save(self, wait: bool) -> bool:
        """Tell a sound job to stop, if its checkpoint takes longer than a cancel would allow.

        Returns whether it is still saving, which with ``wait`` it is not.
        """
        grace = self.job.grace_seconds
        if grace <= LEAST_GRACE_SECONDS or not self.find() or self.ask().phase != "running":
            return False
        assert self.handle is not None
        self._scheduler.terminate(self.handle)
        self._events.info(f"{self} was told to stop, and has up to {grace} s to save a checkpoint.")
        deadline = time.monotonic() + (grace if wait else _PARTING_SECONDS)
        while (alive := self.ask().alive) and time.monotonic() < deadline:
            time.sleep(0.5)
        return alive and not wait

    def end(self, patience: float) -> bool:
        """Cancel the job if need be, and say whether it has ended in that many seconds."""
        if self.find():
            assert self.handle is not None
            deadline = time.monotonic() + patience
            if self.ask().alive:
                self._scheduler.cancel(self.handle)
                while self.ask().alive:
                    if time.monotonic() > deadline:
                        return False
                    time.sleep(0.5)
            self._scheduler.collect(self.handle)
        self.record(over=True)
        return True

    def end_for_sure(self) -> None:
        if not self.end(patience := _ENDING_SECONDS + self.job.grace_seconds):
            raise JobError(
                f"{self} was cancelled {patience} s ago and has not ended, so no other job "
                "may write to its folder. Run the same command again once it is gone."
            )

    def record(self, over: bool = False) -> None:
        if not self._local:
            record = {
                "format_version": FORMAT_VERSION,
                "name": self.job.name,
                "handle": self.handle,
                "over": over,
                "launch": self.job.launch.model_dump(mode="json", exclude_defaults=True),
            }
            storage.write_json(storage.join(self.job.folder, _RECORD), record)

    def may_be_left(self) -> bool:
        """Whether the store is away or another run has taken over. Neither is the job's fault."""
        try:
            _read(self.job.folder)
        except (OSError, ClickmillError):
            return not self._local
        return False


def run_job(
    spec: Spec,
    listener: Listener,
    make_app: Callable[[Spec, str], AppDef] = stage_app,
    stopping: threading.Event | None = None,
) -> dict[str, Any]:
    """Run the stage to its end, and return the body of its manifest."""
    config, reader = spec.recipe.launch, EventReader(spec.folder)
    # While a job lives, it alone writes to the stage's log.
    told = Events(listener=listener)

    def relay(**marks: bool) -> bool:
        if stopping and stopping.is_set():
            raise KeyboardInterrupt
        events = reader.poll()
        for event in events:
            place = {"location": spec.path(event["path"])} if "path" in event else {}
            listener(event | place | marks)
        return bool(events)

    check_launch(spec.recipe, spec.store)
    check_secrets(config)
    for remark in remarks(config) if spec.stage == "train" else []:
        told.warn(remark)
    relay(replayed=True)
    restarts, left = 0, left_running(spec, told)
    while left or not storage.exists(spec.path(RESULT_FILE)):
        with launched(spec, make_app, told, left) as launch:
            status, failures = _watch(launch, relay, told, spec.path(RESULT_FILE))
            if status.alive and not storage.exists(spec.path(RESULT_FILE)):
                # This tells its agents that no checkpoint is coming.
                gave_up = Failure("peer", "the launcher", "it was given up", time.time())
                record_failure(launch.job.folder, gave_up)
        left = None
        relay()
        if storage.exists(spec.path(RESULT_FILE)):
            break
        if status.phase == "cancelled":
            raise JobError(f"{launch} was cancelled from outside. Run the same command to go on.")
        work = "Training" if spec.stage == "train" else f"The {spec.stage} job"
        cause = _explain(failures, launch.job, work)
        if status.reason:
            cause += f" ({config.scheduler.capitalize()} says: {status.reason})"
        if restarts == config.max_restarts:
            goal = "resume from the last checkpoint" if spec.stage == "train" else "go on"
            raise JobError(
                f"{work} failed after {restarts} restart(s): {cause}. Its logs are in "
                f"{launch.job.folder}. Run the same command again to {goal}."
            )
        restarts += 1
        start = " from the last checkpoint" if spec.stage == "train" else ""
        logged_events(spec.folder).warn(
            f"{work} failed: {cause}. Restarting{start} ({restarts} of {config.max_restarts})."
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
    launch: Launch, relay: Callable[[], bool], told: Events, result: str
) -> tuple[Status, list[Failure]]:
    """Wait until the job ends, fails in part or hangs, and return what went wrong."""
    folder, config = launch.job.folder, launch.job.launch
    pause = 0.1 if config.scheduler == "local" and storage.is_local(folder) else 1.0
    # The ranks time out on each other first, and can say more. This is for when all are stuck.
    patience = config.timeout_seconds * 1.5 + _RECORDING_SECONDS
    deadline = time.monotonic() + max(patience, _START_SECONDS)
    waiting: Wait | None = None
    while (status := launch.status()).phase in ("queued", "running"):
        if relay():
            deadline = time.monotonic() + patience
        if status.phase == "queued":
            deadline = time.monotonic() + max(patience, _START_SECONDS)
            waiting = waiting or Wait(str(launch), config.max_queue_minutes, told, time.monotonic())
            waiting.go_on(status.reason, time.monotonic())
        elif waiting:
            told.info(f"{launch} has started.")
            waiting = None
        if read_failures(folder) or storage.exists(result):
            break
        if time.monotonic() > deadline:
            return status, [Failure("timeout", "the job", "", time.time())]
        time.sleep(pause)

    began, finished = time.monotonic(), storage.exists(result)
    while (status := launch.status(soon=True)).alive:
        if finished or status.phase == "ending" or _is_saving(read_failures(folder)):
            patience = _LEAVING_SECONDS + launch.job.grace_seconds
        else:
            patience = _RECORDING_SECONDS
        if time.monotonic() - began > patience:
            break
        time.sleep(pause)
    return status, read_failures(folder)


def _is_saving(failures: list[Failure]) -> bool:
    """Whether the job was stopped by its own time limit, and its ranks have yet to report."""
    return bool(failures) and all(failure.who.startswith(CLOCK) for failure in failures)


def _explain(failures: list[Failure], job: Job, work: str) -> str:
    """The cause of a fault that a restart may cure. Any other failure is raised."""
    if not failures:
        check_room(job.folder)  # Then they could not say so.
        return "its processes ended without a word: they were killed, or could not start"
    first, launch = failures[0], job.launch
    if first.kind == "user":
        raise UserError(first.message)
    if first.damaged:
        raise DamagedError(first.message, first.damaged)
    if first.kind == "fatal":
        raise (GateError if first.who == GATE else ClickmillError)(first.message)
    if not first.is_transient:
        raise JobError(
            f"{work} failed on {first.who}: {first.message}\n"
            f"The traceback is in {storage.join(job.folder, 'failures', first.who)}.json."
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


def left_running(spec: Spec, events: Events) -> Launch | None:
    """The job of a run that crashed, if it is worth keeping. Any other is ended."""
    numbers = [int(name) for name in storage.names(spec.path("jobs")) if name.isdigit()]
    folder = spec.path("jobs", str(max(numbers, default=0)))
    record = _read(folder)
    if record.get("over", True):
        return None
    then, now = LaunchConfig(**record["launch"]), spec.recipe.launch.for_stage(spec.stage)
    job = Job(record["name"], then, folder, grace_seconds(spec))
    launch = Launch(job, events, sent=True, handle=record["handle"])
    try:
        active = launch.find() and launch.ask().phase in ("queued", "running")
    except ClickmillError as error:
        raise type(error)(
            f"An earlier run left {launch}, which may still be running. {error}\nIf you know that "
            f"it has ended, delete {storage.join(folder, _RECORD)}."
        ) from None
    if active:
        if (
            then.model_copy(update=now.model_dump(include={"max_restarts", "max_queue_minutes"}))
            == now
        ):
            events.info(f"Re-attached to {launch}, which an earlier run left behind.")
            return launch
        events.warn(f"Cancelling {launch}, which an earlier run left with another [launch].")
        launch.let_save(wait=True)
    launch.end_for_sure()
    return None


@contextmanager
def launched(
    spec: Spec, make_app: Callable[[Spec, str], AppDef], events: Events, left: Launch | None
) -> Iterator[Launch]:
    """Run a new job, or else the one that was left, for the length of the block."""
    launch = left or Launch(_new_job(spec), events, sent=False)
    try:
        if left is None:
            launch.submit(make_app(spec, launch.job.folder))
        yield launch
    except BaseException as cause:
        try:
            if isinstance(cause, Exception) and launch.may_be_left():
                events.warn(f"{launch} is left running. The next run re-attaches to it.")
            # A local job dies with this process, so it is waited for.
            elif not launch.let_save(wait=launch.job.launch.scheduler == "local"):
                launch.end(_PARTING_SECONDS)
        except (OSError, ClickmillError) as error:
            if launch.handle is not None and launch.job.launch.scheduler != "local":
                events.warn(f"{launch} may still be running: {error}")
        raise
    launch.end_for_sure()


def _new_job(spec: Spec) -> Job:
    folder = spec.path("jobs", str(len(storage.names(spec.path("jobs"))) + 1))
    storage.write_bytes(storage.join(folder, "failures", ".keep"), b"")
    name = f"clickmill-{spec.stage}-{uuid.uuid4().hex[:12]}"
    return Job(name, spec.recipe.launch.for_stage(spec.stage), folder, grace_seconds(spec))


def _read(folder: str) -> dict[str, Any]:
    location = storage.join(folder, _RECORD)
    try:
        return storage.read_versioned(location, FORMAT_VERSION) if storage.exists(location) else {}
    except DamagedError as error:
        raise DamagedError(f"{error} Cancel its job if that still runs, then delete it.") from None
