"""The recipe's ``[launch]`` section."""

import posixpath
import re
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, ValidationInfo, field_validator

from clickmill.config.section import Section

VARIABLE = r"[A-Za-z_][A-Za-z0-9_]*"
_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]*"
_NAME_RULE = "letters, digits, '_', '.' and '-'"
#: These go into sbatch's header and Kubernetes' names, where there is no quoting to rely on.
_FORMS = {
    "queue": (rf"{_NAME}(,{_NAME})*", _NAME_RULE),
    "cpu_queue": (rf"{_NAME}(,{_NAME})*", _NAME_RULE),
    "namespace": (r"[a-z0-9]([a-z0-9-]*[a-z0-9])?", "small letters, digits and '-'"),
    "gpu_type": (_NAME, _NAME_RULE),
    "rdma_resource": (rf"[a-z0-9][a-z0-9.-]*/{_NAME}", "a resource such as rdma/ib"),
    "service_account": (_NAME, _NAME_RULE),
    "image": (r"[A-Za-z0-9/][A-Za-z0-9_.:/@#+-]*", "a name such as registry.example/clickmill:1"),
}


class Mount(Section):
    """A folder or volume that a job's containers see."""

    source: str
    """A folder on the host, or the name of a Docker volume or a Kubernetes claim."""
    target: str
    """Where the container sees it."""
    read_only: bool = False
    """Forbid writing to it."""

    @field_validator("source", "target")
    @classmethod
    def _is_a_place(cls, place: str, info: ValidationInfo) -> str:
        if place.startswith("/") and place.isprintable() and ":" not in place:
            return posixpath.normpath(place)
        if info.field_name == "source" and re.fullmatch(_NAME, place):
            return place
        volume = ", or a volume's name" if info.field_name == "source" else ""
        raise ValueError(
            f"{place!r} cannot be mounted; give an absolute path without ':' or line breaks{volume}"
        )


