"""Image-text pretraining: X is an image, and S is one of its captions."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from vtssl.data.records import Records, Warn
from vtssl.data.sampling.samplers import Sample, Sampler
from vtssl.data.sampling.stream import StreamSampler
from vtssl.data.sources.hints import hint_for
from vtssl.data.sources.shards.catalogue import Catalogue
from vtssl.errors import InputError
from vtssl.network.cached import CachedRows
from vtssl.network.heads.caption_decoder import CaptionTargets
from vtssl.network.model import Model
from vtssl.network.towers.tokenizer import token_keys
from vtssl.seeds import stable_hash
from vtssl.settings.sections import NO_AUGMENTATION
from vtssl.tasks.augmentation.augment import Augmentation
from vtssl.tasks.base import Caches, Task
from vtssl.tasks.batch import Batch, Collator, Inputs, Pair
from vtssl.tasks.terms.forward import CaptionPrediction
from vtssl.threads import batched

_NAMES_A_SIDE = re.compile(r"\b(left|right)", re.IGNORECASE)
_BY_LABELS = "{} has no captions, so its labels serve as captions."


class Captions(Task):
    term_types = {"forward": CaptionPrediction}

    def example(self, model: Model) -> Batch:
        decoder = model.caption_decoder
        return super().example(model)._replace(targets={"forward": decoder.targets(["a", "a dog"])} if decoder else {})

    def select(self, records: Records, warn: Warn) -> Records:
        if not len(records.captions) and records.label_counts().any():
            warn(_BY_LABELS.format(records.source) + hint_for(records.source))
            records = records.captioned_by_labels()
        return records.having(records.caption_counts() > 0, "caption", warn)

    def why_unusable(self, records: Records | Catalogue) -> InputError:
        usual = " If the captions are in a column or a field with an unusual name, set data.caption_column."
        return InputError(f"No image of {records.source} has a caption.{hint_for(records.source) or usual}")

    def warn_of_data(self, model: Model, sampler: Sampler, warn: Warn) -> None:
        super().warn_of_data(model, sampler, warn)
        if not (records := sampler.records):
            return
        tokenize = model.needed_text_tower().tokenizer
        keys = (key for texts in batched(records.captions, 256) for key in token_keys(tokenize(texts)))
        first = next(keys)
        if all(key == first for key in keys):
            warn(
                f"The text tower reads every caption as it does {records.captions[0][:60]!r}, so there is nothing to "
                "contrast. Check data.caption_column, or train on images with --config simclr."
            )
        elif not records.first_copies().any():
            warn(f"Every image of {records.source} is a copy of {records.names[0]}, so there is nothing to contrast.")

    def stream_sampler(self, catalogue: Catalogue, warn: Warn) -> StreamSampler:
        if (sampler := self._stream(catalogue, "captions")).is_empty():
            if (sampler := self._stream(catalogue, "labels")).is_empty():
                raise self.why_unusable(catalogue)
            warn(_BY_LABELS.format(catalogue.source))
        return sampler

    def collator(self, model: Model, training: bool, caches: Caches) -> Collator:
        settings, transform = (self.config.augment, self.transform) if training else (NO_AUGMENTATION, None)
        reduced = self.config.data.reduced_decoding and settings.is_random
        augment = Augmentation(settings, model.needed_image_tower().resize, reduced, transform)
        decoder = model.caption_decoder
        # The cache of a frozen tower has its pooled features, and not its grid.
        if settings.is_random or transform or (decoder and decoder.tap and self.config.image.frozen):
            caches = {side: cache for side, cache in caches.items() if side != "image"}
        each = self.config.data.captions_per_image if training else 1
        tokenize = model.needed_text_tower().tokenizer
        return CaptionCollator(augment, tokenize, self.config.seed, caches, each, decoder.targets if decoder else None)


class CaptionCollator(Collator):
    """Successive epochs take an image's captions in turn, `each` at a time. If it has fewer, some come twice.

    Captions count as the same if their tokens are.
    """

    def __init__(
        self,
        augment: Augmentation,
        tokenize: Callable[[Sequence[str]], Inputs],
        seed: int,
        caches: Caches,
        each: int = 1,
        targets: CaptionTargets | None = None,
    ) -> None:
        self._images, self._texts = caches.get("image"), caches.get("text")
        self._augment, self._tokenize, self._seed, self._each = augment, tokenize, seed, each
        self._targets = targets

    def captions(self, sample: Sample) -> list[str]:
        first = stable_hash(self._seed, "caption", sample.image.name) + sample.epoch * self._each
        return [sample.captions[(first + offset) % len(sample.captions)] for offset in range(self._each)]

    def make(self, sample: Sample) -> Pair:
        image, captions, chosen = sample.image, sample.captions, self.captions(sample)
        may_flip = not any(map(_NAMES_A_SIDE.search, chosen))
        x = self._images.image(image, sample.content) if self._images else self._augment(image, may_flip)
        # Names can repeat across shards, so an image with no digest is known by its name and its captions.
        own = sample.digest or stable_hash(image.name, *captions)
        texts = {caption: self._texts.text(caption) if self._texts else caption for caption in set(chosen)}
        return Pair(x, [texts[caption] for caption in chosen], (own,))

    def collate(self, pairs: Sequence[Pair]) -> Batch:
        x, s = [pair.x for pair in pairs], [text for pair in pairs for text in pair.s]
        captions = [entry.needs for entry in s] if self._texts else s
        tokens: Any = self._tokenize(captions)
        keys = torch.tensor([*zip((pair.keys[0] for pair in pairs for _ in pair.s), token_keys(tokens), strict=True)])
        texts = CachedRows.of("text", s, tokens) if self._texts else tokens
        targets = {"forward": self._targets(captions)} if self._targets else {}
        if self._images:
            return Batch(CachedRows.of("image", x), texts, keys, targets)
        # Stacked channels-last, which is how they were decoded and how the tower takes them.
        images = torch.stack([pixels.permute(1, 2, 0) for pixels in x]).permute(0, 3, 1, 2)
        return Batch(images, texts, keys, targets)
