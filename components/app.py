"""The TorchX app that runs a stage: one replica for each node."""

import os
import random
import socket
import sys

from torchx import specs

from clickmill.spec import Spec
from clickmill.training.agent import LOOPBACK, pack
from clickmill.training.launch import LaunchConfig

#: Every container has its own ports. Slurm's jobs share a node's, so they draw one that the
#: kernel never hands out by itself, and a collision is a fault that the restart cures.
_CONTAINER_PORT = 29500
_SHARED_PORTS = (20000, 29000)


def stage_app(spec: Spec, job: str) -> specs.AppDef:
    """Unlike ``dist.ddp`` this builds no shell line, so a path may hold any character."""
    launch = spec.recipe.launch.for_stage(spec.stage)
    # Slurm and Docker count in MiB, and Kubernetes in MB.
    unit = 10**6 if launch.scheduler == "kubernetes" else 2**20
    memory = max(round(launch.memory_gb * 1e9 / unit), 1) if launch.memory_gb else -1
    # The user's folder may hold modules with the same names as ours.
    env = {"PYTHONSAFEPATH": "1"}
    if launch.scheduler in ("docker", "kubernetes"):
        env["HOME"] = "/tmp"  # A container may run under our uid, which has no home in the image.
    role = specs.Role(
        name="node",
        image=str(launch.image) if launch.in_containers else sys.prefix,
        entrypoint="python" if launch.in_containers else sys.executable,
        args=["-m", "clickmill.training.agent", pack(spec.location), pack(job), *_meeting(launch)],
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


def _meeting(launch: LaunchConfig) -> list[str]:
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
