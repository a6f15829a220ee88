"""Low-rank adapters (LoRA), through peft. A saved model has them merged, so nothing that loads it needs to know."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from vtssl.runtime.sharded import like, whole

_ADAPTER = "default"


def add_adapters(backbone: nn.Module, blocks: Sequence[nn.Module], rank: int) -> None:
    """Gives each linear layer and plain convolution of `blocks` an adapter, and freezes their own weights."""
    from peft import LoraConfig, inject_adapter_in_model

    inside = {module for block in blocks for module in block.modules()}
    targets = {name: layer for name, layer in backbone.named_modules() if layer in inside and _takes_adapter(layer)}
    others = set(backbone.parameters()) - {weight for block in blocks for weight in block.parameters()}
    training = [weight for weight in others if weight.requires_grad]
    transposed = any(isinstance(layer, Conv1D) for layer in targets.values())
    inject_adapter_in_model(
        LoraConfig(r=rank, lora_alpha=rank, target_modules=list(targets), fan_in_fan_out=transposed), backbone
    )
    for weight in training:  # peft freezes all but the adapters.
        weight.requires_grad_(True)


def adapter_weights(model: nn.Module) -> list[nn.Parameter]:
    return [p for layer in _adapted(model).values() for p in (*layer.lora_A.parameters(), *layer.lora_B.parameters())]


@contextmanager
def merged(model: nn.Module) -> Iterator[None]:
    """Puts a plain layer in the place of each adapted one. peft's own merge and unmerge would round the weights."""
    layers = _adapted(model)
    try:
        for name, layer in layers.items():
            model.set_submodule(name, _merged_layer(layer))
        yield
    finally:
        for name, layer in layers.items():
            model.set_submodule(name, layer)


class AdaptersState:
    """What a checkpoint needs beside its merged model to go on exactly: the adapters, and the weights beneath them."""

    def __init__(self, model: nn.Module) -> None:
        self._layers = nn.ModuleList(_adapted(model).values())

    def state_dict(self) -> dict[str, Tensor]:
        return self._layers.state_dict()

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        own = self.state_dict()
        self._layers.load_state_dict({name: like(values, own.get(name, values)) for name, values in state.items()})


@torch.no_grad()
def _merged_layer(layer: Any) -> nn.Module:
    gathered = {id(own): nn.Parameter(whole(own).clone(), own.requires_grad) for own in layer.parameters()}
    plain = (twin := copy.deepcopy(layer, gathered)).get_base_layer()
    plain.weight += twin.get_delta_weight(_ADAPTER)
    for name, own in layer.get_base_layer().named_parameters():
        setattr(plain, name, nn.Parameter(like(plain.get_parameter(name), own), own.requires_grad))
    return plain


def _takes_adapter(layer: nn.Module) -> bool:
    # Not the output layer of nn.MultiheadAttention, which is never called.
    is_linear = isinstance(layer, nn.Linear | Conv1D) and "NonDynamically" not in type(layer).__name__
    return is_linear or (type(layer) is nn.Conv2d and layer.groups == 1)


def _adapted(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if "lora_A" in dict(module.named_children())}
