"""What every tower provides. To add one, subclass `ImageTower` or `TextTower`, and add it to `registry.TOWERS`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from vtssl.console import log
from vtssl.network.towers.adapters import adapter_weights, add_adapters
from vtssl.network.towers.modes import evaluating
from vtssl.network.towers.trunk import Blocks, Cached, Trunk
from vtssl.registry import TOWERS, resolve
from vtssl.runtime.sharded import mesh_of
from vtssl.settings.config import Config

# How many inputs pass through a tower at once, outside training.
AT_ONCE = {"image": 32, "text": 128}


def at_once(modality: str, device: torch.device) -> int:
    """The same on a device: as many for each 8 GB of a GPU's memory, since a large GPU would wait for the host."""
    memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0
    return AT_ONCE[modality] * min(8, max(1, memory // 2**33))


class Tower(nn.Module, ABC):
    """A backbone and its pooling: inputs in, one row of `width` features out for each."""

    backbone: Any
    width: int
    frozen = False
    trunk: Trunk | None = None
    """The part that is frozen, if the rest trains."""
    separable = True
    """False if the blocks take more from an input than the block before them hands on, as a mask of its pixels."""
    shapes_vary = False
    """True if every batch has its own shape, so that compiling a graph for each would never end."""
    stored_key: str | None = None
    """A key that only this class puts in its description."""
    library: str | None = None
    """The export format that can hold this tower alone, if there is one."""

    def __init__(self) -> None:
        super().__init__()
        self._trunks: dict[int, Trunk] = {}
        self._held: list[Tensor] = []

    @classmethod
    def recognises(cls, config: Config) -> bool:
        """Whether this class builds the model that image.name or text.name gives."""
        return True

    @classmethod
    def stored_as(cls, description: dict[str, Any], folder: Path) -> bool:
        """Whether this class wrote what `describe` left in a saved model."""
        return cls.stored_key is None or cls.stored_key in description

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
    def collate(self, items: Sequence[Any]) -> Any:
        """The input for resized images, or for texts."""

    @abstractmethod
    def example(self) -> Any:
        """Two rows of input."""

    @abstractmethod
    def other_example(self) -> Any:
        """Three rows of input that are unlike each other and unlike `example`."""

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
        """The tower's output, for its inputs or for what a cache has of them."""
        return inputs.features() if isinstance(inputs, Cached) else self(inputs)

    def keep_pace(self) -> None:
        """For a process with nothing to encode. If the tower is sharded, the others need it to run each block too."""
        if mesh_of(self):
            with evaluating(self):
                self(self.example())

    @cached_property
    def blocks(self) -> Blocks:
        with evaluating(self):
            return Blocks.of(self, self.backbone, lambda: self(self.example()))

    def split(self, count: int | None) -> Trunk | None:
        """The part before the last `count` blocks, if there is one. The tower does not change."""
        depth = 0 if count is None else len(self.blocks.modules) - count
        if depth > 0 and depth not in self._trunks:  # They are kept, since checking one takes several passes.
            self._trunks[depth] = Trunk(self, depth)
        return self._trunks.get(depth)

    def train_only(self, count: int | None, lora_rank: int | None = None) -> None:
        """Freezes all before the last `count` blocks. With `lora_rank`, adapters train in the place of those blocks."""
        if count is None and not lora_rank:
            return
        if not (blocks := self.blocks.modules):
            log.warning(f"{type(self.backbone).__name__} has no blocks to choose among, so all of it trains.")
        depth = 0 if count is None else max(0, len(blocks) - count)
        if blocks and (depth or lora_rank):
            self.trunk = self.split(count) or Trunk(self, 0)
            self._hold(weight for weight, own in self.blocks.weight_depths().items() if own <= depth)
            if lora_rank and blocks[depth:] and not adapter_weights(self):
                add_adapters(self.backbone, blocks[depth:], lora_rank)
                del self.blocks  # They have new modules.
            self.train(self.training)

    def as_rows(self, states: Tensor, inputs: Any) -> Tensor:
        """A block's output, with a row for each input."""
        return states

    def from_rows(self, states: Tensor, inputs: Any) -> Tensor:
        """The reverse of `as_rows`."""
        return states

    def stand_in(self, inputs: Any) -> Any:
        """What the tower is called with when the output of its trunk is known."""
        return inputs

    def compile_trained_part(self) -> None:
        # Block by block after a trunk, whose own blocks do not run.
        for part in self.blocks.modules[self.trunk.depth :] if self.trunk else [self.backbone]:
            part.compile(dynamic=self.shapes_vary or None)

    def freeze(self) -> None:
        self.frozen = True
        self._hold(self.parameters())
        self.eval()

    def thaw(self) -> None:
        """Undoes `freeze` and `train_only` for the next stage. Adapters stay, with the weights beneath them frozen."""
        self.frozen, self.trunk = False, None
        while self._held:
            self._held.pop().requires_grad_(True)

    def _hold(self, weights: Iterable[Tensor]) -> None:
        self._held += [weight.requires_grad_(False) for weight in weights if weight.requires_grad]

    def train(self, mode: bool = True) -> Self:
        super().train(mode and not self.frozen)
        if self.trunk:
            # Statistics that were gathered on far more data stay, in the blocks that train too.
            norms = (module for module in self.modules() if hasattr(module, "track_running_stats"))
            for module in (*self.trunk.modules, *norms):
                module.training = False
        return self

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
