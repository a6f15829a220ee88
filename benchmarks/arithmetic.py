"""The arithmetic that a pair needs, and the most that this machine can do."""

import time

import timm
import torch
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode
from trainers import Towers
from transformers import AutoConfig, AutoModel, AutoTokenizer


def gigaflop_a_pair(towers: Towers, captions: list[str]) -> float:
    """The towers' convolutions and linear layers, forward and backward, with no padding."""
    with torch.device("meta"), FlopCounterMode(display=False) as image:
        timm.create_model(towers.image, num_classes=0)(torch.empty(1, 3, 224, 224)).sum().backward()
    with torch.device("meta"):
        layers = AutoModel.from_config(AutoConfig.from_pretrained(towers.text)).encoder
    weights = sum(parameter.numel() for parameter in layers.parameters() if parameter.ndim == 2)
    tokens = sum(map(len, AutoTokenizer.from_pretrained(towers.text)(captions)["input_ids"])) / len(captions)
    return (image.get_total_flops() + 6 * weights * tokens) / 1e9


def best_gigaflops(precision: str, device: str, largest: int) -> float:
    """The best single product, at any of three sizes, by any kernel."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision == "tf32"
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision, torch.float32)
    rates = []
    for size in (largest // 4, largest // 2, largest):
        x, weight = (torch.randn(rows, size, dtype=dtype, device=device) for rows in (4 * largest, size))
        as_image = x.view(16, -1, 1, size).permute(0, 3, 1, 2)
        kernels = [(F.linear, (x, weight)), (F.conv2d, (as_image, weight[..., None, None]))]
        if x.is_cpu and precision == "fp32":
            kernels.append((torch.ops.mkldnn._linear_pointwise, (x, weight, None, "none", [], "")))
        for product, inputs in kernels * 4:
            started = time.perf_counter()
            product(*inputs)[0, 0].flatten()[0].item()
            rates.append(2 * len(x) * size**2 / (time.perf_counter() - started) / 1e9)
    return max(rates)
