"""The interface to a scheduler. Each module here implements it for one of TorchX's schedulers."""

import os
import pkgutil
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from torchx.specs import AppDef

from clickmill import storage
from clickmill.config.launch import LaunchConfig
from clickmill.core.errors import ClickmillError
from clickmill.operations.job.agent import MIN_GRACE_SECONDS

#: A "broken" job has lost a node while the other nodes run on. An "ending" job was told to stop,
#: and some process may still be writing.
Phase = Literal["queued", "running", "broken", "ending", "done", "failed", "cancelled"]
#: S3 variables that a job inherits. AWS_CA_BUNDLE and others that name a file are left out, because
#: a container needs a mount and its own path for the file.
_INHERITED_S3_SETTINGS = (
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_REQUEST_CHECKSUM_CALCULATION",
    "AWS_RESPONSE_CHECKSUM_VALIDATION",
    "AWS_S3_US_EAST_1_REGIONAL_ENDPOINT",
    "AWS_USE_DUALSTACK_ENDPOINT",
    "AWS_USE_FIPS_ENDPOINT",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AWS_EC2_METADATA_DISABLED",
)


class SchedulerUnreachable(ClickmillError, ConnectionError):
    """The scheduler does not answer. This is a ``ConnectionError``, so that tasks retry it."""


@dataclass(frozen=True)
class JobStatus:
    """A job's state, as its scheduler reports it."""

    phase: Phase
    #: The scheduler's reason for a wait or a failure.
    reason: str = ""

    @property
    def alive(self) -> bool:
        return self.phase in ("queued", "running", "broken", "ending")


@dataclass(frozen=True)
class Job:
    """One launch of a stage: its name, its settings and its folder."""

    #: Unique, and chosen before the job is submitted, so that it can always be found again.
    name: str
    launch: LaunchConfig
    #: The job's folder in the stage store.
    folder: str
    #: How long its ranks may take to save a checkpoint after SIGTERM.
    grace_seconds: int = MIN_GRACE_SECONDS

    @property
    def local_folder(self) -> str:
        """A folder on this machine for the scheduler's own files, which cannot go to S3."""
        if storage.is_local(self.folder):
            return self.folder
        root = os.environ.get("CLICKMILL_WORKDIR") or tempfile.gettempdir()
        return os.path.join(os.path.abspath(root), "jobs", self.name)

    @property
    def env(self) -> dict[str, str]:
        """The job's environment variables, without secrets."""
        names = () if storage.is_local(self.folder) else _INHERITED_S3_SETTINGS
        return {name: os.environ[name] for name in names if name in os.environ} | self.launch.env

    def save_log(self, node: str, text: bytes) -> None:
        storage.write_bytes(storage.join(self.folder, "logs", node, "combined.log"), text)

    def upload_logs(self) -> None:
        """If the job's folder is in S3, move the logs there from ``local_folder``."""
        if not storage.is_local(self.folder) and (local := Path(self.local_folder)).exists():
            for log in local.rglob("combined.log"):
                self.save_log(log.parent.name, log.read_bytes())
            for log in local.glob("sbatch.log"):
                self.save_log("sbatch", log.read_bytes())
            shutil.rmtree(local)


class Scheduler(Protocol):
    """Controls one job. Any method but ``preview`` may raise ``SchedulerUnreachable``."""

    def preview(self, app: AppDef) -> str:
        """The text that ``submit`` would send, without secrets. It contacts no scheduler."""

    def submit(self, app: AppDef) -> str:
        """Submit the job, and return its handle: its id in the scheduler's own tools."""

    def find(self) -> str | None:
        """The handle of the job with this name, if it was ever submitted and is still known."""

    def status(self, handle: str) -> JobStatus: ...

    def terminate(self, handle: str) -> None:
        """Send SIGTERM and return. The job's agents end their ranks after the grace period."""

    def cancel(self, handle: str) -> None:
        """End the job, with only the scheduler's own grace period to save a checkpoint."""

    def collect(self, handle: str) -> None:
        """Move an ended job's logs into its folder, and free the scheduler's resources."""


def scheduler_for(job: Job) -> Scheduler:
    """The job's scheduler, imported on demand because each has its own client library."""
    name = job.launch.scheduler
    return pkgutil.resolve_name(f"{__name__}.{name}:{name.capitalize()}")(job)
