"""Checks ``[launch]`` before any work is done, and refuses a job that cannot run."""

import os
import re
from importlib import util
from pathlib import PurePosixPath
from urllib.parse import urlsplit

from clickmill import storage
from clickmill.config.launch import VARIABLE, LaunchConfig
from clickmill.config.recipe import Recipe, is_uri
from clickmill.core.errors import UserError
from clickmill.fbgemm import pip

_LOOPBACK = re.compile(r"localhost|127\.[\d.]+|::1")
#: The settings that only some schedulers can honour.
_HONOURED_BY = {
    "cpus": ("docker", "slurm", "kubernetes"),
    "shared_memory_gb": ("docker", "kubernetes"),
    **dict.fromkeys(("queue", "cpu_queue"), ("slurm", "kubernetes")),
    **dict.fromkeys(("image", "mounts"), ("docker", "slurm", "kubernetes")),
    "sbatch": ("slurm",),
    **dict.fromkeys(("rdma_resource", "rdma_devices"), ("kubernetes",)),
    **dict.fromkeys(("namespace", "service_account", "node_selector"), ("kubernetes",)),
}


def check_launch(recipe: Recipe, store: str) -> None:
    """Raise if ``[launch]`` lacks something, or its jobs could not reach the store."""
    launch = recipe.launch
    if launch.scheduler in ("docker", "kubernetes") and launch.image is None:
        raise UserError(
            f"The {launch.scheduler} scheduler needs launch.image. Build one from clickmill's "
            "Dockerfile."
        )
    reason = recipe.needs_torchrec()
    if reason and launch.scheduler == "local" and util.find_spec("torchrec") is None:
        raise UserError(
            f"{reason} needs TorchRec, which is not installed. Do without that, or install "
            "clickmill in full, in an environment of its own."
        )
    if launch.scheduler == "kubernetes":
        _check_kubernetes(launch)
    if launch.scheduler == "slurm":
        _check_slurm(launch, store)
    if launch.in_containers:
        _check_containers_reach(recipe, store)


def check_secrets(launch: LaunchConfig) -> None:
    """Raise if a variable in ``launch.secrets`` is unset. Dry runs skip this check."""
    for number, name in enumerate(launch.secrets, 1):
        if launch.scheduler != "kubernetes" and name not in os.environ:
            shown = name if re.fullmatch(VARIABLE, name) and name.isupper() else f"entry {number}"
            raise UserError(
                f"launch.secrets: {shown} is not a variable that is set here. With the "
                f"{launch.scheduler} scheduler, list variables and export them before the run."
            )


def remarks(launch: LaunchConfig) -> list[str]:
    """Notes on settings that the scheduler ignores, or that may not do what the user expects."""
    notes, default = [], LaunchConfig()
    ignored = [
        f"launch.{name}"
        for name, schedulers in _HONOURED_BY.items()
        if launch.scheduler not in schedulers and getattr(launch, name) != getattr(default, name)
    ]
    if ignored:
        notes.append(f"The {launch.scheduler} scheduler has no use for {', '.join(ignored)}.")
    if launch.scheduler != "local" and launch.device == "auto" and not launch.gpus:
        notes.append("The job asks for no GPUs. Set launch.device to cuda, or to cpu to say so.")
    if launch.gpu_type and launch.scheduler != "slurm":
        notes.append(
            f"The {launch.scheduler} scheduler cannot ask for launch.gpu_type, which then only "
            "guides the sharding plan."
        )
    gpu_pods = launch.scheduler == "kubernetes" and launch.gpus and launch.nodes > 1
    if gpu_pods and launch.rdma_resource is None:
        notes.append("Without launch.rdma_resource, the GPU nodes will talk over TCP.")
    return notes


def _check_kubernetes(launch: LaunchConfig) -> None:
    if util.find_spec("kubernetes") is None:
        raise UserError(
            "The kubernetes scheduler needs an extra. In a clone of clickmill: "
            f"{pip('install')} '.[kubernetes]'"
        )
    if str(launch.image).startswith("sha256:"):
        raise UserError("launch.image is a local image id. Push it, and give the registry's name.")
    if not all(re.fullmatch(r"[a-z0-9][a-z0-9.-]*", name) for name in launch.secrets):
        raise UserError(
            "With Kubernetes, launch.secrets names Secrets, such as clickmill-s3, and not "
            "variables. Each key of a Secret becomes a variable."
        )


def _check_slurm(launch: LaunchConfig, store: str) -> None:
    # Slurm reads the whole path of a log as a pattern, the job's folder included.
    folder = store if storage.is_local(store) else os.environ.get("CLICKMILL_WORKDIR", "")
    if re.search(r"[%\\]", folder):
        raise UserError(
            f"Slurm cannot write logs under {folder!r}, because of the '%' or '\\' in it. Give "
            "another --workdir."
        )
    if launch.gpus and re.search(r"(^|,)(gres[:/])?gpu\b", launch.sbatch.get("gres", "")):
        raise UserError(
            "launch.sbatch.gres asks for GPUs, which Slurm refuses beside the job's own "
            "--gpus-per-node. Remove it, and name the kind of GPU in launch.gpu_type."
        )
    if launch.mounts and launch.image is None:
        raise UserError("With Slurm, launch.mounts needs launch.image. Set both, or neither.")
    for mount in launch.mounts:
        if not mount.source.startswith("/") or "," in mount.source + mount.target:
            raise UserError(
                f"launch.mounts: Slurm cannot mount {mount.source!r}. Give a folder on the nodes, "
                "with no comma in either path."
            )


def _check_containers_reach(recipe: Recipe, store: str) -> None:
    launch = recipe.launch
    if storage.is_local(store) and not _is_mounted(launch, store, writable=True):
        raise UserError(
            f"The job's containers cannot write to the stage store, {store!r}. Set "
            "CLICKMILL_STORE=s3://BUCKET/PREFIX, or add a folder that holds it to launch.mounts, "
            "with that folder's path as the target."
        )
    endpoint = launch.env.get("AWS_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT_URL", "")
    own_network = launch.scheduler != "slurm" and not storage.is_local(store)
    if own_network and _LOOPBACK.fullmatch(urlsplit(endpoint).hostname or ""):
        raise UserError(
            "AWS_ENDPOINT_URL is a loopback address, which in a container is the container itself. "
            "Set launch.env.AWS_ENDPOINT_URL to the address by which containers reach the server."
        )
    for setting in ("resume_from", "warm_start"):
        path = getattr(recipe.train, setting)
        if path and not is_uri(path) and not _is_mounted(launch, path, writable=False):
            raise UserError(
                f"The job's containers cannot read train.{setting}, {path!r}. Add a folder that "
                "holds it to launch.mounts, with that folder's path as the target."
            )


def _is_mounted(launch: LaunchConfig, path: str, writable: bool) -> bool:
    """Whether containers find the same files under the same path."""
    enclosing = [each for each in launch.mounts if PurePosixPath(path).is_relative_to(each.target)]
    if not enclosing:
        return False
    nearest = max(enclosing, key=lambda mount: len(mount.target))
    source, target = nearest.source, nearest.target
    # Only with Docker is the source on this machine. A volume may be mounted here at the target.
    here = launch.scheduler == "docker" and os.path.isabs(source) and os.path.exists(source)
    if here and not (os.path.exists(target) and os.path.samefile(source, target)):
        return False
    return not (writable and nearest.read_only)
