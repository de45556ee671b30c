"""``python -m clickmill.dlrm FLAGS``, which also works under torchrun and TorchX's ``dist.ddp``.

A run has stages that are no work for several ranks, and starts its own job for training. So the
first process becomes the command, for as many ranks as were asked for, and the others end.
"""

import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from clickmill.core.process import installed_command

_OF_TORCHRUN = (
    *("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE"),
    *("ROLE_", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_"),
)


def become(command: str, words: Sequence[str]) -> NoReturn:
    """Replace this process with ``clickmill COMMAND WORDS``, which must take ``--set``."""
    ranks = os.environ.get("WORLD_SIZE", "1")
    if (here := os.environ.get("LOCAL_WORLD_SIZE", ranks)) != ranks:
        print(
            f"Error: clickmill starts the nodes of a job itself. Run `clickmill {command}` once, "
            f"with --set launch.nodes={int(ranks) // int(here)} --set launch.procs_per_node={here} "
            "and a launch.scheduler.",
            file=sys.stderr,
        )
        sys.exit(2)
    if os.environ.get("RANK", "0") != "0":
        sys.exit(0)
    # The job's own ranks would take these for theirs.
    env = {name: value for name, value in os.environ.items() if not name.startswith(_OF_TORCHRUN)}
    if ranks != "1" and env.get("OMP_NUM_THREADS") == "1":
        del env["OMP_NUM_THREADS"]  # torchrun's default; the job divides the cores itself.
    program = installed_command()
    launch = ["--set", f"launch.procs_per_node={ranks}"] * (ranks != "1")
    os.execvpe(program, [program, command, *launch, *words], env)


if __name__ == "__main__":
    become("dlrm", sys.argv[1:])
