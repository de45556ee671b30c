"""Torch's OpenMP threads: lending them to our own kernels, and how they wait for work."""

import ctypes
import functools
import threading
import time
from collections.abc import Callable
from pathlib import Path

import torch

_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
#: The share of its time that a thread may queue for a core before the machine counts as crowded.
_CROWDED = 0.2


@functools.cache
def _openmp() -> ctypes.CDLL:
    """Numba would load another OpenMP, whose threads would compete with these for the cores."""
    return ctypes.CDLL(torch._C.__file__)


def on_every_thread(work: Callable[[int, int], None]) -> None:
    """Call ``work(thread, threads)`` on each of torch's threads at once."""
    openmp, errors = _openmp(), []

    def share(_: object) -> None:
        try:
            work(openmp.omp_get_thread_num(), openmp.omp_get_num_threads())
        except BaseException as error:  # ctypes would print it and go on.
            errors.append(error)

    openmp.GOMP_parallel(_CALLBACK(share), None, torch.get_num_threads(), 0)
    if errors:
        raise errors[0]


def spin_unless_crowded() -> None:
    """From now on, this thread's helpers sleep between operations only if others want the cores.

    Either mistake doubles a step's time: a virtual core that fell idle is slow to come back, and
    a spinning thread starves other jobs. Neither choice changes the arithmetic.
    """
    statistics = Path(f"/proc/self/task/{threading.get_native_id()}/schedstat")
    if torch.get_num_threads() == 1 or not statistics.exists():
        return

    def crowded() -> bool:
        before = int(statistics.read_text().split()[1])
        time.sleep(1)
        return int(statistics.read_text().split()[1]) - before > _CROWDED * 1e9

    def wait_for_room() -> None:
        while crowded():
            pass

    def watch() -> None:
        while True:
            if crowded():
                without_spinning(wait_for_room)

    threading.Thread(target=watch, daemon=True).start()


def without_spinning(wait: Callable[[], object]) -> None:
    """Until ``wait`` returns, no OpenMP thread of this process spins.

    GNU OpenMP reads its settings only once, but it stops spinning while it has more threads than
    the process has cores. A thread's team lives as long as that thread.
    """

    def hold_a_team() -> None:
        openmp = _openmp()
        openmp.GOMP_parallel(_CALLBACK(lambda _: None), None, openmp.omp_get_num_procs() + 1, 0)
        wait()

    holder = threading.Thread(target=hold_a_team, daemon=True)
    holder.start()
    holder.join()
