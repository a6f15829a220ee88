"""Batches of images, each with a target."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from vtssl.data.batching.batch import Batch, Pair
from vtssl.data.batching.samplers import Draw
from vtssl.data.images.decoding import Resize
from vtssl.data.images.resized import Squares
from vtssl.data.images.views import DRAWS, Sources, ViewMaker
from vtssl.settings.config import Config
from vtssl.tasks.base import batch_of, stacked


class ImageTargets:
    """X is a view in training, and otherwise the whole image, as evaluation sees it."""

    def __init__(self, resize: Resize, config: Config, training: bool, target: Callable[[Draw], Tensor]) -> None:
        size = ViewMaker(config.augment, config.views, resize.size).source_size if training else resize.size
        self.squares = Squares(resize._replace(size=size), training and config.data.reduced_decoding)
        self._training = training
        self._target = target

    def make(self, draw: Draw) -> Pair:
        return Pair((self.squares(draw.image), torch.rand(DRAWS)), self._target(draw), ())

    def collate(self, pairs: Sequence[Pair]) -> Batch:
        sources = Sources(*map(torch.stack, zip(*(pair.x for pair in pairs), strict=True)))
        return batch_of(sources if self._training else sources.pixels, {"forward": stacked(pairs)})
