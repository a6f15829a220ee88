"""A user's own augmentation: any function from a PIL image to a PIL image."""

import random
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image

from vtssl.data.images.decoding import ImageInput, MinimumSize, decode
from vtssl.errors import InputError

Transform = Callable[[Image.Image], Image.Image]


def transformed(source: ImageInput, transform: Transform | None, minimum: MinimumSize | None) -> Image.Image:
    """Decodes an image and applies `transform`, which gets it at full size."""
    if transform is None:
        return decode(source, minimum)
    # The loader has seeded torch for this sample. A transform may draw from the other two generators as well.
    seed, states = int(torch.randint(2**32, ())), (random.getstate(), np.random.get_state())
    random.seed(seed)
    np.random.seed(seed)
    try:
        image = transform(decode(source))
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
    if not isinstance(image, Image.Image):
        raise InputError(
            f"transform returned a {type(image).__name__}, but must return a PIL image. "
            "Leave out ToTensor and Normalize: the tower resizes and normalises images itself."
        )
    return decode(image)
