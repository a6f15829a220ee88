"""Batches of images, each with a target."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from vtssl.data.batching.batch import Batch, Pair
from vtssl.data.batching.samplers import Sample
from vtssl.data.images.decoding import Resize
from vtssl.data.images.resized import ResizedImageCache
from vtssl.data.images.views import DRAWS, ViewAugmentation, ViewInputs
from vtssl.settings.config import Config
from vtssl.tasks.base import batch_of, stacked


class ImageCollator:
    """X is a view in training, and otherwise the whole image, as evaluation sees it."""

    def __init__(self, resize: Resize, config: Config, training: bool, target: Callable[[Sample], Tensor]) -> None:
        size = ViewAugmentation(config.augment, config.views, resize.size).source_size if training else resize.size
        self.resized = ResizedImageCache(resize._replace(size=size), training and config.data.reduced_decoding)
        self._training = training
        self._target = target

    def make(self, sample: Sample) -> Pair:
        return Pair((self.resized(sample.image), torch.rand(DRAWS)), self._target(sample), ())

    def collate(self, pairs: Sequence[Pair]) -> Batch:
        sources = ViewInputs(*map(torch.stack, zip(*(pair.x for pair in pairs), strict=True)))
        return batch_of(sources if self._training else sources.pixels, {"forward": stacked(pairs)})
