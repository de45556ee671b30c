"""The life of one job: submitting it or re-attaching to it, polling it and ending it.

If this process crashes, the job keeps running as an orphan, and ``job.json`` in the job's folder
lets the next run find it. The name is written there before submission, and the handle after.
"""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torchx.specs import AppDef

from clickmill import storage
from clickmill.config.launch import LaunchConfig
from clickmill.core.errors import ClickmillError, DamagedError, JobError
from clickmill.core.events import Events
from clickmill.core.findings import Finding
from clickmill.operations.job.agent import MIN_GRACE_SECONDS
from clickmill.storage.store import Spec
from components.app import grace_seconds, stage_app
from components.schedulers import Job, JobStatus, SchedulerUnreachable, scheduler_for

FORMAT_VERSION = 1
_RECORD = "job.json"
#: How long to wait for a job on interruption. A cancelled flow run is killed after 30 s.
_SHUTDOWN_SECONDS = 10
_CANCEL_SECONDS = 600
_SLOWEST_POLL_SECONDS = 30
#: A wait in the queue is reported after this long, and again each time it has doubled.
_LONG_WAIT_MINUTES = 30


class Launch:
    """Submits, polls and ends one job, and keeps its ``job.json`` up to date."""

    def __init__(self, job: Job, events: Events, submitted: bool, handle: str | None) -> None:
        self.job = job
        self.handle = handle
        self._events = events
        self._scheduler = scheduler_for(job)
        self.is_local = job.launch.scheduler == "local"
        self._status = JobStatus("running")
        self._polled = -float("inf")
        self._answered = self._began = time.monotonic()
        self._warned = False
        self._submitted = submitted

    def __str__(self) -> str:
        return f"{self.job.launch.scheduler.capitalize()} job {self.handle or self.job.name}"

    def submit(self, app: AppDef) -> None:
        # A missing scheduler fails here, before there is a record that would block later runs.
        self._scheduler.find()
        self.record()
        self._submitted = True
        self.handle = self._scheduler.submit(app)
        self.record()
        if not self.is_local:
            self._events.info(f"Submitted {self}.")

    def find(self) -> str | None:
        """The job's handle, or None if it was never submitted."""
        if self._submitted and self.handle is None:
            self.handle = self._scheduler.find()
        return self.handle

    def poll(self) -> JobStatus:
        return self._scheduler.status(self.handle) if self.handle else JobStatus("failed")

    def status(self, soon: bool = False) -> JobStatus:
        """The job's cached status. To spare a shared scheduler, older jobs are polled less."""
        now = time.monotonic()
        pause = 1 if soon else min(max((now - self._began) / 30, 1), _SLOWEST_POLL_SECONDS)
        if self._status.alive and (self.is_local or now - self._polled >= pause):
            try:
                self._status, self._warned = self.poll(), False
                self._answered = time.monotonic()
            except SchedulerUnreachable as error:
                # Jobs outlive a restart of their scheduler.
                if now - self._answered > self.job.launch.timeout_seconds:
                    raise
                if not self._warned:
                    self._events.note("job", f"No news of {self}; still trying. {error}")
                self._warned = True
            self._polled = time.monotonic()
        return self._status

    def stop_gracefully(self, wait: bool) -> bool:
        """Send SIGTERM to a running job that needs longer to save than a cancel allows.

        Returns whether the job is still saving its checkpoint. With ``wait``, that is never so.
        """
        grace = self.job.grace_seconds
        handle = self.find() if grace > MIN_GRACE_SECONDS else None
        if handle is None or self.poll().phase != "running":
            return False
        self._scheduler.terminate(handle)
        self._events.info(f"{self} was told to stop, and has up to {grace} s to save a checkpoint.")
        deadline = time.monotonic() + (grace if wait else _SHUTDOWN_SECONDS)
        while (alive := self.poll().alive) and time.monotonic() < deadline:
            time.sleep(0.5)
        return alive and not wait

    def end(self, timeout: float) -> bool:
        """Cancel the job if it is alive. Returns whether it ended within ``timeout`` seconds."""
        if (handle := self.find()) is not None:
            deadline = time.monotonic() + timeout
            if self.poll().alive:
                self._scheduler.cancel(handle)
                while self.poll().alive:
                    if time.monotonic() > deadline:
                        return False
                    time.sleep(0.5)
            self._scheduler.collect(handle)
        self.record(over=True)
        return True

    def end_or_raise(self) -> None:
        if not self.end(timeout := _CANCEL_SECONDS + self.job.grace_seconds):
            raise JobError(
                f"{self} was cancelled {timeout} s ago and has not ended, so no other job "
                "may write to its folder. Run the same command again once it is gone."
            )

    def record(self, over: bool = False) -> None:
        if not self.is_local:
            record = {
                "format_version": FORMAT_VERSION,
                "name": self.job.name,
                "handle": self.handle,
                "over": over,
                "launch": self.job.launch.model_dump(mode="json", exclude_defaults=True),
            }
            storage.write_json(storage.join(self.job.folder, _RECORD), record)

    def should_keep_running(self) -> bool:
        """Whether the store is unreachable or another run took over, so the job is not at fault."""
        try:
            _read_record(self.job.folder)
        except (OSError, ClickmillError):
            return not self.is_local
        return False


