"""What this machine offers: cores and memory within any container's limits, and a cache folder."""

import math
import os
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
_OWN_CGROUP = Path("/proc/self/cgroup")


#: Idle torch threads spin for long, and then crawl when another process takes one of their cores.
#: The spelling tells this value from one that the user has set.
SHORT_SPIN = {"GOMP_SPINCOUNT": "3k"}
_BF16_FLAGS = ("avx512_bf16", "amx_bf16", "bf16")
_CPUINFO = Path("/proc/cpuinfo")


def cores() -> int:
    quotas = (_numbers(group / "cpu.max") for group in _cgroups())
    limits = [math.ceil(quota[0] / quota[1]) for quota in quotas if len(quota) == 2]
    return min([len(os.sched_getaffinity(0)), *limits])


def total_memory() -> int:
    limits = [limit for group in _cgroups() for limit in _numbers(group / "memory.max")]
    return min([psutil.virtual_memory().total, *limits])


def available_memory() -> int:
    # The first figure in memory.stat is anonymous memory; the page cache can be given back.
    left = [
        limit - sum(_numbers(group / "memory.stat")[:1])
        for group in _cgroups()
        for limit in _numbers(group / "memory.max")
    ]
    return min([psutil.virtual_memory().available, *left])


def describe_bytes(count: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


def _cgroups() -> list[Path]:
    """This process's cgroup and those above it. Slurm and systemd set limits part of the way up."""
    lines = _OWN_CGROUP.read_text().splitlines() if _OWN_CGROUP.exists() else []
    own = Path(next((line[4:] for line in lines if line.startswith("0::/")), ""))
    return [_CGROUP / each for each in (own, *own.parents)]


def _numbers(path: Path) -> list[int]:
    try:
        return [int(word) for word in path.read_text().split() if word.isdigit()]
    except OSError:
        return []


def cache_folder() -> Path:
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    # Without a home, "~" stays as it is, and would name a folder inside the current one.
    return Path("/", root, "clickmill")


def keep_compiled_code() -> None:
    """Torch's own choice is a temporary folder, which a reboot empties.

    Call this before importing torch, which writes that choice into the environment.
    """
    existing = next(folder for folder in cache_folder().parents if os.path.exists(folder))
    if os.access(existing, os.W_OK):
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_folder() / "inductor"))


def bf16_instructions() -> list[str]:
    words = set(_CPUINFO.read_text().split())
    return [flag for flag in _BF16_FLAGS if flag in words]
