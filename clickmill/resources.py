"""The cores and memory that this process may use, container limits included."""

import math
import os
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def cores() -> int:
    allowed = len(os.sched_getaffinity(0))
    quota = _cgroup_numbers("cpu.max")
    return min(allowed, math.ceil(quota[0] / quota[1])) if len(quota) == 2 else allowed


def total_memory() -> int:
    return min([psutil.virtual_memory().total, *_cgroup_numbers("memory.max")])


def available_memory() -> int:
    available = psutil.virtual_memory().available
    if limit := _cgroup_numbers("memory.max"):
        # The first figure is anonymous memory; the page cache can be given back.
        available = min(available, limit[0] - sum(_cgroup_numbers("memory.stat")[:1]))
    return available


def describe_bytes(count: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


def _cgroup_numbers(name: str) -> list[int]:
    try:
        return [int(word) for word in (_CGROUP / name).read_text().split() if word.isdigit()]
    except OSError:
        return []
