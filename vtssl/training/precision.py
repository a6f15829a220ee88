"""The arithmetic of the towers. Weights, heads and losses stay in float32.

This uses torch's autocast and scaler directly: Accelerate's fp16 does nothing on a CPU, and its
precision cannot change within a process.
"""

import os

import torch

from vtssl.console import log
from vtssl.errors import InputError

DTYPES = {"fp32": None, "fp16": torch.float16, "bf16": torch.bfloat16}


def choose_precision(asked: str, device: torch.device) -> str:
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if launched != "no" and (launched not in DTYPES or asked not in ("auto", launched)):
        raise InputError(
            f"Accelerate is set to {launched}, and train.precision is {asked}, of auto, fp32, fp16 and bf16. "
            "Launch with --mixed_precision no, so that train.precision decides."
        )
    if asked == "auto" and launched == "no":
        return "bf16" if _has_bf16(device) else "fp16" if device.type == "cuda" else "fp32"
    precision = launched if asked == "auto" else asked
    if precision == "bf16" and device.type == "cuda" and not _has_bf16(device):
        raise InputError("train.precision is bf16, which this GPU does not have. Use fp16 or auto.")
    if device.type == "cpu" and (precision == "fp16" or (precision == "bf16" and not _has_bf16(device))):
        log.warning(f"This processor may emulate {precision}, many times slower than train.precision auto.")
    return precision


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
