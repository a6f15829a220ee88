"""Augmentation of a captioned image. It draws from torch's global generator, which the loader seeds."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.transforms import v2

from vtssl.data.images.decoding import ImageInput, MinimumSize
from vtssl.network.towers.resize import Resize
from vtssl.settings.sections import Augment
from vtssl.tasks.augmentation.transform import Transform, transformed

# A reduced crop has as many pixels as the square, but one side may be only this share of the square's.
_SHORTEST = 2 / 3
# From this side on, a crop loses nothing by lying on whole pixels.
_FINE_ENOUGH = 200


def crop(draws: Sequence[float], settings: Augment) -> tuple[float, float, float, float]:
    """A crop's left, top, width and height from four random numbers, as shares so that it is known before decoding."""
    size, shape, across, down = draws
    area = 1 - size * (1 - settings.min_crop)
    stretch = min(settings.stretch, 1 / area) ** (2 * shape - 1)
    width, height = min(1, math.sqrt(area * stretch)), min(1, math.sqrt(area / stretch))
    return across * (1 - width), down * (1 - height), width, height


class Augmentation:
    """Decodes an image, and gives a random crop of it, resized, perhaps flipped, and with jittered colours."""

    def __init__(
        self, settings: Augment, resize: Resize, reduced_decoding: bool = False, transform: Transform | None = None
    ) -> None:
        # torch's resizing is several times as fast as Pillow's, but takes only a box of whole pixels.
        self._whole_pixels = resize.interpolation in ("bilinear", "bicubic")
        self.resize = resize
        self._settings = settings
        self._reduced_decoding = reduced_decoding
        self._transform = transform
        self._jitter = v2.ColorJitter(*[settings.color_jitter] * 3)

    def __call__(self, source: ImageInput, may_flip: bool = True) -> Tensor:
        *draws, mirror = torch.rand(5, dtype=torch.float64).tolist()
        left, top, width, height = crop(draws, self._settings)
        size = self.resize.size
        minimum = MinimumSize(size**2 / (width * height), _SHORTEST * size / min(width, height))
        image = transformed(source, self._transform, minimum if self._reduced_decoding else None)
        if self.resize.crop:
            # This tower has never seen a squashed image, so its crops are squares of the shorter side.
            width, height = width * min(image.size) / image.width, height * min(image.size) / image.height
            left, top = draws[2] * (1 - width), draws[3] * (1 - height)
        right, bottom = min(1, left + width), min(1, top + height)
        box = left * image.width, top * image.height, right * image.width, bottom * image.height
        if self._settings.min_crop < 1 and self._whole_pixels and min(image.size) >= _FINE_ENOUGH:
            left, top, right, bottom = map(round, box)
            part = image.crop((left, top, max(right, left + 1), max(bottom, top + 1)))
            pixels = self.resize.by_torch()(part)
        elif self._settings.min_crop < 1:
            pixels = self.resize(image, box)
        else:
            pixels = (self.resize.squared(size) if self._settings.is_random else self.resize)(image)
        if self._settings.flip and mirror < 0.5 and may_flip:
            pixels = pixels.flip(-1)
        return self._jitter(pixels) if self._settings.color_jitter else pixels
