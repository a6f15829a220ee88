"""What the benchmarks share: a fresh process for each figure, and its memory."""

import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


def in_fresh_process(function: Callable[..., T], *arguments: Any) -> T:
    """A peak belongs to a process, so two figures cannot share one."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def megabytes(field: str, file: str = "/proc/self/status") -> float:
    """A field of Linux's accounts: VmRSS is the memory in use, and VmHWM its peak."""
    (kibibytes,) = re.findall(rf"^{field}:\s+(\d+)", Path(file).read_text(), re.MULTILINE)
    return int(kibibytes) * 1024 / 1e6
