"""AdamW, its groups of weights, and the schedule of its rate."""

import math

import torch
from torch import nn

from vtssl.config import Config
from vtssl.model import Model


def build_optimizer(model: Model, config: Config) -> torch.optim.Optimizer:
    towers = ((model.image_tower, config.image), (model.text_tower, config.text))
    scales = {p: settings.lr_scale for tower, settings in towers if settings.pretrained for p in tower.parameters()}
    groups: dict[tuple[float, bool], list[tuple[str, nn.Parameter]]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            # Norms, biases and the temperature are the parameters with fewer than two dimensions.
            groups.setdefault((scales.get(parameter, 1.0), parameter.ndim >= 2), []).append((name, parameter))
    return torch.optim.AdamW(
        [
            {"params": named, "lr_scale": scale, "weight_decay": config.train.weight_decay if decays else 0.0}
            for (scale, decays), named in groups.items()
        ],
        fused=True,
    )


def learning_rate(step: int, steps: int, peak: float, warmup: float) -> float:
    """The rate of step `step`, counted from 0: a linear rise, then half a cosine. No step has a rate of 0."""
    rising = math.ceil(warmup * steps)
    if step < rising:
        return peak * (step + 1) / rising
    return peak * (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2
