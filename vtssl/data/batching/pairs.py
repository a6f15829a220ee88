"""How a record becomes an input X and its signal S, where a tower reads each."""

import re
from collections.abc import Callable, Mapping, Sequence

import torch

from vtssl.data.batching.batch import Batch, Inputs, Pair
from vtssl.data.batching.samplers import Sample
from vtssl.data.feature_cache import FeatureCache
from vtssl.data.images.augment import Augmentation
from vtssl.data.images.resized import ResizedImageCache
from vtssl.data.images.views import DRAWS, ViewInputs
from vtssl.seeds import stable_hash


class CaptionCollator:
    """X is an image and S one of its captions. Successive epochs take its captions in turn."""

    _NAMES_A_SIDE = re.compile(r"\b(left|right)", re.IGNORECASE)

    def __init__(
        self,
        augment: Augmentation,
        tokenize: Callable[[Sequence[str]], Inputs],
        seed: int,
        caches: Mapping[str, FeatureCache] | None = None,
    ) -> None:
        """`caches` has one for each modality whose features never change."""
        self._images, self._texts = map((caches or {}).get, ("image", "text"))
        self._augment = augment
        self._tokenize = tokenize
        self._seed = seed

    def make(self, sample: Sample) -> Pair:
        image, captions, epoch = sample.image, sample.captions, sample.epoch
        caption = captions[(stable_hash(self._seed, "caption", image.name) + epoch) % len(captions)]
        may_flip = not self._NAMES_A_SIDE.search(caption)
        x = self._images.image(image, self._augment.resize) if self._images else self._augment(image, may_flip)
        # Names can repeat across shards, so an image is known by its name and its captions.
        keys = (stable_hash(image.name, *captions), stable_hash(*caption.casefold().split()))
        return Pair(x, self._texts.text(caption) if self._texts else caption, keys)

    def collate(self, pairs: Sequence[Pair]) -> Batch:
        x, s, keys = map(list, zip(*pairs, strict=True))
        # Stacked in the layout that they were decoded in, which is the tower's.
        images = x if self._images else torch.stack([pixels.permute(1, 2, 0) for pixels in x]).permute(0, 3, 1, 2)
        return Batch(images, s if self._texts else self._tokenize(s), torch.tensor(keys))


class ViewCollator:
    """X and S are views of one image, or with `two_images` of two of a class."""

    def __init__(self, resized: ResizedImageCache, two_images: bool) -> None:
        self.resized = resized
        self._two_images = two_images

    def make(self, sample: Sample) -> Pair:
        x = self.resized(sample.image)
        s = self.resized(sample.other) if self._two_images and sample.other else x
        return Pair(
            (x, torch.rand(DRAWS)), (s, torch.rand(DRAWS)), (stable_hash(next(iter(sample.labels), sample.image)),)
        )

    def collate(self, pairs: Sequence[Pair]) -> Batch:
        *sides, keys = zip(*pairs, strict=True)
        x, s = (ViewInputs(*map(torch.stack, zip(*side, strict=True))) for side in sides)
        return Batch(x, s, torch.tensor(keys))
