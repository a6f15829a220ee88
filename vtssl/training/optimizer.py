"""The optimisers, their parameter groups and state, and the learning rate schedule."""

import math
from collections.abc import Callable
from functools import partial

import torch
from timm.optim import Lars
from torch import Tensor, nn

from vtssl.network.model import Model
from vtssl.network.towers.adapters import adapter_weights
from vtssl.runtime.sharded import is_sharded, like
from vtssl.settings.config import Config
from vtssl.settings.sections import Train

OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adamw": partial(torch.optim.AdamW, fused=True),
    "adam": partial(torch.optim.Adam, fused=True),
    "lars": partial(Lars, momentum=0.9),
}


def build_optimizer(model: Model, config: Config, terms: nn.Module | None = None) -> torch.optim.Optimizer:
    """One parameter group for each learning rate scale, with and without weight decay, sharded and whole."""
    scales: dict[Tensor, float] = {}
    for side, tower in model.towers().items():
        if config.towers[side].pretrained:
            head = (
                [p for name, p in model.task.named_parameters() if name in model.task.pretrained] if model.task else []
            )
            head += model.projection(side).parameters() if model.origin and not (tower.frozen or config.teacher) else ()
            scales |= dict.fromkeys([*tower.parameters(), *head], config.towers[side].lr_scale)
            scales |= dict.fromkeys(adapter_weights(tower), 1.0)
    if decoder := model.caption_decoder:
        scales |= {p: config.decoder.lr_scale for name, p in decoder.named_parameters() if name in decoder.pretrained}
    groups: dict[tuple[float, bool, bool], list[tuple[str, nn.Parameter]]] = {}
    for name, parameter in [*model.named_parameters(), *(terms.named_parameters() if terms else ())]:
        if parameter.requires_grad:
            # Norms, biases and the temperature are the parameters with fewer than two dimensions.
            kind = scales.get(parameter, 1.0), parameter.ndim >= 2, is_sharded(parameter)
            groups.setdefault(kind, []).append((name, parameter))
    decay = config.train.weight_decay
    return OPTIMIZERS[config.train.optimizer](
        [
            # Without always_adapt, timm's LARS is plain SGD at a decay of 0.
            {"params": named, "lr_scale": scale, "weight_decay": decay if decays else 0.0, "always_adapt": decays}
            # The processes agree on fp16's overflows only if the first gradient is a sharded one.
            for (scale, decays, _), named in sorted(groups.items(), key=lambda group: not group[0][2])
        ]
    )


class OptimizerState:
    """An optimiser's state as tensors named "<parameter>:<moment>", which safetensors can hold."""

    def __init__(self, optimizer: torch.optim.Optimizer, untrained: tuple[str, ...] = ()) -> None:
        """Stored moments whose names start as one of `untrained` are dropped. Any other must have its weight."""
        self._untrained = untrained
        self._state, groups = optimizer.state, optimizer.param_groups
        self._parameters = {
            n: p for group in groups for n, p in zip(group["param_names"], group["params"], strict=True)
        }

    def state_dict(self) -> dict[str, Tensor]:
        named = self._parameters.items()
        return {f"{name}:{key}": value for name, weight in named for key, value in self._state.get(weight, {}).items()}

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        for entry, value in tensors.items():
            name, _, key = entry.rpartition(":")
            if name.startswith(self._untrained):
                continue
            if (parameter := self._parameters.get(name)) is None:
                raise RuntimeError(f"{name} trained there, and is not a weight that trains now.")
            # The fused kernel takes for granted that a moment is laid out as its channels-last weight is.
            own = parameter if value.shape == parameter.shape and key != "step" else value
            self._state[parameter][key] = torch.empty_like(own, device=parameter.device).copy_(like(value, own))


def learning_rate(step: int, steps: int, settings: Train) -> float:
    """The learning rate of a step, counted from 0: a linear warm-up, then the schedule. It is never quite 0."""
    rising = math.ceil(settings.warmup * steps)
    if step < rising:
        return settings.lr * (step + 1) / rising
    if settings.schedule == "constant":
        return settings.lr
    return settings.lr * (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2