@dataclass
class QueueWait:
    """One job's wait in its scheduler's queue."""

    launch: Launch
    events: Events
    began: float
    _reason: str | None = None
    _reports: int = 0

    def update(self, reason: str, now: float) -> None:
        """Report why the job is queued, and a long wait. Raises ``JobError`` at the time limit."""
        minutes, why = (now - self.began) / 60, f": {reason}." if reason else "."
        if reason != self._reason:
            self.events.info(f"{self.launch} is queued{why}")
            self._reason = reason
        if (limit := self.launch.job.launch.max_queue_minutes) is not None and minutes > limit:
            raise JobError(
                f"{self.launch} did not start within launch.max_queue_minutes ({limit:g}), and is "
                f"cancelled{why} Ask for fewer resources, choose another launch.queue, or raise "
                "the limit."
            )
        if minutes > _LONG_WAIT_MINUTES * 2**self._reports:
            self._reports += 1
            message = f"{self.launch} has been queued for {minutes:.0f} minutes{why}"
            self.events.report(Finding("job", "note", message), long_wait=True)


def find_orphan(spec: Spec, events: Events) -> Launch | None:
    """The job that a crashed run left, if this run can re-attach to it. Any other is ended."""
    numbers = [int(name) for name in storage.names(spec.path("jobs")) if name.isdigit()]
    folder = spec.path("jobs", str(max(numbers, default=0)))
    record = _read_record(folder)
    if record.get("over", True):
        return None
    old, new = LaunchConfig(**record["launch"]), spec.recipe.launch.for_stage(spec.stage)
    job = Job(record["name"], old, folder, grace_seconds(spec))
    launch = Launch(job, events, submitted=True, handle=record["handle"])
    try:
        active = launch.find() and launch.poll().phase in ("queued", "running")
    except ClickmillError as error:
        raise type(error)(
            f"An earlier run left {launch}, which may still be running. {error}\nIf you know that "
            f"it has ended, delete {storage.join(folder, _RECORD)}."
        ) from None
    if active:
        may_differ = new.model_dump(include={"max_restarts", "max_queue_minutes"})
        if old.model_copy(update=may_differ) == new:
            events.info(f"Re-attached to {launch}, which an earlier run left behind.")
            return launch
        events.note("job", f"Cancelling {launch}, which an earlier run left with another [launch].")
        launch.stop_gracefully(wait=True)
    launch.end_or_raise()
    return None


@contextmanager
def launched(spec: Spec, events: Events, orphan: Launch | None) -> Iterator[Launch]:
    """Submit a new job or adopt the orphan, and end the job when the block ends."""
    launch = orphan or Launch(_new_job(spec), events, submitted=False, handle=None)
    try:
        if orphan is None:
            launch.submit(stage_app(spec, launch.job.folder))
        yield launch
    except BaseException as cause:
        try:
            if isinstance(cause, Exception) and launch.should_keep_running():
                events.note("job", f"{launch} is left running. The next run re-attaches to it.")
            # A local job dies with this process, so it is waited for.
            elif not launch.stop_gracefully(wait=launch.is_local):
                launch.end(_SHUTDOWN_SECONDS)
        except (OSError, ClickmillError) as error:
            if launch.handle is not None and not launch.is_local:
                events.note("job", f"{launch} may still be running: {error}")
        raise
    launch.end_or_raise()


def _new_job(spec: Spec) -> Job:
    folder = spec.path("jobs", str(len(storage.names(spec.path("jobs"))) + 1))
    storage.write_bytes(storage.join(folder, "failures", ".keep"), b"")
    name = f"clickmill-{spec.stage}-{uuid.uuid4().hex[:12]}"
    return Job(name, spec.recipe.launch.for_stage(spec.stage), folder, grace_seconds(spec))


def _read_record(folder: str) -> dict[str, Any]:
    location = storage.join(folder, _RECORD)
    try:
        return storage.read_versioned(location, FORMAT_VERSION) if storage.exists(location) else {}
    except DamagedError as error:
        raise DamagedError(f"{error} Cancel its job if that still runs, then delete it.") from None
