"""Linear layers through oneDNN, where torch's default leaves half of the processor idle.

The default for float32 is MKL, which does not use AVX-512 on AMD's processors. With Intel's, or with AVX2
alone, oneDNN is no faster. The choice follows from the processor and not from a timing, so that a
resumed run rounds as the unbroken one does.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

# Below this many multiplications, the call costs more than it saves.
SMALLEST_PRODUCT = 2**24


def use_fastest_kernel(model: nn.Module) -> list[nn.Module]:
    """Changes the class of the model's linear layers, and returns those that it changed."""
    layers = [module for module in model.modules() if type(module) is nn.Linear] if _onednn_is_faster() else []
    for layer in layers:
        layer.__class__ = OneDnnLinear
    return list(layers)


@contextmanager
def fastest_kernel(model: nn.Module) -> Iterator[None]:
    """The same for a while, since tools such as quantize_dynamic pass over a subclass of nn.Linear."""
    layers = use_fastest_kernel(model)
    try:
        yield
    finally:
        for layer in layers:
            layer.__class__ = nn.Linear


class OneDnnLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        transformed = (
            torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()
        )
        # Half precision goes through oneDNN already.
        if transformed or not x.is_cpu or x.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
            return super().forward(x)
        if x.numel() * self.out_features < SMALLEST_PRODUCT:
            return super().forward(x)
        return _Product.apply(x.reshape(-1, self.in_features).contiguous(), self.weight, self.bias).reshape(
            *x.shape[:-1], -1
        )


class _Product(torch.autograd.Function):
    """x @ weight.T + bias. torch has this kernel for inference only, without a gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        # The kernel takes a matrix or its transpose, but not the repeated rows that a sum's gradient has.
        gradient = gradient.contiguous()
        return (
            _Product.apply(gradient, weight.T, None) if ctx.needs_input_grad[0] else None,
            _Product.apply(gradient.T, x.T, None) if ctx.needs_input_grad[1] else None,
            gradient.sum(dim=0) if ctx.needs_input_grad[2] else None,
        )


def _has_private_names() -> bool:
    """torch has no public name for these two. Without them, its default kernel is used."""
    return hasattr(torch.ops.mkldnn, "_linear_pointwise") and hasattr(
        getattr(torch, "_C", None), "_are_functorch_transforms_active"
    )


@cache
def _onednn_is_faster() -> bool:
    if not _has_private_names():
        return False
    processor = torch.cpu.get_capabilities()
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return has_both and "AMD" in processor.get("cpu_name", "") and torch.backends.cpu.get_cpu_capability() == "AVX512"
