"""Reporting which transport NCCL uses between the GPUs, which only its log reveals."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from clickmill.core.events import Events

_CONNECTION = re.compile(r" via (P2P|SHM|(?:COLL)?NET/[^/\n]+)(\S*)")
_NAMES = {
    "P2P": "NVLink or PCIe",
    "SHM": "shared memory",
    "NET/IB": "InfiniBand or RoCE",
    "NET/Socket": "TCP",
}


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
    """Report NCCL's transports. Every rank must call this, after its first collective."""
    local = _CONNECTION.findall(log.read_text(errors="replace")) if log else []
    found = {(kind, "GDRDMA" in rest) for each in gather({*local}) for kind, rest in each}
    if not found:
        events.note(
            "speed",
            "NCCL's transport is not known, so TCP between nodes would go unnoticed. Unset "
            "NCCL_DEBUG and NCCL_DEBUG_FILE, or look for ' via ' in NCCL's own log.",
        )
        return
    named = [(_NAMES.get(kind, kind), direct) for kind, direct in found]
    names = sorted(f"{name} with GPUDirect" if direct else name for name, direct in named)
    events.info(f"NCCL connects the GPUs by {', and by '.join(names)}. Its own log is {log}.")
    if any(kind == "NET/Socket" for kind, _ in found):
        events.note(
            "speed",
            "NCCL uses TCP between GPUs, so they will spend much of each step waiting. Give the "
            "job the nodes' InfiniBand or RoCE devices (on Kubernetes, launch.rdma_resource) and "
            "an image with libibverbs, or your cloud's NCCL plugin.",
        )
