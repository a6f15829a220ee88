"""What every tower provides. To add one, subclass `ImageTower` or `TextTower`, and add it to `tables.TOWERS`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from vtssl.console import log
from vtssl.settings.config import Config
from vtssl.tables import TOWERS, resolve

# How many inputs pass through a tower at once, outside training.
AT_ONCE = {"image": 32, "text": 128}


class Tower(nn.Module, ABC):
    """A backbone and its pooling: inputs in, one row of `width` features out for each."""

    backbone: Any
    width: int
    frozen = False
    library: str | None = None
    """The export format that can hold this tower alone, if there is one."""

    @classmethod
    def recognises(cls, config: Config) -> bool:
        """Whether this class builds the model that image.name or text.name gives."""
        return True

    @classmethod
    def stored_as(cls, description: dict[str, Any], folder: Path) -> bool:
        """Whether this class wrote what `describe` left in a saved model."""
        return True

    @classmethod
    @abstractmethod
    def build(cls, config: Config, captions: Iterable[str]) -> Self:
        """The starting weights. `captions` are read only to train a tokenizer."""

    @classmethod
    @abstractmethod
    def restore(cls, description: dict[str, Any], folder: Path) -> Self:
        """The tower that `describe` described, with weights that are yet to be loaded."""

    @abstractmethod
    def restarted(self, config: Config) -> Self:
        """A copy of this tower, which a run has trained, as the start of another run."""

    @abstractmethod
    def example(self) -> Any:
        """Two rows of input."""

    @abstractmethod
    def describe(self, folder: Path) -> dict[str, Any]:
        """What `restore` needs to rebuild the tower without its weights. Files go in `folder`."""

    @abstractmethod
    def identity(self) -> list[object]:
        """Everything that its features depend on, apart from the weights and the input."""

    @abstractmethod
    def checkpoint_activations(self) -> None:
        """Turns on activation checkpointing: the backward pass recomputes activations, which saves memory."""

    def export(self, folder: Path) -> None:
        """Saves the backbone as its `library` loads it."""
        raise NotImplementedError

    def features(self, inputs: Any) -> Tensor:
        """The tower's output. A matrix is not an input, but this tower's features from a cache."""
        return inputs if isinstance(inputs, Tensor) and inputs.ndim == 2 else self(inputs)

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


def tower_type(side: str, config: Config) -> Any:
    return next(kind for kind in map(resolve, TOWERS[side]) if kind.recognises(config))


def restore_tower(side: str, description: dict[str, Any], folder: Path) -> Any:
    kind = next(kind for kind in map(resolve, TOWERS[side]) if kind.stored_as(description, folder))
    return kind.restore(description, folder)


def dropout_options(options: Mapping[str, Any], own: Mapping[str, Any], key: str) -> dict[str, Any]:
    """The dropout rates among `options`. A run's tower takes no others, which would change its architecture."""
    free = {name: value for name, value in without_nulls(options).items() if "drop" in name}
    if others := [
        name for name, value in without_nulls(options).items() if name not in free and own.get(name) != value
    ]:
        log.warning(f"A run's tower keeps its architecture, so these {key} are not applied: {', '.join(others)}.")
    return free


def without_nulls(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are set. Setting one to null takes back what a preset set."""
    return {name: value for name, value in options.items() if value is not None}
