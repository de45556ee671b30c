"""This machine's cores and memory, within any container's limits, and tuning their use."""

import ctypes
import math
import os
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
_OWN_CGROUP = Path("/proc/self/cgroup")
_CPUINFO = Path("/proc/cpuinfo")
_M_MXFAST, _M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = 1, -1, -2, -3
_BF16_FLAGS = ("avx512_bf16", "amx_bf16", "bf16")


def cores() -> int:
    """The number of cores that this process may use."""
    quotas = (_read_integers(group / "cpu.max") for group in _cgroups())
    limits = [math.ceil(quota[0] / quota[1]) for quota in quotas if len(quota) == 2]
    return min([len(os.sched_getaffinity(0)), *limits])


def total_memory() -> int:
    """The total memory, in bytes, of this process's machine or container."""
    limits = [limit for group in _cgroups() for limit in _read_integers(group / "memory.max")]
    return min([psutil.virtual_memory().total, *limits])


def available_memory() -> int:
    """The bytes that could still be allocated."""
    # The first figure in memory.stat is anonymous memory; the page cache can be given back.
    left = [
        limit - sum(_read_integers(group / "memory.stat")[:1])
        for group in _cgroups()
        for limit in _read_integers(group / "memory.max")
    ]
    return min([psutil.virtual_memory().available, *left])


def bf16_instructions() -> list[str]:
    """This CPU's flags for bf16 arithmetic, if it has any."""
    words = set(_CPUINFO.read_text().split())
    return [flag for flag in _BF16_FLAGS if flag in words]


def describe_bytes(count: float) -> str:
    """Format a number of bytes in decimal units, such as "1.5 GB"."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


def cache_folder() -> Path:
    """The user's cache folder for clickmill. It may not exist yet."""
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    # Without a home, "~" stays as it is, and would name a folder inside the current one.
    return Path("/", root, "clickmill")


def keep_compiled_code() -> None:
    """Move torch.compile's cache from a temporary folder to one that survives a reboot.

    Call this before importing torch, which writes its default into the environment.
    """
    existing = next(folder for folder in cache_folder().parents if os.path.exists(folder))
    if os.access(existing, os.W_OK):
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_folder() / "inductor"))


def limit_spinning() -> None:
    """Shorten the spinning of OpenMP's idle threads, unless the user has set a wait policy.

    Call this before importing torch. A spinning thread holds a core that another may be waiting
    for. Beside a second job, thirty times this count makes a step ten times slower, and OpenMP's
    default is higher still.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")


def keep_freed_memory() -> None:
    """Have malloc keep freed memory. Otherwise each step takes thousands of page faults."""
    sizes = {_M_MMAP_THRESHOLD: 2**25, _M_TRIM_THRESHOLD: 2**28, _M_TOP_PAD: 2**26}
    sizes[_M_MXFAST] = 0  # Freeing a tensor would otherwise merge all the small blocks again.
    for option, size in sizes.items():
        ctypes.CDLL(None).mallopt(option, size)


def _cgroups() -> list[Path]:
    """This process's cgroup and its ancestors, where Slurm and systemd may set limits."""
    lines = _OWN_CGROUP.read_text().splitlines() if _OWN_CGROUP.exists() else []
    own = Path(next((line[4:] for line in lines if line.startswith("0::/")), ""))
    return [_CGROUP / each for each in (own, *own.parents)]


def _read_integers(path: Path) -> list[int]:
    try:
        return [int(word) for word in path.read_text().split() if word.isdigit()]
    except OSError:
        return []
