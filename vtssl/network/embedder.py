"""Captions for a stream of images, as rows of tokens, so that processes can gather them as they do features."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from vtssl.data.images.decoding import BadImage
from vtssl.evaluation.features import encode_prepared
from vtssl.network.towers.base import at_once

if TYPE_CHECKING:
    from vtssl.network.model import Model


def generate_readable(model: Model, images: Iterable[Any]) -> Iterator[Tensor | BadImage]:
    """Yields the tokens of each image's caption, or the reason that the image cannot be read."""
    decoder, resize = model.needed_caption_decoder(), model.needed_image_tower().resize

    def generate(pixels: list[Tensor]) -> Tensor:
        with model.inferring():
            return decoder.generate(decoder.see(model.represent("image", torch.stack(pixels).to(model.device))))

    return encode_prepared(resize.whole, generate, images, at_once("image", model.device))
