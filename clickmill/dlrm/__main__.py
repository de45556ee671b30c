"""``python -m clickmill.dlrm FLAGS``, which also works under torchrun and TorchX's ``dist.ddp``.

A run starts its own training job, and its other stages need only one process. So rank 0 execs
``clickmill dlrm`` with the requested number of ranks, and the other ranks exit.
"""

import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from clickmill.core.process import installed_command

_TORCHRUN_ENV = (
    *("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE"),
    *("ROLE_", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_"),
)


def main(flags: Sequence[str]) -> NoReturn:
    """Replace this process with ``clickmill dlrm FLAGS``."""
    ranks = os.environ.get("WORLD_SIZE", "1")
    if (here := os.environ.get("LOCAL_WORLD_SIZE", ranks)) != ranks:
        print(
            "Error: clickmill starts the nodes of a job itself. Run `clickmill dlrm` once, "
            f"with --set launch.nodes={int(ranks) // int(here)} --set launch.procs_per_node={here} "
            "and a launch.scheduler.",
            file=sys.stderr,
        )
        sys.exit(2)
    if os.environ.get("RANK", "0") != "0":
        sys.exit(0)
    # The training job's ranks would inherit torchrun's variables and be misled by them.
    env = {name: value for name, value in os.environ.items() if not name.startswith(_TORCHRUN_ENV)}
    if ranks != "1" and env.get("OMP_NUM_THREADS") == "1":
        del env["OMP_NUM_THREADS"]  # torchrun's default; the job divides the cores itself.
    program = installed_command()
    launch = [] if ranks == "1" else ["--set", f"launch.procs_per_node={ranks}"]
    os.execvpe(program, [program, "dlrm", *launch, *flags], env)


if __name__ == "__main__":
    main(sys.argv[1:])
