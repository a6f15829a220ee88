"""What image towers share: their preprocessing, which is stored with them."""

import json
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from vtssl.console import log
from vtssl.data.images.decoding import Resize
from vtssl.settings.config import Config
from vtssl.towers.base import Tower, dropout_options
from vtssl.towers.hub import explained


class ImageTower(Tower):
    """Takes images (n, 3, size, size), either as uint8 or as the floats that `normalize` gives."""

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: nn.Module, description: dict[str, Any]) -> None:
        super().__init__()
        self.backbone = backbone.to(memory_format=torch.channels_last)
        self.description = description
        self.resize = Resize(description["size"], description["interpolation"])
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(description[name]).view(-1, 1, 1), persistent=False)
        self._measure()

    def restarted(self, config: Config) -> Self:
        settings, size, own, before = (
            config.image,
            config.data.image_size,
            self.description["options"],
            self.resize.size,
        )
        options = own | dropout_options(settings.options, own, "image.options")
        with explained("image.name", settings.name, f"It was trained with data.image_size {before}."):
            tower = self.restore(self.description | {"options": options, "size": size}, Path())
            tower.load_state_dict(self.state_dict())
        if size != before:
            log.warning(f"{settings.name} was trained on {before} pixels, and data.image_size is {size}.")
        return tower

    def describe(self, folder: Path) -> dict[str, Any]:
        return self.description

    def identity(self) -> list[object]:
        return [json.dumps(self.description, sort_keys=True)]

    def checkpoint_activations(self) -> None:
        with explained("image.name", self.description["architecture"], "Turn train.checkpoint_activations off."):
            self.backbone.set_grad_checkpointing()

    def example(self) -> Tensor:
        return torch.zeros(2, 3, self.resize.size, self.resize.size, dtype=torch.uint8, device=self.mean.device)

    def levels(self, pixels: Tensor) -> Tensor:
        """uint8 pixels as values from 0 to 1. A tower for drawings sees one channel, with ink as 1."""
        levels = pixels.to(self.mean.dtype) / 255
        return 1 - levels.mean(dim=1, keepdim=True) if self.description.get("ink") else levels

    def normalize(self, pixels: Tensor) -> Tensor:
        return (self.levels(pixels) - self.mean) / self.std

    def forward(self, pixels: Tensor) -> Tensor:
        pixels = pixels.contiguous(memory_format=torch.channels_last)
        return self.backbone(self.normalize(pixels) if pixels.dtype == torch.uint8 else pixels)
