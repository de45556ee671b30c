"""The start and the end of a process of our own."""

import ctypes
import os
import shutil
import signal
import sys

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
