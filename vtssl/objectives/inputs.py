"""The checks and conversions that every loss applies to its inputs."""

import torch
from torch import Tensor


def widen(z: Tensor) -> Tensor:
    """Converts to float32 at least. In half precision sums overflow, and a zero vector normalises to NaN."""
    return z.to(torch.promote_types(z.dtype, torch.float32))


def check_pairs(zx: Tensor, zs: Tensor) -> None:
    if zx.ndim != 2 or zx.shape != zs.shape or len(zx) == 0:
        shapes = f"{tuple(zx.shape)} and {tuple(zs.shape)}"
        raise ValueError(f"zx and zs must both have shape (n, d) with n at least 1, but have {shapes}")
