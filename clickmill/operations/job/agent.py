"""The agent: the process that TorchX starts on each node, to run and watch that node's ranks."""

import argparse
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from clickmill.config.launch import LaunchConfig
from clickmill.core.errors import ClickmillError
from clickmill.core.process import die_with
from clickmill.core.resources import cores, keep_compiled_code, limit_spinning
from clickmill.operations.job import worker
from clickmill.operations.job.worker import Failure, Kind, pack, read_failures, record, unpack
from clickmill.storage.store import Spec

LOOPBACK = "127.0.0.1"
#: The start of ``Failure.who`` when the job has reached its time limit.
CLOCK = "the clock"
#: The time between SIGTERM and SIGKILL that torchrun and Slurm allow by default.
MIN_GRACE_SECONDS = 30
_MIN_RENDEZVOUS_SECONDS = 120
_WATCH_SECONDS = 15
_ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
#: The kind and the message of a failure.
_Exit = tuple[Kind, str]


def main() -> None:
    arguments = _parse_arguments()
    if arguments.parent:
        die_with(arguments.parent)
    # A container's first process ignores SIGTERM unless it has a handler. torchrun's comes later.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    if arguments.grace > MIN_GRACE_SECONDS:
        threading.Thread(target=_exit_when_job_fails, args=[arguments.job], daemon=True).start()

    keep_compiled_code()
    limit_spinning()
    who = f"node {arguments.node}"
    try:
        spec = Spec.read(arguments.spec)
        launch = spec.recipe.launch.for_stage(spec.stage)
        _share_machine(launch, arguments.node)
        if launch.time_limit_minutes and launch.scheduler in ("local", "docker"):
            _stop_after(launch.time_limit_minutes, arguments.job, who)
        if launch.world_size == 1:
            failed = _run_single_rank(arguments)
        else:
            failed = _run_under_torchrun(arguments, launch)
    except Exception as error:
        worker.record_exception(arguments.job, who, error)
        raise
    if failed:
        kind, message = failed
        record(arguments.job, Failure(kind, who, message))
        raise SystemExit(1)


def _run_under_torchrun(arguments: argparse.Namespace, launch: LaunchConfig) -> _Exit | None:
    # A late import: it takes seconds, in which the launcher could otherwise die unnoticed.
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    if arguments.host == LOOPBACK:
        store = _stay_on_loopback(arguments.node, arguments.port)
        arguments.port = store.port if store else arguments.port
    options = [
        f"--nnodes={launch.nodes}",
        f"--nproc-per-node={launch.procs_per_node}",
        f"--node-rank={arguments.node}",
        f"--rdzv-endpoint={arguments.host}:{arguments.port}",
        f"--rdzv-conf=timeout={max(round(launch.timeout_seconds), _MIN_RENDEZVOUS_SECONDS)}",
        f"--shutdown-timeout={arguments.grace}",
    ]
    try:
        torchrun.run(torchrun.parse_args([*options, "--module", *_worker_arguments(arguments)]))
    except ChildFailedError as error:
        # torchrun sends SIGTERM to the surviving ranks, so prefer a rank that ended otherwise.
        statuses = {rank: failure.exitcode for rank, failure in error.failures.items()}
        rank = min(statuses, key=lambda rank: statuses[rank] in (1, -signal.SIGTERM))
        return _describe_exit(rank, statuses[rank])
    except SignalException as error:
        return "peer", f"node {arguments.node} got {error.sigval.name}"
    return None


