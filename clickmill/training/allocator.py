"""Making the C allocator reuse a step's tensors."""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, and each step would fault them in anew.

    Blocks above 32 MB, such as a checkpoint's chunks, still go back at once.
    """
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
