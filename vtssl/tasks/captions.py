"""Image-text pretraining: X is an image, and S is one of its captions."""

import re
from collections.abc import Callable, Sequence

import torch

from vtssl.data.batching.batch import Batch, Collator, Inputs, Pair
from vtssl.data.batching.samplers import Sample, Sampler
from vtssl.data.feature_cache import CachedRows
from vtssl.data.images.augment import NO_AUGMENTATION, Augmentation, is_random
from vtssl.data.records import Record, Records, Warn, as_captions
from vtssl.data.sources.shards.catalogue import Catalogue
from vtssl.data.sources.splits import manifest_hint
from vtssl.errors import InputError
from vtssl.model import Model
from vtssl.seeds import stable_hash
from vtssl.tasks.base import Caches, Task

_NAMES_A_SIDE = re.compile(r"\b(left|right)", re.IGNORECASE)
_BY_LABELS = "{} has no captions, so its labels serve as captions."


class Captions(Task):
    def select(self, records: Records, warn: Warn) -> Records:
        if not len(records.captions) and records.label_counts().any():
            warn(_BY_LABELS.format(records.source))
            named = (Record(image, as_captions(labels), labels) for image, _, labels in records)
            records = Records(records.source, named, records.classes, records.multi_label)
        return records.having(records.caption_counts() > 0, "caption", warn)

    def why_unusable(self, records: Records | Catalogue) -> InputError:
        return InputError(
            f"No image of {records.source} has a caption.{manifest_hint(records.source)} "
            "If the captions are in a column or a field with an unusual name, set data.caption_column."
        )

    def stream_sampler(self, catalogue: Catalogue, warn: Warn) -> Sampler:
        if (sampler := self._stream(catalogue, "captions")).is_empty():
            if (sampler := self._stream(catalogue, "labels")).is_empty():
                raise self.why_unusable(catalogue)
            warn(_BY_LABELS.format(catalogue.source))
        return sampler

    def collator(self, model: Model, training: bool, caches: Caches) -> Collator:
        settings, transform = (self.config.augment, self.transform) if training else (NO_AUGMENTATION, None)
        reduced = self.config.data.reduced_decoding and is_random(settings)
        augment = Augmentation(settings, model.needed_image_tower().resize, reduced, transform)
        if is_random(settings) or transform:
            caches = {side: cache for side, cache in caches.items() if side != "image"}
        each = self.config.data.captions_per_image if training else 1
        return CaptionCollator(augment, model.needed_text_tower().tokenizer, self.config.seed, caches, each)


class CaptionCollator(Collator):
    """Successive epochs take an image's captions in turn, `each` at a time. If it has fewer, some come twice."""

    def __init__(
        self,
        augment: Augmentation,
        tokenize: Callable[[Sequence[str]], Inputs],
        seed: int,
        caches: Caches,
        each: int = 1,
    ) -> None:
        self._images, self._texts = caches.get("image"), caches.get("text")
        self._augment, self._tokenize, self._seed, self._each = augment, tokenize, seed, each

    def make(self, sample: Sample) -> Pair:
        image, captions, epoch = sample.image, sample.captions, sample.epoch
        first = stable_hash(self._seed, "caption", image.name) + epoch * self._each
        chosen = [captions[(first + offset) % len(captions)] for offset in range(self._each)]
        may_flip = not any(map(_NAMES_A_SIDE.search, chosen))
        x = self._images.image(image, self._augment.resize.whole) if self._images else self._augment(image, may_flip)
        # Names can repeat across shards, so an image is known by its name and its captions.
        own = stable_hash(image.name, *captions)
        keys = tuple(key for caption in chosen for key in (own, stable_hash(*caption.casefold().split())))
        texts = {caption: self._texts.text(caption) if self._texts else caption for caption in set(chosen)}
        return Pair(x, [texts[caption] for caption in chosen], keys)

    def collate(self, pairs: Sequence[Pair]) -> Batch:
        x, s = [pair.x for pair in pairs], [text for pair in pairs for text in pair.s]
        keys = torch.tensor([pair.keys for pair in pairs]).view(-1, 2)
        texts = CachedRows("text", s) if self._texts else self._tokenize(s)
        if self._images:
            return Batch(CachedRows("image", x), texts, keys)
        # Stacked channels-last, which is how they were decoded and how the tower takes them.
        images = torch.stack([pixels.permute(1, 2, 0) for pixels in x]).permute(0, 3, 1, 2)
        return Batch(images, texts, keys)
