"""What image towers share: their preprocessing, which is stored with them."""

import json
import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from vtssl.console import log
from vtssl.errors import InputError
from vtssl.network.towers.base import Tower, dropout_options
from vtssl.network.towers.hub import explained
from vtssl.network.towers.resize import Resize
from vtssl.runtime.kernels.layout import image_layout
from vtssl.settings.config import Config

# Along one side. SigLIP loses little with ten, and nearly half of its recall with eight.
_FEWEST_PATCHES = 10


class ImageTower(Tower):
    """Takes images (n, 3, size, size), either as uint8 or as the floats that `normalize` gives."""

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: nn.Module, description: dict[str, Any]) -> None:
        super().__init__()
        self.backbone = backbone.to(memory_format=torch.channels_last)
        self.description = description
        self.resize = Resize(**{key: description[key] for key in Resize._fields if key in description})
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(description[name]).view(-1, 1, 1), persistent=False)
        self._measure()

    @property
    def pooling(self) -> str:
        return self.description.get("pooling", "model")

    @property
    def prefix_tokens(self) -> int:
        """The number of tokens before the patches, of which the first is the class token. 0 if it has none."""
        return 0

    def restarted(self, config: Config) -> Self:
        settings, size, own = config.image, config.data.image_size, self.description["options"]
        if size != self.resize.size:
            log.warning(f"{settings.name} was trained on {self.resize.size} pixels, and data.image_size is {size}.")
        # A tower that joins its class token and its mean goes on doing so.
        pooling = self.pooling if settings.pooling == "model" else settings.pooling
        return self._at(size, pooling, dropout_options(settings.options, own, "image.options"), settings.name)

    def at_size(self, size: int) -> Self:
        return self._at(size, self.pooling, {}, self.description["architecture"])

    def smaller_size(self) -> int | None:
        """A size with half as many patches, unless so few are left that a pretrained tower would fail."""
        patch = self.patch_size
        patches = round(self.resize.size / patch / math.sqrt(2)) if patch else 0
        return patch * patches if patch and patches >= _FEWEST_PATCHES else None

    @property
    def patch_size(self) -> int | None:
        """If it has patches, and takes another number of them."""
        return None

    def describe(self, folder: Path) -> dict[str, Any]:
        return self.description

    def identity(self) -> list[object]:
        return [json.dumps(self.description, sort_keys=True)]

    def checkpoint_activations(self) -> None:
        with explained("image.name", self.description["architecture"], "Turn train.checkpoint_activations off."):
            self.backbone.set_grad_checkpointing()

    def collate(self, items: Sequence[Any]) -> Tensor:
        return torch.stack([torch.as_tensor(pixels) for pixels in items]).to(self.mean.device)

    def example(self) -> Tensor:
        return torch.zeros(2, 3, self.resize.size, self.resize.size, dtype=torch.uint8, device=self.mean.device)

    def other_example(self) -> Tensor:
        shape, generator = (3, *self.example().shape[1:]), torch.Generator().manual_seed(0)
        return torch.randint(256, shape, generator=generator, dtype=torch.uint8).to(self.mean.device)

    def stand_in(self, inputs: Any) -> Tensor:
        """One blank image, since only the stem will see it."""
        return self.example()[:1]

    def levels(self, pixels: Tensor) -> Tensor:
        """uint8 pixels as values from 0 to 1. A tower for drawings sees one channel, with ink as 1."""
        return _levels(pixels, self.mean.dtype, self.description.get("ink", False))

    @property
    def normalize(self) -> Callable[[Tensor], Tensor]:
        """From uint8 pixels to the backbone's input. It pickles without the weights."""
        return partial(_normalized, self.mean, self.std, self.description.get("ink", False))

    def forward(self, pixels: Tensor) -> Tensor:
        pixels = pixels.contiguous(memory_format=image_layout(pixels.device))
        return self.pooled(self.normalize(pixels) if pixels.dtype == torch.uint8 else pixels)

    def pooled(self, pixels: Tensor) -> Tensor:
        """The features of normalised pixels."""
        return self.backbone(pixels)

    def _apply(self, *arguments: Any, **options: Any) -> Self:
        """torch's only notice of a move to a device. Weights in channels-last would impose it on any input."""
        super()._apply(*arguments, **options)
        if image_layout(self.mean.device) == torch.contiguous_format:
            self.backbone.to(memory_format=torch.contiguous_format)
        return self

    def _at(self, size: int, pooling: str, options: dict[str, Any], name: str) -> Self:
        """This tower's weights, at another size or with another pooling or dropout."""
        if pooling == "class_and_mean" and not self.prefix_tokens:
            raise InputError(f"image.pooling is class_and_mean, but {name} has no class token. Set it to model.")
        if (size, pooling, options) == (self.resize.size, self.pooling, {}):
            return self
        changes = {"size": size, "pooling": pooling, "options": self.description["options"] | options}
        with explained("image.name", name, f"Its own data.image_size is {self.resize.size}."):
            return self._resized(self.description | changes)

    def _resized(self, description: dict[str, Any]) -> Self:
        tower = self.restore(description, Path())
        tower.load_state_dict(self.state_dict())
        return tower


def _levels(pixels: Tensor, dtype: torch.dtype, is_ink: bool) -> Tensor:
    levels = pixels.to(dtype) / 255
    return 1 - levels.mean(dim=1, keepdim=True) if is_ink else levels


def _normalized(mean: Tensor, std: Tensor, is_ink: bool, pixels: Tensor) -> Tensor:
    return (_levels(pixels, mean.dtype, is_ink) - mean) / std


def class_and_mean(tokens: Tensor, prefix_tokens: int) -> Tensor:
    """The class token, joined with the mean of the patches."""
    return torch.cat([tokens[:, 0], tokens[:, prefix_tokens:].mean(dim=1)], dim=1)


def check_patches(size: int, patch: Any) -> None:
    """Refuses a size at which a vision transformer would never see the last rows and columns."""
    if (patch := max(patch) if isinstance(patch, list | tuple) else patch) and size % patch:
        nearest = " or ".join(str(fit) for fit in (size - size % patch, size - size % patch + patch) if fit)
        raise InputError(
            f"data.image_size is {size}, but this tower sees patches of {patch} pixels, and would miss the last "
            f"{size % patch} rows and columns. Set --data.image_size {nearest}."
        )
