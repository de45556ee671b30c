"""One job of a stage: submitting it or finding it again, asking after it and ending it.

A crash of this process leaves a job running, and ``job.json`` in the job's folder lets the next
run find it. The name is written there before the job is submitted, and the handle after.
"""

import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torchx.specs import AppDef

from clickmill import storage
from clickmill.config.launch import LaunchConfig
from clickmill.core.errors import ClickmillError, DamagedError, JobError
from clickmill.core.events import Events
from clickmill.operations.job.agent import LEAST_GRACE_SECONDS
from clickmill.storage.spec import Spec
from components.app import grace_seconds
from components.schedulers import Job, JobStatus, Unanswered, scheduler_for

FORMAT_VERSION = 1
_RECORD = "job.json"
#: A cancelled flow run is killed after 30 s, and has its own records to close.
_PARTING_SECONDS = 10
_ENDING_SECONDS = 600
_SLOWEST_POLL_SECONDS = 30


class Launch:
    """A job, and what this process knows of it."""

    def __init__(self, job: Job, events: Events, sent: bool, handle: str | None = None) -> None:
        self.job = job
        self.handle = handle
        self._events = events
        self._scheduler = scheduler_for(job)
        self._local = job.launch.scheduler == "local"
        self._status = JobStatus("running")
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

    def ask(self) -> JobStatus:
        return self._scheduler.status(self.handle) if self.handle else JobStatus("failed")

    def status(self, soon: bool = False) -> JobStatus:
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
                    self._events.note("job", f"No news of {self}; still trying. {error}")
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
        events.note("job", f"Cancelling {launch}, which an earlier run left with another [launch].")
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
                events.note("job", f"{launch} is left running. The next run re-attaches to it.")
            # A local job dies with this process, so it is waited for.
            elif not launch.let_save(wait=launch.job.launch.scheduler == "local"):
                launch.end(_PARTING_SECONDS)
        except (OSError, ClickmillError) as error:
            if launch.handle is not None and launch.job.launch.scheduler != "local":
                events.note("job", f"{launch} may still be running: {error}")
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
