"""What the benchmarks share: alternating runs, a fresh process for each figure, and its memory."""

import re
import statistics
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


def alternating(runs: dict[str, Callable[[], Any]], rounds: int) -> dict[str, list[Any]]:
    results = [{name: run() for name, run in runs.items()} for _ in range(rounds)]
    return {name: [result[name] for result in results] for name in runs}


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def table(title: str, figures: dict[str, list[float]]) -> None:
    print(f"\n| {title} | Median (range) |\n|---|---|")
    print("\n".join(f"| {name} | {spread(values)} |" for name, values in figures.items()), flush=True)
