"""`cpc`, forward and backward: its memory at a huge batch, and its time against the plain formula."""

import argparse
import statistics
import time

import torch
from measure import in_fresh_process, megabytes
from torch import Tensor
from torch.nn import functional as F

from vtssl.objectives import cpc

WIDTH = 512


def plain(zx: Tensor, zs: Tensor) -> Tensor:
    scores, pairs = zx / 0.1 @ zs.T, torch.arange(len(zx))
    return (F.cross_entropy(scores, pairs) + F.cross_entropy(scores.T, pairs)) / 2


def inputs(rows: int) -> list[Tensor]:
    return [F.normalize(torch.randn(rows, WIDTH)).requires_grad_() for _ in "xs"]


def memory_beyond_inputs(rows: int) -> float:
    zx, zs = inputs(rows)
    before = megabytes("VmRSS")
    cpc(zx, zs).backward()
    return megabytes("VmHWM") - before


def median_seconds(rows: int, repeats: int = 11) -> list[float]:
    zx, zs = inputs(rows)
    seconds: dict[object, list[float]] = {cpc: [], plain: []}
    for loss in (cpc, plain) * repeats:
        started = time.perf_counter()
        loss(zx, zs).backward()
        seconds[loss].append(time.perf_counter() - started)
    return [statistics.median(times) for times in seconds.values()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=32_768, help="for the memory (default: %(default)s)")
    parser.add_argument("--timed-rows", type=int, default=4_096, help="default: %(default)s")
    given = parser.parse_args()
    print(f"{given.rows:,} x {WIDTH}: {in_fresh_process(memory_beyond_inputs, given.rows):.0f} MB beyond the inputs")
    (tiled, whole), size = median_seconds(given.timed_rows), f"{given.timed_rows:,} x {WIDTH}"
    print(f"{size}: {tiled:.3f} s, against {whole:.3f} s for the plain formula: {tiled / whole:.2f} times")
