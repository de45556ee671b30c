"""What a launch needs from a scheduler. Each module here supplies it for one of TorchX's."""

import os
import tempfile
from dataclasses import dataclass
from typing import Literal, Protocol

from torchx.specs import AppDef

from clickmill import storage
from clickmill.config.launch import LaunchConfig
from clickmill.core.errors import ClickmillError
from clickmill.operations.job.agent import LEAST_GRACE_SECONDS

#: "broken": it has lost a node, and the others run on. "ending": it was told to stop, and some
#: process may still be writing.
Phase = Literal["queued", "running", "broken", "ending", "done", "failed", "cancelled"]
#: Not those that name a file, such as AWS_CA_BUNDLE: a container needs a mount and its own path.
_PLAIN_S3_SETTINGS = (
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


class Unanswered(ClickmillError, ConnectionError):
    """The scheduler cannot be reached. As a ``ConnectionError`` it is worth a retry."""


@dataclass(frozen=True)
class JobStatus:
    phase: Phase
    #: The scheduler's reason for a wait or a failure.
    reason: str = ""

    @property
    def alive(self) -> bool:
        return self.phase in ("queued", "running", "broken", "ending")


@dataclass(frozen=True)
class Job:
    #: Unique, and chosen before the job is submitted, so that it can always be found again.
    name: str
    launch: LaunchConfig
    #: The job's folder in the stage store.
    folder: str
    #: How long its ranks may take to save a checkpoint after SIGTERM.
    grace_seconds: int = LEAST_GRACE_SECONDS

    @property
    def local_folder(self) -> str:
        """Where the scheduler writes its own files, which it cannot do in S3."""
        if storage.is_local(self.folder):
            return self.folder
        root = os.environ.get("CLICKMILL_WORKDIR") or tempfile.gettempdir()
        return os.path.join(os.path.abspath(root), "jobs", self.name)

    @property
    def env(self) -> dict[str, str]:
        """The job's variables that may be shown."""
        names = () if storage.is_local(self.folder) else _PLAIN_S3_SETTINGS
        return {name: os.environ[name] for name in names if name in os.environ} | self.launch.env

    def keep_log(self, node: int | str, text: bytes) -> None:
        storage.write_bytes(storage.join(self.folder, "logs", str(node), "combined.log"), text)


class Scheduler(Protocol):
    """One job on one scheduler. Any method but ``preview`` may raise ``Unanswered``."""

    def preview(self, app: AppDef) -> str:
        """What ``submit`` would send, less any secret. This asks the scheduler nothing."""

    def submit(self, app: AppDef) -> str:
        """Returns the job's handle: the id by which the scheduler's own tools know it."""

    def find(self) -> str | None:
        """The handle of the job with this name, if it was ever submitted and is still known."""

    def status(self, handle: str) -> JobStatus: ...

    def terminate(self, handle: str) -> None:
        """Send SIGTERM and return. The job's agents end their ranks after the grace period."""

    def cancel(self, handle: str) -> None:
        """End the job, with no more time to save than the scheduler gives by itself."""

    def collect(self, handle: str) -> None:
        """Bring an ended job's logs into its folder, and free what the scheduler holds of it."""


def scheduler_for(job: Job) -> Scheduler:
    """The job's scheduler, imported on demand because each has its own client library."""
    match job.launch.scheduler:
        case "local":
            from components.schedulers.local import Local

            return Local(job)
        case "docker":
            from components.schedulers.docker import Docker

            return Docker(job)
        case "slurm":
            from components.schedulers.slurm import Slurm

            return Slurm(job)
        case "kubernetes":
            from components.schedulers.kubernetes import Kubernetes

            return Kubernetes(job)
