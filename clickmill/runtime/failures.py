"""How a job's failures travel from its processes to the launcher: as files in the job's folder."""

import re
import time
import traceback
from dataclasses import asdict, dataclass
from typing import Literal

from clickmill import storage
from clickmill.core.errors import ClickmillError, Preempted, UserError

#: In the order of how well each explains a failed job. The last four allow a restart: "peer" and
#: "timeout" are what the other ranks see when one is lost.
Kind = Literal["user", "fatal", "bug", "fault", "died", "timeout", "peer"]
_KINDS: tuple[Kind, ...] = ("user", "fatal", "bug", "fault", "died", "timeout", "peer")

# Gloo and NCCL raise plain RuntimeErrors, so only their text tells them from a bug.
_TIMEOUT = re.compile(r"timed out|timeout", re.IGNORECASE)
_PEER = re.compile(r"gloo|nccl|connection (closed|reset|refused)|broken pipe", re.IGNORECASE)
_HARDWARE = re.compile(r"ECC error|launch failure|busy or unavailable|Input/output error")


@dataclass(frozen=True)
class Failure:
    kind: Kind
    #: Such as "rank 1" or "node 0".
    who: str
    message: str
    time: float
    traceback: str = ""

    @property
    def passing(self) -> bool:
        return _KINDS.index(self.kind) >= _KINDS.index("fault")


def record_exception(job: str, who: str, error: BaseException) -> None:
    kind, message = _kind(error), str(error)
    if not isinstance(error, ClickmillError | Preempted):
        message = f"{type(error).__name__}: {message.strip()[:1000]}"
    trace = "".join(traceback.format_exception(error))
    record(job, Failure(kind, who, message, time.time(), trace))


def record(job: str, failure: Failure) -> None:
    storage.write_json(storage.join(job, "failures", f"{failure.who}.json"), asdict(failure))


def read_failures(job: str) -> list[Failure]:
    """The recorded failures, the most telling first."""
    folder = storage.join(job, "failures")
    names = [name for name in storage.names(folder) if name.endswith(".json")]
    failures = [Failure(**storage.read_json(storage.join(folder, name))) for name in names]
    return sorted(failures, key=lambda failure: (_KINDS.index(failure.kind), failure.time))


def _kind(error: BaseException) -> Kind:
    if isinstance(error, ClickmillError):
        return "user" if isinstance(error, UserError) else "fatal"
    if isinstance(error, Preempted) or _HARDWARE.search(str(error)):
        return "fault"
    if isinstance(error, RuntimeError | OSError):
        if _TIMEOUT.search(str(error)):
            return "timeout"
        if _PEER.search(str(error)) or type(error).__module__.startswith("torch.distributed"):
            return "peer"
    return "bug"
