"""Helpers for the start and the exit of clickmill's own processes."""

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
    """The path of this environment's ``clickmill`` program, even if it is not activated."""
    return shutil.which("clickmill", path=os.path.dirname(sys.executable)) or "clickmill"


def die_with(parent: int, by: signal.Signals = signal.SIGKILL) -> None:
    """Have the kernel signal this process when its parent ends, however that happens.

    A job gets SIGKILL, because a last checkpoint could collide with the next run in its folder.
    """
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_PDEATHSIG, int(by), 0, 0, 0):
        raise OSError(ctypes.get_errno(), "prctl(PR_SET_PDEATHSIG) failed")
    if os.getppid() != parent:  # It ended before the call above.
        os.kill(os.getpid(), by)


@contextmanager
def lasting_imports() -> Iterator[None]:
    """Exempt the millions of objects that the block's imports create from garbage collection.

    Use this only in clickmill's own processes, never in a library caller's.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
