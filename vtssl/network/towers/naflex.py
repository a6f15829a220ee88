"""The image half of a SigLIP 2 of the NaFlex kind, which keeps an image's aspect ratio within a budget of patches."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from transformers.models.siglip2.image_processing_siglip2 import (
    convert_image_to_patches,
    get_image_size_for_max_num_patches,
)

from vtssl.network.towers.image import check_patches
from vtssl.network.towers.layouts import model_config
from vtssl.network.towers.resize import Resize
from vtssl.network.towers.vision import VisionTower, load_processor
from vtssl.settings.config import Config


class _ResizeToPatches(Resize):
    """Packs a whole image's patches into the usual square, with their grid's shape in a fourth channel.

    Images of any aspect ratio can then be stacked, cached and sent to a device like all others.
    """

    patch: int

    def __call__(self, image: Image.Image, box: tuple[float, float, float, float] | None = None) -> Tensor:
        if box:
            return super().__call__(image, box)
        budget = (self.size // self.patch) ** 2
        height, width = get_image_size_for_max_num_patches(image.height, image.width, self.patch, budget)
        patches = convert_image_to_patches(self.scaled(image, width, height), self.patch).flatten()
        packed = F.pad(patches, (0, 4 * self.size**2 - len(patches)))
        packed[-8:] = torch.tensor([height // self.patch, width // self.patch], dtype=torch.int32).view(torch.uint8)
        return packed.view(4, self.size, self.size)


class NaFlexTower(VisionTower):
    """data.image_size is the side of the square that has as many patches as the budget. Training crops are squares."""

    separable = False

    def __init__(self, backbone: Any, description: dict[str, Any]) -> None:
        super().__init__(backbone, description)
        self.resize = _ResizeToPatches(*self.resize)
        self.resize.patch = backbone.config.patch_size

    @classmethod
    def recognises(cls, config: Config) -> bool:
        found = model_config("image.name", config.image.name)
        return found.get("model_type") in ("siglip2", "siglip2_vision_model")

    @classmethod
    def stored_as(cls, description: dict[str, Any], folder: Path) -> bool:
        return description["architecture"] == "siglip2_vision_model"

    def processor(self) -> Any:
        about, patch = self.description, self.backbone.config.patch_size
        return transformers.Siglip2ImageProcessor(
            patch_size=patch,
            max_num_patches=(self.resize.size // patch) ** 2,
            resample=Image.Resampling[about["interpolation"].upper()],
            image_mean=about["mean"],
            image_std=about["std"],
        )

    @property
    def normalize(self) -> Callable[[Tensor], Tensor]:
        """Leaves the pixels as they are, since `forward` must unpack them first."""
        return torch.nn.Identity()

    def forward(self, pixels: Tensor) -> Tensor:
        if pixels.shape[1] != 4:
            return self.pooled(pixels)
        patches = pixels[:, :3].reshape(len(pixels), -1, self.backbone.config.patch_size**2, 3)
        return self._of_patches(patches, pixels.flatten(1)[:, -8:].contiguous().view(torch.int32).long())

    def pooled(self, pixels: Tensor) -> Tensor:
        """For images that all have one shape, in whole patches."""
        patch = self.backbone.config.patch_size
        grid = pixels.unflatten(3, (-1, patch)).unflatten(2, (-1, patch)).permute(0, 2, 4, 3, 5, 1)
        shapes = [pixels.new_full(pixels.shape[:1], side, dtype=torch.int64) for side in grid.shape[1:3]]
        return self._of_patches(grid.flatten(3, 4).flatten(1, 2), torch.stack(shapes, dim=1))

    def _of_patches(self, patches: Tensor, shapes: Tensor) -> Tensor:
        values = ((patches.to(self.mean.dtype) / 255 - self.mean.flatten()) / self.std.flatten()).flatten(2)
        mask = torch.arange(patches.shape[1], device=patches.device) < shapes.prod(dim=1, keepdim=True)
        return self.backbone(values, mask.int(), shapes).pooler_output

    def _resized(self, description: dict[str, Any]) -> Self:
        check_patches(description["size"], self.backbone.config.patch_size)
        return super()._resized(description)

    @staticmethod
    def _preprocessing(name: str, config: Any) -> dict[str, Any]:
        processor = load_processor(name, config)
        return {
            "size": math.isqrt(processor.max_num_patches) * config.patch_size,
            "interpolation": Image.Resampling(int(processor.resample)).name.lower(),
            "resizer": "transformers",
            "mean": list(processor.image_mean),
            "std": list(processor.image_std),
        }
