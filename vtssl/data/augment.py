"""Random changes to a training image. They draw from torch's global generator, which the loader seeds."""

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms import v2

from vtssl.config import Augment
from vtssl.data.images import Resize

NO_AUGMENTATION = Augment(min_crop=1.0, flip=False, color_jitter=0.0)


class Augmentation:
    def __init__(self, settings: Augment, resize: Resize) -> None:
        self._settings = settings
        self._resize = resize
        self._jitter = v2.ColorJitter(*[settings.color_jitter] * 3)

    def __call__(self, image: Image.Image, may_flip: bool = True) -> Tensor:
        pixels = self._resize(image, self._crop(image) if self._settings.min_crop < 1 else None)
        if self._settings.flip and torch.rand(()) < 0.5 and may_flip:
            pixels = pixels.flip(-1)
        return self._jitter(pixels) if self._settings.color_jitter else pixels

    def _crop(self, image: Image.Image) -> tuple[int, int, int, int]:
        # Around the image's own shape, so that crops are squashed as evaluation squashes the whole.
        shape = image.width / image.height
        top, left, height, width = v2.RandomResizedCrop.get_params(
            image, scale=[self._settings.min_crop, 1.0], ratio=[shape * 3 / 4, shape * 4 / 3]
        )
        return left, top, left + width, top + height
