"""The start and the end of a process of our own."""

import ctypes
import gc
import os
import shutil
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_PR_SET_PDEATHSIG = 1


def installed_command() -> str:
    """The ``clickmill`` program of this environment, which need not be activated."""
    return shutil.which("clickmill", path=os.path.dirname(sys.executable)) or "clickmill"


def die_with(parent: int, by: signal.Signals = signal.SIGKILL) -> None:
    """Have the kernel signal this process when its parent ends, however that happens.

    A job takes SIGKILL: its last checkpoint could collide with the run that takes over the folder.
    """
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_PDEATHSIG, int(by), 0, 0, 0):
        raise OSError(ctypes.get_errno(), "prctl(PR_SET_PDEATHSIG) failed")
    if os.getppid() != parent:  # It ended before the call above.
        os.kill(os.getpid(), by)


@contextmanager
def lasting_imports() -> Iterator[None]:
    """Keep the collector off the millions of objects that the block's libraries make.

    Only for a process of our own, never a caller's.
    """
    gc.disable()
    try:
        yield
    finally:
        stop_collecting_old_objects()
        gc.enable()


def stop_collecting_old_objects() -> None:
    """Before an exit, this saves the seconds of collecting what the exit frees anyway."""
    gc.freeze()
