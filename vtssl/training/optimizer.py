"""The optimisers, their groups of weights, and the schedule of their rate."""

import math
from collections.abc import Callable
from functools import partial

import torch
from timm.optim import Lars
from torch import nn

from vtssl.model import Model
from vtssl.settings.config import Config
from vtssl.settings.sections import Train

OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adamw": partial(torch.optim.AdamW, fused=True),
    "adam": partial(torch.optim.Adam, fused=True),
    "lars": partial(Lars, momentum=0.9),
}


def build_optimizer(model: Model, config: Config) -> torch.optim.Optimizer:
    towers = [(tower, getattr(config, name)) for name, tower in model.towers().items()]
    scales = {p: settings.lr_scale for tower, settings in towers if settings.pretrained for p in tower.parameters()}
    groups: dict[tuple[float, bool], list[tuple[str, nn.Parameter]]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            # Norms, biases and the temperature are the parameters with fewer than two dimensions.
            groups.setdefault((scales.get(parameter, 1.0), parameter.ndim >= 2), []).append((name, parameter))
    decay = config.train.weight_decay
    return OPTIMIZERS[config.train.optimizer](
        [
            # Without always_adapt, timm's LARS is plain SGD at a decay of 0.
            {"params": named, "lr_scale": scale, "weight_decay": decay if decays else 0.0, "always_adapt": decays}
            for (scale, decays), named in groups.items()
        ]
    )


def learning_rate(step: int, steps: int, settings: Train) -> float:
    """The rate of step `step`, counted from 0: a linear rise, then the schedule. No step has a rate of 0."""
    rising = math.ceil(settings.warmup * steps)
    if step < rising:
        return settings.lr * (step + 1) / rising
    if settings.schedule == "constant":
        return settings.lr
    return settings.lr * (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2
