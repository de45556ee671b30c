"""The worker: one rank of a job. It reports its result or its failure to the launcher in files.

The agent runs this module with the arguments ``SPEC JOB AGENT_PID``. Importing it loads no torch.
"""

import os
import re
import sys
import tempfile
import time
import traceback
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal, get_args
from urllib.parse import quote, unquote
from uuid import uuid4

from clickmill import storage
from clickmill.core.errors import ClickmillError, DamagedError, GateError, Preempted, UserError
from clickmill.core.events import Events
from clickmill.core.exhaustion import exhaustion
from clickmill.core.process import die_with, lasting_imports
from clickmill.formats.manifests import to_record
from clickmill.modeling.training.ranks.gpu_faults import gpu_exhaustion, nccl_causes
from clickmill.operations.stages import stage_function
from clickmill.storage.event_log import logged_events
from clickmill.storage.store import Spec

RESULT_FILE = "result.json"
#: ``Failure.who`` for a ``GateError``, after which the flow still writes a report.
GATE = "the gate"

#: Kinds of failure, from the likeliest root cause to the least likely. The last four allow a
#: restart. "peer" and "timeout" are what the other ranks see when one rank is lost.
Kind = Literal["user", "fatal", "bug", "fault", "died", "timeout", "peer"]
_KINDS = get_args(Kind)

# Gloo and NCCL raise plain RuntimeErrors, so only their text tells them from a bug.
_TIMEOUT = re.compile(r"timed out|timeout", re.IGNORECASE)
_PEER = re.compile(r"gloo|nccl|connection (closed|reset|refused)|broken pipe", re.IGNORECASE)
_HARDWARE = re.compile(r"ECC error|launch failure|busy or unavailable|Input/output error")


@dataclass(frozen=True)
class Failure:
    """Why one process of a job ended."""

    kind: Kind
    #: Such as "rank 1" or "node 0".
    who: str
    message: str
    time: float = field(default_factory=time.time)
    traceback: str = ""
    #: The location of the damaged file, if a ``DamagedError`` was the cause.
    damaged: str | None = None
    #: What NCCL gave as the cause, and where its log is.
    nccl: str = ""

    @property
    def is_transient(self) -> bool:
        """Whether restarting the job may help."""
        return _KINDS.index(self.kind) >= _KINDS.index("fault")


def main() -> None:
    spec, job, parent = map(unpack, sys.argv[1:])
    die_with(int(parent))

    status, who = 1, f"rank {os.environ['RANK']}"
    nccl_log = _nccl_log(job, who)
    try:
        _run(Spec.read(spec), nccl_log)
        status = 0
    except GateError as error:
        record(job, Failure("fatal", GATE, str(error)))
    except Exception as error:
        traceback.print_exc()
        record_exception(job, who, error, nccl_log)
    finally:
        # A normal exit would wait for reader threads, and for ranks that may be gone.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def _nccl_log(job: str, who: str) -> Path:
    """The path for NCCL's log: in the job's folder if that is local, so it survives an abort."""
    # Other users share the temporary folder, so the name there must not be predictable.
    here = job if storage.is_local(job) else f"{tempfile.gettempdir()}/clickmill-{uuid4().hex}"
    return Path(here, "nccl", f"{who.replace(' ', '-')}.log")


def _run(spec: Spec, nccl_log: Path) -> None:
    # Imported here, so that a broken installation reaches the user like any other failure.
    with lasting_imports():
        from clickmill.modeling.training.ranks.world import join

        if spec.stage == "train":
            from clickmill.modeling.training.stage import run as train
    world = join(spec.recipe.launch.for_stage(spec.stage), nccl_log)
    events = logged_events(spec.folder) if world.rank == 0 else Events()
    if spec.stage == "train":
        result = train(spec, events, world)
    else:
        result = stage_function(spec.stage)(spec, events)
    if world.rank == 0:
        storage.write_json(spec.path(RESULT_FILE), to_record(result))
    world.barrier()


def record_exception(job: str, who: str, error: Exception, nccl_log: Path | None = None) -> None:
    """Classify an exception, and record it as a failure with NCCL's explanation, if any."""
    log = nccl_log.read_text(errors="replace") if nccl_log and nccl_log.exists() else ""
    causes, trace = nccl_causes(error, log), "".join(traceback.format_exception(error))
    exhausted = gpu_exhaustion(error, causes)
    nccl = [f"NCCL says: {causes[0]}"] if causes and not exhausted else []
    if nccl_log and log:
        kept = storage.join(job, "nccl", nccl_log.name)
        if kept != str(nccl_log):
            storage.write_bytes(kept, log.encode())
        nccl.append(f"NCCL's log is {kept}")
    error = exhausted or exhaustion(error, job) or error
    kind, message = _kind(error), str(error)
    if not isinstance(error, ClickmillError | Preempted | ChildProcessError):
        message = f"{type(error).__name__}: {message.strip()[:1000]}"
    damaged = error.location if isinstance(error, DamagedError) else None
    record(job, Failure(kind, who, message, time.time(), trace, damaged, "; ".join(nccl)))


def record(job: str, failure: Failure) -> None:
    """Write a failure into the job's folder, where the launcher reads it."""
    storage.write_json(storage.join(job, "failures", f"{failure.who}.json"), asdict(failure))


def read_failures(job: str) -> list[Failure]:
    """The job's recorded failures, with the likeliest root cause first."""
    folder = storage.join(job, "failures")
    names = [name for name in storage.names(folder) if name.endswith(".json")]
    failures = [Failure(**storage.read_json(storage.join(folder, name))) for name in names]
    return sorted(failures, key=lambda failure: (_KINDS.index(failure.kind), failure.time))


def _kind(error: Exception) -> Kind:
    if isinstance(error, ClickmillError):
        return "user" if isinstance(error, UserError) else "fatal"
    if isinstance(error, Preempted) or _HARDWARE.search(str(error)):
        return "fault"
    if isinstance(error, ChildProcessError):
        return "died"
    if isinstance(error, RuntimeError | OSError):
        if _TIMEOUT.search(str(error)):
            return "timeout"
        if _PEER.search(str(error)) or type(error).__module__.startswith("torch.distributed"):
            return "peer"
    return "bug"


def pack(path: str) -> str:
    """Percent-encode a path as an argument: TorchX, torchrun and Kubernetes each expand "$"."""
    return "".join(
        char if char.isprintable() and char not in "$%" else quote(os.fsencode(char))
        for char in path
    )


def unpack(argument: str) -> str:
    """Decode a path that ``pack`` encoded."""
    return unquote(argument, errors="surrogateescape")


if __name__ == "__main__":
    main()