def _run_single_rank(arguments: argparse.Namespace) -> _Exit | None:
    """Run the only rank as a subprocess, which saves the seconds of importing torchrun."""
    env = _ON_LOOPBACK | os.environ | dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK"), "0")
    env |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), "1")
    command = [sys.executable, "-u", "-m", *_worker_arguments(arguments)]
    rank = subprocess.Popen(command, env=env, start_new_session=True)
    received: list[signal.Signals] = []

    def forward(number: int, _: object) -> None:
        received.append(signal.Signals(number))
        rank.send_signal(number)

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, forward)
    while not received and rank.poll() is None:
        time.sleep(0.05)
    try:
        status = rank.wait(arguments.grace)
    except subprocess.TimeoutExpired:
        rank.kill()
        status = rank.wait()
    if received:
        return "peer", f"node 0 got {received[0].name}"
    return _describe_exit(0, status) if status else None


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spec", type=unpack, help="the stage's spec file")
    parser.add_argument("job", type=unpack, help="the folder of this launch, for its failures")
    parser.add_argument("--node", type=int, default=0, help="this node's number")
    parser.add_argument("--node-in", help="a variable that holds that number")
    parser.add_argument("--host", default=LOOPBACK, help="where node 0 is")
    parser.add_argument("--host-in", help="a variable that holds that address")
    parser.add_argument("--port", type=int, default=0, help="where node 0 listens")
    parser.add_argument(
        "--grace", type=int, default=MIN_GRACE_SECONDS, help="seconds to save after SIGTERM"
    )
    parser.add_argument("--parent", type=int, help="end when this process does")
    arguments = parser.parse_args()
    for variable in filter(None, (arguments.node_in, arguments.host_in)):
        if not os.environ.get(variable):
            parser.error(f"the scheduler did not set {variable}")
    if arguments.node_in:
        arguments.node = int(os.environ[arguments.node_in])
    if arguments.host_in:
        arguments.host = os.environ[arguments.host_in]
    return arguments


def _worker_arguments(arguments: argparse.Namespace) -> list[str]:
    return [worker.__name__, pack(arguments.spec), pack(arguments.job), str(os.getpid())]


def _stay_on_loopback(node: int, port: int) -> Any:
    """Keep a one-machine job on loopback. Returns node 0's store, which must outlive the job."""
    from torch.distributed import TCPStore

    os.environ.update(_ON_LOOPBACK | os.environ)
    if node != 0:
        return None
    # torchrun's store would listen on every interface, but it adopts one that is already there.
    server = socket.create_server((LOOPBACK, port))
    port, listener = server.getsockname()[1], server.detach()
    return TCPStore(LOOPBACK, port, is_master=True, multi_tenant=True, master_listen_fd=listener)


def _share_machine(launch: LaunchConfig, node: int) -> None:
    """Divide the cores among the ranks, and the GPUs among nodes on the same machine."""
    local = launch.scheduler == "local"
    shared = local or (launch.scheduler == "docker" and launch.cpus is None)
    ranks = launch.world_size if shared else launch.procs_per_node
    # Not every Slurm binds a job to the CPUs that it was given.
    given = cores() if local else min(cores(), launch.cpus or cores())
    os.environ.setdefault("OMP_NUM_THREADS", str(max(given // ranks, 1)))
    if not local or launch.nodes == 1:
        return
    from clickmill.modeling.training.ranks.world import choose_device

    if choose_device(launch, launch.world_size) == "cuda":
        all_gpus = ",".join(map(str, range(launch.world_size)))
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES", all_gpus).split(",")
        mine = gpus[node * launch.procs_per_node :][: launch.procs_per_node]
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(mine)


def _stop_after(minutes: int, job: str, who: str) -> None:
    """Enforce the job's time limit, for schedulers that cannot."""

    def stop(*_: object) -> None:
        message = f"it reached launch.time_limit_minutes = {minutes}"
        record(job, Failure("fault", f"{CLOCK} of {who}", message))
        signal.raise_signal(signal.SIGTERM)

    signal.signal(signal.SIGALRM, stop)
    signal.alarm(minutes * 60)


def _exit_when_job_fails(job: str) -> None:
    """End this node and its ranks soon after any process of the job has failed.

    The ranks cannot save a checkpoint without that process, and would wait for it through the whole
    of a long grace period.
    """
    failed = False
    while not failed:
        time.sleep(_WATCH_SECONDS)
        with suppress(OSError, ClickmillError):  # The store may be briefly unreachable.
            failed = any(not each.who.startswith(CLOCK) for each in read_failures(job))
    time.sleep(_WATCH_SECONDS)  # For the ranks to record what they saw.
    os._exit(1)


def _describe_exit(rank: int, status: int) -> _Exit:
    if status >= 0:
        return "peer" if status == 1 else "died", f"rank {rank} exited with status {status}"
    hint = ", perhaps for lack of memory" if status == -signal.SIGKILL else ""
    return "died", f"rank {rank} was killed by {signal.Signals(-status).name}{hint}"


if __name__ == "__main__":
    main()
