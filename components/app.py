"""Builds the TorchX apps: one runs a stage on every node, the other a whole command."""

import os
import random
import socket
import sys
from collections.abc import Sequence

from torchx import specs

from clickmill import storage
from clickmill.config.launch import LaunchConfig
from clickmill.config.recipe import Recipe
from clickmill.core.process import installed_command
from clickmill.core.stage_names import STAGES
from clickmill.operations.job import agent
from clickmill.operations.job.agent import LOOPBACK, MIN_GRACE_SECONDS
from clickmill.operations.job.worker import pack
from clickmill.storage.store import Spec
from components.preflight import check_launch
from components.schedulers import Job, scheduler_for

#: Node 0's rendezvous port. A container has its own ports. Slurm jobs share a node's, so each picks
#: one at random below the ephemeral range, and a collision only causes a restart.
_CONTAINER_PORT = 29500
_SHARED_PORTS = (20000, 29000)
#: The write speed assumed for a node, even on slow shared storage, in bytes a second.
_WRITE_SPEED = 200e6
#: With more nodes than this, the storage is assumed to limit the write speed.
_MAX_WRITERS = 5
_VOCABULARY_BYTES_PER_ID = 27


def stage_app(spec: Spec, job: str) -> specs.AppDef:
    """The app that runs a stage. Unlike ``dist.ddp`` it uses no shell, so any path is safe."""
    launch = spec.recipe.launch.for_stage(spec.stage)
    # Slurm and Docker count in MiB, and Kubernetes in MB.
    unit = 10**6 if launch.scheduler == "kubernetes" else 2**20
    memory = max(round(launch.memory_gb * 1e9 / unit), 1) if launch.memory_gb else -1
    # The user's folder may hold modules with the same names as ours.
    env = {"PYTHONSAFEPATH": "1"}
    if launch.scheduler in ("docker", "kubernetes"):
        env["HOME"] = "/tmp"  # A container may run under our uid, which has no home in the image.
    options = _rendezvous_options(launch)
    if (grace := grace_seconds(spec)) > MIN_GRACE_SECONDS:
        options.append(f"--grace={grace}")
    role = specs.Role(
        name="node",
        image=str(launch.image) if launch.in_containers else sys.prefix,
        entrypoint="python" if launch.in_containers else sys.executable,
        args=["-m", agent.__name__, pack(spec.location), pack(job), *options],
        env=env,
        num_replicas=launch.nodes,
        resource=specs.Resource(cpu=launch.cpus or -1, gpu=launch.gpus, memMB=memory),
        mounts=[
            specs.BindMount(mount.source, mount.target, mount.read_only)
            if mount.source.startswith("/")
            else specs.VolumeMount(mount.source, mount.target, mount.read_only)
            for mount in launch.mounts
        ],
    )
    return specs.AppDef(name=f"clickmill-{spec.stage}", roles=[role])


def grace_seconds(spec: Spec) -> int:
    """How long a job gets after SIGTERM: enough to write its best and its newest checkpoint."""
    if spec.stage != "train":
        return MIN_GRACE_SECONDS
    recipe, dim = spec.recipe, spec.recipe.model.embedding_dim
    rows = sum(_table_rows(spec).values())
    rehearsal_sums = dim if (recipe.train.rehearsals or 0) > 1 else 0
    size = rows * 4 * (dim + recipe.train.table_state_values(dim) + rehearsal_sums)
    if recipe.features.ids == "vocabulary":
        size += rows * _VOCABULARY_BYTES_PER_ID
    # The local and Docker launchers' nodes share one machine's disk.
    writers = recipe.launch.nodes if recipe.launch.scheduler in ("slurm", "kubernetes") else 1
    return MIN_GRACE_SECONDS + int(2 * size / (min(writers, _MAX_WRITERS) * _WRITE_SPEED))


def _table_rows(spec: Spec) -> dict[str, int]:
    """Each table's rows. A dry run has no features stage, so it uses the recipe's limits."""
    if "features" in spec.inputs:
        return spec.manifests.features.tables
    from clickmill.modeling.features.fitting import largest_tables

    features = spec.recipe.features
    if features.ids == "vocabulary" and features.max_ids is None:
        return {}
    return largest_tables(features, spec.recipe.columns)


def _rendezvous_options(launch: LaunchConfig) -> list[str]:
    """The agent's arguments that say which node it is, and where to find node 0."""
    node, host = f"--node={specs.macros.replica_id}", f"--host-in={specs.macros.rank0_env}"
    if launch.scheduler == "local":
        # Jobs on one machine would collide on a fixed port.
        with socket.create_server((LOOPBACK, 0)) as probe:
            return [node, f"--parent={os.getpid()}", f"--port={probe.getsockname()[1]}"]
    if launch.nodes == 1:
        return []
    if launch.scheduler == "slurm":
        return ["--node-in=SLURM_NODEID", host, f"--port={random.randrange(*_SHARED_PORTS)}"]
    return [node, host, f"--port={_CONTAINER_PORT}"]


def command_app(
    command: str,
    args: Sequence[str],
    resource: specs.Resource,
    image: str | None,
    env: dict[str, str] | None,
    mounts: list[str] | None,
) -> specs.AppDef:
    """The app that runs ``clickmill COMMAND ARGS`` on one node."""
    role = specs.Role(
        name=command,
        image=image or sys.prefix,
        entrypoint="clickmill" if image else installed_command(),
        args=[command, *map(escape_macros, args)],
        env={name: escape_macros(value) for name, value in (env or {}).items()},
        resource=resource,
        mounts=specs.parse_mounts(mounts) if mounts else [],
    )
    return specs.AppDef(name=f"clickmill-{command}", roles=[role])


def escape_macros(text: str) -> str:
    """Double each dollar sign, or TorchX would expand ${macros} in arguments and variables."""
    return text.replace("$", "$$")


def preview_jobs(recipe: Recipe, store: str, until: str = "export") -> dict[str, str]:
    """Each job's script or manifest, by stage. This reads no data and contacts no scheduler.

    A stage's key and attempt depend on the data, so the paths have KEY and ATTEMPT in their place.
    """
    check_launch(recipe, store)
    previews = {}
    for stage in STAGES:
        if stage in ("train", *recipe.launch.jobs):
            spec = Spec(stage, recipe, store, storage.join(store, stage, "KEY", "ATTEMPT"))
            name, launch = f"clickmill-{stage}-dry-run", recipe.launch.for_stage(stage)
            job = Job(name, launch, spec.path("jobs", "1"), grace_seconds(spec))
            previews[stage] = scheduler_for(job).preview(stage_app(spec, job.folder)).rstrip("\n")
        if stage == until:
            break
    return previews
