"""Pretraining on images alone: X and S are random views, which the same tower encodes."""

from collections.abc import Sequence

import numpy as np
import torch

from vtssl.data.records import Records, Warn
from vtssl.data.sampling.samplers import ClassSampler, Sample
from vtssl.errors import InputError
from vtssl.network.model import Model
from vtssl.seeds import stable_hash
from vtssl.tasks.augmentation.resized import ResizedImageCache
from vtssl.tasks.augmentation.views import DRAWS, ViewAugmentation, ViewInputs
from vtssl.tasks.base import Caches, Task
from vtssl.tasks.batch import Batch, Collator, Pair


class TwoViews(Task):
    """Two views of one image, as in SimCLR."""

    two_images = False

    def collator(self, model: Model, training: bool, caches: Caches) -> Collator:
        """Validation is augmented too, the same way each time. Otherwise X would equal S."""
        config, resize = self.config, model.needed_image_tower().resize
        resize = resize.squared(ViewAugmentation(config.augment, config.views, resize.size).source_size)
        return _ViewCollator(ResizedImageCache(resize, config.data.reduced_decoding, self.transform), self.two_images)


class SameDrawing(TwoViews):
    """Two views of one image, where an epoch shows one image of each class."""

    sampler_type = ClassSampler

    def select(self, records: Records, warn: Warn) -> Records:
        if records.multi_label or not records.label_counts().any():
            raise InputError(
                f"data.pairs needs one label for each image, which {records.source} does not have. "
                "Sort the images into a folder for each class, or set --data.pairs two_views."
            )
        return records.having(records.label_counts() > 0, "label", warn)


class SameClass(SameDrawing):
    """Views of two different images of one class, as in the paper's Omniglot experiments."""

    two_images = True

    def partners(self, records: Records) -> np.ndarray:
        rows, starts = records.by_class()
        partners = np.empty_like(rows)
        partners[rows] = np.concatenate([np.roll(members, -1) for members in np.split(rows, starts[1:-1])])
        return partners


class _ViewCollator(Collator):
    resized: ResizedImageCache

    def __init__(self, resized: ResizedImageCache, two_images: bool) -> None:
        self.resized, self._two_images = resized, two_images

    def make(self, sample: Sample) -> Pair:
        x, other = self.resized(sample.image), sample.other if self._two_images else None
        s = self.resized(other or sample.image) if other or self.resized.transform else x
        key = sample.digest or stable_hash(next(iter(sample.labels), sample.image))
        return Pair((x, torch.rand(DRAWS)), (s, torch.rand(DRAWS)), (key,))

    def collate(self, pairs: Sequence[Pair]) -> Batch:
        x, s, keys = zip(*pairs, strict=True)
        return Batch(ViewInputs.of(x), ViewInputs.of(s), torch.tensor(keys))
