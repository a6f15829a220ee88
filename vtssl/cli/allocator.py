"""On a CPU much of a step goes to the kernel, which zeroes again the memory that the last step gave back.

The command changes that for its own process. Importing the library changes nothing.
"""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """Call it before torch is imported. Someone who tunes the allocator themselves is left alone."""
    if platform.libc_ver()[0] != "glibc" or os.environ.keys() & {"GLIBC_TUNABLES", "LD_PRELOAD"}:
        return
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    glibc = ctypes.CDLL(None)
    glibc.mallopt(_M_MMAP_MAX, 0)
    glibc.mallopt(_M_TRIM_THRESHOLD, -1)
