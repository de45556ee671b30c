"""The TorchX app that trains: one replica for each node."""

import os
import socket
import sys

from torchx import specs

from clickmill.spec import Spec
from clickmill.training.agent import LOOPBACK


def training_app(spec: Spec, job: str) -> specs.AppDef:
    """Unlike ``dist.ddp`` this builds no shell line, so a path may hold any character."""
    launch = spec.recipe.launch
    # TorchX expands ${macros} in arguments; a doubled dollar sign is a plain one.
    paths = [path.replace("$", "$$") for path in (spec.location, job)]
    arguments = [*paths, f"--node={specs.macros.replica_id}", f"--parent={os.getpid()}"]
    # Jobs on one machine would collide on a fixed port.
    with socket.create_server((LOOPBACK, 0)) as probe:
        arguments.append(f"--port={probe.getsockname()[1]}")
    role = specs.Role(
        name="node",
        image=sys.prefix,
        entrypoint=sys.executable,
        args=["-m", "clickmill.training.agent", *arguments],
        # The user's folder may hold modules with the same names as ours.
        env={"PYTHONSAFEPATH": "1"},
        num_replicas=launch.nodes,
    )
    return specs.AppDef(name="clickmill-train", roles=[role])
