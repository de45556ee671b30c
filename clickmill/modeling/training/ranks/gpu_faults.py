"""What goes wrong on and between GPUs, told by its cause. This imports no torch."""

import glob
import os
import re
import resource
from pathlib import Path

from clickmill.core.errors import Exhausted
from clickmill.core.resources import describe_bytes

_RDMA_DEVICES = "/dev/infiniband/uverbs*"
_STATUS = Path("/proc/self/status")
_CAP_IPC_LOCK = 14
#: The usual defaults are 64 MiB or less, and NCCL registers megabytes for each connection.
_LEAST_LOCKED_BYTES = 2**28
_RAISE_MEMLOCK = (
    "Make it unlimited on every node: LimitMEMLOCK=infinity for containerd, Docker or slurmd, and "
    "with Slurm also PropagateResourceLimitsExcept=MEMLOCK. To use TCP instead, set "
    'launch.env.NCCL_IB_DISABLE = "1".'
)
#: By NCCL's own words for it: what has run out, and the remedy.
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
_TORCHS_OWN = re.compile(r"CUDA (error: )?out of memory(\. Tried to allocate [\d.]+ \w+)?")
_LAST_ERROR = re.compile(r"Last error:\s*(.*)", re.DOTALL)
_WARNING = re.compile(r"NCCL WARN (.*)")


def check_locked_memory() -> None:
    """Before NCCL connects machines: raise the memlock limit, and refuse one too low for RDMA."""
    if not glob.glob(_RDMA_DEVICES) or os.environ.get("NCCL_IB_DISABLE", "0") != "0":
        return
    _, limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, limit))
    capabilities = int(_STATUS.read_text().partition("CapEff:")[2].split()[0], 16)
    exempt = limit == resource.RLIM_INFINITY or capabilities >> _CAP_IPC_LOCK & 1
    if limit < _LEAST_LOCKED_BYTES and not exempt:
        raise Exhausted(
            f"{os.uname().nodename} has RDMA devices, but its memlock limit (ulimit -l) is "
            f"{describe_bytes(limit)}, which is too low for NCCL. {_RAISE_MEMLOCK}"
        )


def nccl_causes(error: BaseException, log: str) -> list[str]:
    """What NCCL said of an error that it raised: its "Last error", then its log's warnings."""
    if "nccl" not in str(error).lower():
        return []
    said = [*_LAST_ERROR.findall(str(error)), *_WARNING.findall(log)]
    return [*dict.fromkeys(line[:300] for each in said if (line := each.strip().split("\n")[0]))]


def gpu_exhaustion(error: BaseException, causes: list[str]) -> Exhausted | None:
    """What has run out on a GPU or between them, if that is behind the error. No restart helps."""
    if torchs := _TORCHS_OWN.search(str(error)):
        causes = [torchs[0], *causes]
    for cause in causes:
        for words, (what, remedy) in _EXHAUSTED.items():
            if re.search(words, cause):
                return Exhausted(f"{what} ({cause}). {remedy}")
    return None
