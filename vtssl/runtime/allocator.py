"""Tunes glibc's allocator. On a CPU, much of a step goes to zeroing memory that the last step gave back.

The command changes that for its own process. Importing the library changes nothing.
"""

import ctypes
import os
import platform
import shutil
import sys

# Keep what is freed, in huge pages. The last two stop small freed blocks from splitting the large ones,
# which would cost a quarter more memory.
TUNABLES = ":".join(
    f"glibc.malloc.{tunable}"
    for tunable in ("mmap_max=0", f"trim_threshold={2**46}", "hugetlb=1", "mxfast=0", "tcache_count=0")
)
_M_MMAP_THRESHOLD, _M_MMAP_MAX = -3, -4


def restart_keeping_freed_memory(argv: list[str]) -> None:
    """Restarts this program under the same process id, since glibc reads its tunables only as a program starts.

    Someone who sets the allocator themselves is left alone, and so is a run on a GPU, whose activations are not there.
    """
    on_cpu = "--device cpu" in " ".join(argv).replace("=", " ") or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not on_cpu and shutil.which("nvidia-smi"):
        return
    if platform.libc_ver()[0] == "glibc" and not os.environ.keys() & {"GLIBC_TUNABLES", "LD_PRELOAD"}:
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"GLIBC_TUNABLES": TUNABLES})


def give_back_freed_memory() -> None:
    """The opposite, for a sharded run. The holes that gathered blocks leave would raise its peak by half."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 2**16)
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**20)
