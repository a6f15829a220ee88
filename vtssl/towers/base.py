"""What all towers share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from vtssl.console import log


class Tower(nn.Module, ABC):
    """A backbone and its pooling: inputs in, one row of `width` features out for each."""

    backbone: Any
    width: int
    frozen = False

    @abstractmethod
    def example(self) -> Any:
        """Two rows of input."""

    @abstractmethod
    def describe(self, folder: Path) -> dict[str, Any]:
        """What `restore` needs to rebuild the tower without its weights. Files go in `folder`."""

    @abstractmethod
    def identity(self) -> list[object]:
        """All that its features depend on, apart from the weights and the input."""

    @abstractmethod
    def checkpoint_activations(self) -> None:
        """From now on the backward pass computes activations again, which saves keeping them."""

    def compile_backbone(self) -> None:
        self.backbone.compile()

    def freeze(self) -> None:
        self.frozen = True
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and not self.frozen)

    def _measure(self) -> None:
        # Attributes such as timm's num_features are not always the pooled width.
        with torch.no_grad():
            _, self.width = self.eval()(self.example()).shape


def dropout_options(options: Mapping[str, Any], own: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Of the options for a run's tower, those that leave its weights meaning what they did: the rates of dropout."""
    free = {name: value for name, value in without_nulls(options).items() if "drop" in name}
    if others := [
        name for name, value in without_nulls(options).items() if name not in free and own.get(name) != value
    ]:
        log.warning(f"A run's tower keeps its shape, so these {key} are not applied: {', '.join(others)}.")
    return free


def without_nulls(options: Mapping[str, Any]) -> dict[str, Any]:
    """An option that is set to null takes back what a preset set."""
    return {name: value for name, value in options.items() if value is not None}
