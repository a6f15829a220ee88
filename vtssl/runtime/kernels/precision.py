"""Mixed precision for the towers. Weights, heads and losses stay in float32.

This uses torch's autocast and scaler directly: Accelerate's fp16 does nothing on a CPU, and its
precision cannot change within a process.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch

from vtssl.console import log
from vtssl.errors import InputError

_HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def computing_in(precision: str, device: torch.device) -> torch.autocast:
    # Its cache would keep a copy of every weight that FSDP has just freed.
    return torch.autocast(device.type, _HALVES.get(precision), enabled=precision in _HALVES, cache_enabled=False)


@contextmanager
def gpu_kernels(precision: str, tune: bool = False) -> Iterator[None]:
    """Turns TF32 on or off, where torch's default is TF32 in convolutions alone. `tune` lets cuDNN time its kernels."""
    matmul, cudnn = cast(Any, (torch.backends.cuda.matmul, torch.backends.cudnn))
    # Inductor reads the older allow_tf32, so both are set. But reading it fails if the caller has used the newer flag.
    kernels, tuning = (matmul, cudnn.conv, cudnn.rnn), cudnn.benchmark
    before = [kernel.fp32_precision for kernel in kernels]
    matmul.allow_tf32 = cudnn.allow_tf32 = precision == "tf32"
    for kernel in kernels:
        kernel.fp32_precision = "tf32" if precision == "tf32" else "ieee"
    cudnn.benchmark = tune and not cudnn.deterministic
    # cuDNN's attention builds a plan for each shape, and nearly every batch of texts has its own. It is off for all
    # towers, since recomputed activations must get the kernel of their first pass.
    attends = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(attends)
        matmul.allow_tf32, cudnn.allow_tf32, cudnn.benchmark = before[0] == "tf32", before[1] == "tf32", tuning
        for kernel, value in zip(kernels, before, strict=True):
            kernel.fp32_precision = value


def choose_precision(asked: str, device: torch.device) -> str:
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if launched != "no" and (launched not in _HALVES or asked not in ("auto", launched)):
        raise InputError(
            f"Accelerate is set to {launched}, and train.precision is {asked}. "
            "Launch with --mixed_precision no, so that train.precision decides."
        )
    if asked == "auto" and launched == "no":
        return _fastest(device)
    precision = launched if asked == "auto" else asked
    if precision == "bf16" and device.type == "cuda" and not _has_bf16(device):
        raise InputError("train.precision is bf16, which this GPU does not have. Use fp16 or auto.")
    # The GPUs that have bf16 are those that have TF32.
    if precision == "tf32" and not (device.type == "cuda" and _has_bf16(device)):
        raise InputError("train.precision is tf32, which this device does not have. Use fp32 or auto.")
    if device.type == "cpu" and (precision == "fp16" or (precision == "bf16" and not _has_bf16(device))):
        log.warning(f"This processor may emulate {precision}, many times slower than train.precision auto.")
    return precision


def evaluation_precision(asked: str, device: torch.device) -> str:
    """A GPU's fastest precision, unless train.precision is fp32. On a CPU it is always fp32."""
    return "fp32" if asked == "fp32" or device.type == "cpu" else _fastest(device)


def _fastest(device: torch.device) -> str:
    return "bf16" if _has_bf16(device) else "fp16" if device.type == "cuda" else "fp32"


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
