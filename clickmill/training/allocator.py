"""Making the C allocator reuse a step's tensors, and keep them in large pages."""

import ctypes
import os

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, and each step would fault them in anew.

    Blocks above 32 MB, such as a checkpoint's chunks, still go back at once.
    """
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def ask_for_huge_pages() -> None:
    """For the processes that this one starts. Table lookups then miss the TLB less often."""
    own = os.environ.get("GLIBC_TUNABLES")
    # The last setting wins, so a user can turn this off.
    os.environ["GLIBC_TUNABLES"] = ":".join(filter(None, ["glibc.malloc.hugetlb=1", own]))
