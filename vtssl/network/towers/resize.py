"""From a decoded image to the square of pixels that a tower takes."""

from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2 import functional as tv

from vtssl.data.images.decoding import ImageInput, decode

# An image is thin if one side is more than this many times the other.
_THIN = 100


class Resize(NamedTuple):
    """Resizes an image, or the `box` of it, to the uint8 square that a tower takes."""

    size: int
    interpolation: str
    crop: float | None = None
    """The share of the shorter side that a centre crop keeps. With None the whole image is kept, squashed."""
    resizer: str = "pillow"
    """Whose arithmetic to follow. transformers' image processors round some pixels another way than Pillow does."""

    @property
    def short_side(self) -> int:
        return round(self.size / (self.crop or 1))

    def __call__(self, image: Image.Image, box: tuple[float, float, float, float] | None = None) -> Tensor:
        if box or not self.crop:
            return self.scaled(image, self.size, self.size, box)
        width, height = (int(self.short_side * side / min(image.size)) for side in image.size)
        # torchvision's CenterCrop rounds the margin, and transformers cuts it off.
        left, top = ((round if self.resizer == "pillow" else int)((side - self.size) / 2) for side in (width, height))
        if _is_thin(image):  # Enlarged whole, a file of 140 bytes would take gigabytes.
            across, down = image.width / width, image.height / height
            box = left * across, top * down, (left + self.size) * across, (top + self.size) * down
            return self.scaled(image, self.size, self.size, box)
        return tv.crop(self.scaled(image, width, height), top, left, self.size, self.size)

    def scaled(self, image: Image.Image, width: int, height: int, box: Any = None) -> Tensor:
        resampling = Image.Resampling[self.interpolation.upper()]
        if _is_thin(image):
            # The filter's weights grow with the long side, so that is first reduced by a whole factor.
            image, box = _around(image, box) if box else (image, None)
            image = image.resize((width, height), resampling, box, reducing_gap=8)
        elif box or self.resizer == "pillow":
            image = image.resize((width, height), resampling, box)
        return tv.resize(torch.from_numpy(np.array(image)).permute(2, 0, 1), [height, width], resampling.value)

    def squared(self, size: int) -> "Resize":
        """The same at another size, as a plain square of three channels."""
        return Resize(size, *self[1:])

    def by_torch(self) -> "Resize":
        """Squashes to the same square with torch's arithmetic."""
        return Resize(self.size, self.interpolation, None, "transformers")

    def whole(self, source: ImageInput) -> Tensor:
        return self(decode(source))


def _is_thin(image: Image.Image) -> bool:
    return max(image.size) > _THIN * min(image.size)


def _around(image: Image.Image, box: tuple[float, ...]) -> tuple[Image.Image, tuple[float, ...]]:
    """The part of a thin image that `box` needs, and the box in it. Pillow keeps only seven digits of a box."""
    margin = min(image.size) + 4
    left, top = (max(0, int(start) - margin) for start in box[:2])
    right, bottom = (min(side, int(end) + margin) for side, end in zip(image.size, box[2:], strict=True))
    return image.crop((left, top, right, bottom)), (box[0] - left, box[1] - top, box[2] - left, box[3] - top)
