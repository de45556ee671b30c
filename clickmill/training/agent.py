"""One node of a training job. TorchX starts this, and it runs the node's ranks under torchrun."""

import argparse
import os
import signal
import socket
import time

from clickmill.resources import cores
from clickmill.spec import Spec
from clickmill.training.failures import Failure, record, record_exception
from clickmill.training.launch import LaunchConfig
from clickmill.training.lifetime import die_with

LOOPBACK = "127.0.0.1"
_LEAST_JOIN_SECONDS = 120


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spec", help="the stage's spec file")
    parser.add_argument("job", help="the folder of this launch, for its failures")
    parser.add_argument("--node", type=int, default=0, help="this node's number")
    parser.add_argument("--host", default=LOOPBACK, help="where node 0 is")
    parser.add_argument("--port", type=int, required=True, help="where node 0 listens")
    parser.add_argument("--parent", type=int, help="end when this process does")
    arguments = parser.parse_args()
    if arguments.parent:
        die_with(arguments.parent)

    # Imported only now, because this takes seconds in which the launcher could die unnoticed.
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    who = f"node {arguments.node}"
    try:
        launch = Spec.read(arguments.spec).recipe.launch
        if launch.scheduler == "local":
            _share_machine(launch, arguments.node)
        if arguments.host == LOOPBACK:
            _store = _stay_on_loopback(arguments.node, arguments.port)
        torchrun.run(torchrun.parse_args(_torchrun_arguments(arguments, launch)))
    except ChildFailedError as error:
        # torchrun itself sends SIGTERM to the survivors, so that is the least telling ending.
        rank, ended = min(
            error.failures.items(), key=lambda f: f[1].exitcode in (1, -signal.SIGTERM)
        )
        kind = "peer" if ended.exitcode == 1 else "died"
        record(arguments.job, Failure(kind, who, _describe(rank, ended.exitcode), time.time()))
        raise SystemExit(1) from None
    except SignalException as error:
        record(arguments.job, Failure("peer", who, f"{who} got {error.sigval.name}", time.time()))
        raise SystemExit(1) from None
    except Exception as error:
        record_exception(arguments.job, who, error)
        raise


def _torchrun_arguments(arguments: argparse.Namespace, launch: LaunchConfig) -> list[str]:
    return [
        f"--nnodes={launch.nodes}",
        f"--nproc-per-node={launch.procs_per_node}",
        f"--node-rank={arguments.node}",
        f"--rdzv-endpoint={arguments.host}:{arguments.port}",
        f"--rdzv-conf=timeout={max(round(launch.timeout_seconds), _LEAST_JOIN_SECONDS)}",
        "--module",
        "clickmill.training.worker",
        # Like TorchX, torchrun expands ${macros}; a doubled dollar sign is a plain one.
        *(path.replace("$", "$$") for path in (arguments.spec, arguments.job)),
        f"--parent={os.getpid()}",
    ]


def _stay_on_loopback(node: int, port: int) -> object:
    """Keep a job on one machine off its network. The result must live as long as the job."""
    from torch.distributed import TCPStore

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if node != 0:
        return None
    # torchrun's store would listen on every interface, but it adopts one that is already there.
    listener = socket.create_server((LOOPBACK, port)).detach()
    return TCPStore(LOOPBACK, port, is_master=True, multi_tenant=True, master_listen_fd=listener)


def _share_machine(launch: LaunchConfig, node: int) -> None:
    """Divide one machine's cores and GPUs among the nodes that the local scheduler puts on it."""
    from clickmill.training.devices import choose_device

    os.environ.setdefault("OMP_NUM_THREADS", str(max(cores() // launch.world_size, 1)))
    # Idle OpenMP threads spin for milliseconds, which starves the others on a busy machine.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    if launch.nodes > 1 and choose_device(launch, launch.world_size) == "cuda":
        every = ",".join(map(str, range(launch.world_size)))
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES", every).split(",")
        mine = gpus[node * launch.procs_per_node :][: launch.procs_per_node]
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(mine)


def _describe(rank: int, status: int) -> str:
    if status >= 0:
        return f"rank {rank} exited with status {status}"
    hint = ", perhaps for lack of memory" if status == -signal.SIGKILL else ""
    return f"rank {rank} was killed by {signal.Signals(-status).name}{hint}"


if __name__ == "__main__":
    main()
