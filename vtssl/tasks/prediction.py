"""Tasks for one tower, in which the signal S is a target that a head predicts."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from vtssl.data.images.decoding import HeldImage
from vtssl.data.records import Records, Warn
from vtssl.data.sampling.samplers import IndexSampler, Sample, SentenceSampler
from vtssl.network.cached import CachedRows, Lookup
from vtssl.network.heads.predictor import Targets
from vtssl.network.model import Model
from vtssl.registry import PREDICTORS, resolve
from vtssl.tasks.augmentation.resized import ResizedImageCache
from vtssl.tasks.augmentation.views import DRAWS, ViewAugmentation, ViewInputs
from vtssl.tasks.base import Task
from vtssl.tasks.batch import Batch, Collator, Pair
from vtssl.tasks.terms.base import BaseTerm
from vtssl.tasks.terms.forward import TargetPrediction


class PredictionTask(Task):
    """Its loss is the forward-predictive term, once for each kind of target that its predictor has."""

    is_pretext = True

    def terms(self) -> dict[str, BaseTerm]:
        names = resolve(PREDICTORS[str(self.config.predictor)]).terms
        return {name: TargetPrediction(self.config.objective.forward, name) for name in names}

    def example(self, model: Model) -> Batch:
        return batch_of(*model.predictor.example(model.first_tower))


class TextTask(PredictionTask):
    """A prediction task whose samples are sentences."""

    sampler_type: ClassVar[type[IndexSampler]] = SentenceSampler

    def select(self, records: Records, warn: Warn) -> Records:
        return records.with_text(warn)


def batch_of(x: Any, s: Targets) -> Batch:
    """A batch of inputs and targets. It has no negatives, and so no keys."""
    return Batch(x, s, torch.empty(len(s["forward"]), 0, dtype=torch.long))


def stacked(pairs: Sequence[Pair]) -> Tensor:
    return torch.stack([pair.s for pair in pairs])


class ImageCollator(Collator):
    """Images with a target each. X is a random view in training, and otherwise the whole image."""

    def __init__(
        self, task: Task, model: Model, training: bool, target: Callable[[Sample], Tensor], cache: Lookup | None
    ) -> None:
        config, resize = task.config, model.needed_image_tower().resize
        self._views = views = ViewAugmentation(config.augment, config.views, resize.size)
        reduced, transform = (config.data.reduced_decoding, task.transform) if training else (False, None)
        self._decode = ResizedImageCache(resize.squared(views.source_size) if training else resize, reduced, transform)
        self._cache = None if training and (views.is_random or transform) else cache
        self._training, self._target, self._way = training, target, f"{views.source_size} {reduced}" if training else ""
        self.resized = None if self._cache else self._decode

    def make(self, sample: Sample) -> Pair:
        if self._cache:
            return Pair(self._cache.image(sample.image, sample.content, self._pixels, self._way), self._target(sample))
        return Pair((self._decode(sample.image), torch.rand(DRAWS)), self._target(sample))

    def collate(self, pairs: Sequence[Pair]) -> Batch:
        rows, targets = [pair.x for pair in pairs], {"forward": stacked(pairs)}
        if self._cache:
            return batch_of(CachedRows.of("image", rows), targets)
        inputs = ViewInputs.of(rows)
        return batch_of(inputs if self._training else inputs.pixels, targets)

    def _pixels(self, image: HeldImage) -> Tensor:
        pixels = self._decode(image)
        return self._views(ViewInputs(pixels[None], torch.zeros(1, DRAWS)))[0] if self._training else pixels