class LaunchConfig(Section):
    """Where training runs. It is in no stage key, though other hardware rounds differently."""

    #: A job's size and time limits. Every other field affects which code runs, and as which user.
    adjustable: ClassVar[frozenset[str]] = frozenset(
        {"nodes", "procs_per_node", "device", "cpus", "memory_gb", "gpu_memory_gb"}
        | {"shared_memory_gb", "time_limit_minutes", "max_restarts", "timeout_seconds"}
        | {"max_queue_minutes"}
    )

    scheduler: Literal["local", "docker", "slurm", "kubernetes"] = "local"
    """The TorchX scheduler."""
    nodes: int = Field(default=1, ge=1)
    """Number of nodes."""
    procs_per_node: int = Field(default=1, ge=1)
    """Ranks on each node. With CUDA, one for each GPU."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """cuda: ask for a GPU for each rank. auto: on this machine, CUDA where there are GPUs;
    elsewhere, CUDA if gpu_memory_gb is set."""
    cpus: int | None = Field(default=None, ge=1)
    """CPUs of a node. Default: the scheduler's default."""
    memory_gb: float | None = Field(default=None, gt=0)
    """Host memory of a node. Default: this machine's, or the scheduler's default."""
    gpu_memory_gb: float | None = Field(default=None, gt=0)
    """Memory of one GPU. Default: as found."""
    gpu_type: str | None = None
    """Slurm's name for the kind of GPU, such as h100. Default: any."""
    shared_memory_gb: float | None = Field(default=None, gt=0)
    """Size of a container's /dev/shm. Default: its memory."""
    time_limit_minutes: int | None = Field(default=None, ge=1)
    """A job this old saves a checkpoint and is restarted."""
    max_queue_minutes: float | None = Field(default=None, gt=0)
    """A job that waits this long to start is cancelled, and the run fails."""
    max_restarts: int = Field(default=3, ge=0)
    """Restarts from the last checkpoint after a fault."""
    timeout_seconds: float = Field(default=900, gt=0)
    """A job that makes no progress for this long has hung."""
    jobs: list[Literal["evaluate", "quantize", "export"]] = Field(default=[])
    """Stages besides train that run as jobs. They use no GPU."""
    queue: str | None = None
    """The Slurm partition or Volcano queue. Default: the default one."""
    cpu_queue: str | None = None
    """The same, for the stages in jobs. Default: queue."""
    image: str | None = None
    """The container image. With Slurm it is optional, and needs Pyxis."""
    mounts: list[Mount] = Field(default=[])
    """What the containers see of the host."""
    env: dict[str, str] = Field(default={})
    """Variables for the job. They are recorded, so none may be secret."""
    secrets: list[str] = Field(default=[])
    """Names, never values: of Kubernetes Secrets, or else of variables to hand on."""
    sbatch: dict[str, str] = Field(default={})
    """More options for sbatch, such as account = "ads". "" is a flag."""
    namespace: str = "clickmill"
    """The Kubernetes namespace."""
    service_account: str | None = None
    """The pods' service account. Default: the namespace's default."""
    node_selector: dict[str, str] = Field(default={})
    """Labels of the Kubernetes nodes that may train."""
    rdma_resource: str | None = None
    """The Kubernetes resource that gives a training pod InfiniBand or RoCE, such as rdma/ib.
    Without one, GPU nodes talk over TCP."""
    rdma_devices: int = Field(default=1, ge=1)
    """How many of it each pod asks for."""

    @field_validator(*_FORMS)
    @classmethod
    def _is_a_name(cls, name: str | None, info: ValidationInfo) -> str | None:
        form, rule = _FORMS[str(info.field_name)]
        if name is not None and not re.fullmatch(form, name):
            raise ValueError(f"{name!r} is not a valid name; use {rule}")
        return name

    @field_validator("secrets", mode="before")
    @classmethod
    def _are_references(cls, names: Any) -> Any:
        # The message leaves the input out, because it may well be the secret itself.
        if not isinstance(names, list) or not all(re.fullmatch(_NAME, str(n)) for n in names):
            raise ValueError('give a list of names and no values, such as ["clickmill-s3"]')
        return names

    @field_validator("env")
    @classmethod
    def _are_plain_variables(cls, env: dict[str, str]) -> dict[str, str]:
        for name, value in env.items():
            if not re.fullmatch(VARIABLE, name) or "\0" in value:
                raise ValueError(f"{name!r} cannot be a variable; use letters, digits and '_'")
            if re.search(r"(^|_)(SECRET|PASSWORD|TOKEN|KEY)(_|$)", name.upper()):
                raise ValueError(f"{name} would be recorded with the run; use launch.secrets")
        return env

    @field_validator("sbatch")
    @classmethod
    def _are_plain_options(cls, options: dict[str, str]) -> dict[str, str]:
        for name, value in options.items():
            if not re.fullmatch(r"[a-z][a-z-]+=[\w.,:=+&|*@/%\[\]()-]*", f"{name}={value}"):
                raise ValueError(
                    f"{name!r} = {value!r} cannot go in sbatch's header; give a long option "
                    "without its dashes, and a value without spaces, quotes, '$' or '#'"
                )
        return options

    @property
    def world_size(self) -> int:
        return self.nodes * self.procs_per_node

    @property
    def gpus(self) -> int:
        """The GPUs that a job requests on each node."""
        described = self.device == "auto" and self.gpu_memory_gb is not None
        return self.procs_per_node if self.device == "cuda" or described else 0

    @property
    def in_containers(self) -> bool:
        return self.scheduler != "local" and self.image is not None

    def for_stage(self, stage: str) -> Self:
        """These settings as they apply to one stage's job."""
        changes: dict[str, Any] = {}
        if self.scheduler != "local":
            # A job must not take GPUs that it finds on a node but was not given.
            changes["device"] = "cuda" if self.gpus else "cpu"
        if stage != "train":
            changes |= {"device": "cpu", "queue": self.cpu_queue or self.queue, "node_selector": {}}
            changes["rdma_resource"] = None
        if stage not in ("train", "evaluate"):
            changes |= {"nodes": 1, "procs_per_node": 1}
        return self.model_copy(update=changes)
