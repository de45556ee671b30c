"""The cores and memory that this process may use, container limits included."""

import math
import os
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
_OWN_CGROUP = Path("/proc/self/cgroup")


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


#: Idle torch threads spin for long, and then crawl when another process takes one of their cores.
#: The spelling tells this value from one that the user has set.
SHORT_SPIN = {"GOMP_SPINCOUNT": "3k"}
