"""Diagnoses CUDA's and NCCL's errors and slow transports, with remedies. It imports no torch."""

import glob
import os
import re
import resource
from collections.abc import Callable
from pathlib import Path
from typing import Any

from clickmill.core.errors import Exhausted
from clickmill.core.events import Events
from clickmill.core.resources import describe_bytes

_RDMA_DEVICES = "/dev/infiniband/uverbs*"
_STATUS = Path("/proc/self/status")
_CAP_IPC_LOCK = 14
#: The usual defaults are 64 MiB or less, and NCCL registers megabytes for each connection.
_MIN_LOCKED_BYTES = 2**28
_RAISE_MEMLOCK = (
    "Make it unlimited on every node: LimitMEMLOCK=infinity for containerd, Docker or slurmd, and "
    "with Slurm also PropagateResourceLimitsExcept=MEMLOCK. To use TCP instead, set "
    'launch.env.NCCL_IB_DISABLE = "1".'
)
#: For each pattern in NCCL's messages: the resource that has run out, and the remedy.
_EXHAUSTED = {
    r"ibv_(reg_\w*mr|create_[cq][qp]).*Cannot allocate memory": (
        "NCCL cannot lock memory for RDMA, because of the memlock limit",
        _RAISE_MEMLOCK,
    ),
    r"(/dev/shm|posix_fallocate).*No space left|creating shared memory segment.*\(size \d+\)$": (
        "/dev/shm is too small for NCCL",
        "Raise launch.shared_memory_gb, or the --shm-size of the container that runs the job.",
    ),
    r"out of memory|Failed to CUDA c?alloc": (
        "A GPU is out of memory",
        "Lower train.batch_size, raise train.micro_batches, or stop other programs on it. "
        "`clickmill plan` shows what the model needs.",
    ),
}
_TORCH_OUT_OF_MEMORY = re.compile(r"CUDA (error: )?out of memory(\. Tried to allocate [\d.]+ \w+)?")
_LAST_ERROR = re.compile(r"Last error:\s*(.*)", re.DOTALL)
_WARNING = re.compile(r"NCCL WARN (.*)")
_CONNECTION = re.compile(r" via (P2P|SHM|(?:COLL)?NET/[^/\n]+)(\S*)")
_TRANSPORTS = {
    "P2P": "NVLink or PCIe",
    "SHM": "shared memory",
    "NET/IB": "InfiniBand or RoCE",
    "NET/Socket": "TCP",
}


def check_locked_memory() -> None:
    """Lift the memlock limit, and refuse one too low for RDMA. Call this before NCCL connects."""
    if not glob.glob(_RDMA_DEVICES) or os.environ.get("NCCL_IB_DISABLE", "0") != "0":
        return
    _, limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, limit))
    capabilities = int(_STATUS.read_text().partition("CapEff:")[2].split()[0], 16)
    exempt = limit == resource.RLIM_INFINITY or capabilities >> _CAP_IPC_LOCK & 1
    if limit < _MIN_LOCKED_BYTES and not exempt:
        raise Exhausted(
            f"{os.uname().nodename} has RDMA devices, but its memlock limit (ulimit -l) is "
            f"{describe_bytes(limit)}, which is too low for NCCL. {_RAISE_MEMLOCK}"
        )


def keep_nccl_log(log: Path) -> Path | None:
    """Send NCCL's log to ``log``, unless the user has configured it. Call before NCCL starts."""
    level = os.environ.get("NCCL_DEBUG", "").upper()
    if level in ("INFO", "TRACE") or "NCCL_DEBUG_FILE" in os.environ:
        return None
    log.parent.mkdir(parents=True, exist_ok=True)
    log.touch()
    os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT", NCCL_DEBUG_FILE=str(log))
    return log


def report_transport(log: Path | None, gather: Callable[[Any], list[Any]], events: Events) -> None:
    """Report the transports in NCCL's log. Every rank must call this, after a first collective."""
    local = _CONNECTION.findall(log.read_text(errors="replace")) if log else []
    found = {(kind, "GDRDMA" in rest) for each in gather({*local}) for kind, rest in each}
    if not found:
        events.note(
            "speed",
            "NCCL's transport is not known, so TCP between nodes would go unnoticed. Unset "
            "NCCL_DEBUG and NCCL_DEBUG_FILE, or look for ' via ' in NCCL's own log.",
        )
        return
    named = [(_TRANSPORTS.get(kind, kind), direct) for kind, direct in found]
    names = sorted(f"{name} with GPUDirect" if direct else name for name, direct in named)
    events.info(f"NCCL connects the GPUs by {', and by '.join(names)}. Its own log is {log}.")
    if any(kind == "NET/Socket" for kind, _ in found):
        events.note(
            "speed",
            "NCCL uses TCP between GPUs, so they will spend much of each step waiting. Give the "
            "job the nodes' InfiniBand or RoCE devices (on Kubernetes, launch.rdma_resource) and "
            "an image with libibverbs, or your cloud's NCCL plugin.",
        )


def nccl_causes(error: BaseException, log: str) -> list[str]:
    """NCCL's explanation of an error that it raised: its "Last error", then its logged warnings."""
    if "nccl" not in str(error).lower():
        return []
    messages = [*_LAST_ERROR.findall(str(error)), *_WARNING.findall(log)]
    first_lines = (message.strip().split("\n")[0] for message in messages)
    return [*dict.fromkeys(line[:300] for line in first_lines if line)]


def gpu_exhaustion(error: BaseException, causes: list[str]) -> Exhausted | None:
    """Return an ``Exhausted`` if a lack of GPU, shared or locked memory caused the error."""
    if match := _TORCH_OUT_OF_MEMORY.search(str(error)):
        causes = [match[0], *causes]
    for cause in causes:
        for pattern, (what, remedy) in _EXHAUSTED.items():
            if re.search(pattern, cause):
                return Exhausted(f"{what} ({cause}). {remedy}")
    return None
