"""Image-text pretraining: X is an image, and S is one of its captions."""

import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from vtssl.console import log
from vtssl.tasks.batch import Batch, Collator, Inputs, Pair
from vtssl.data.sampling.samplers import Sample, Sampler
from vtssl.data.sampling.stream import StreamSampler
from vtssl.storage.features import CachedRows
from vtssl.tasks.augmentation.augment import NO_AUGMENTATION, Augmentation, is_random
from vtssl.data.records import Records, Warn
from vtssl.data.sources.hints import hint_for
from vtssl.data.sources.shards.catalogue import Catalogue
from vtssl.errors import InputError
from vtssl.network.heads.caption_decoder import CaptionDecoder, CaptionTargets
from vtssl.network.model import Model, load
from vtssl.seeds import stable_hash
from vtssl.tasks.base import Caches, Task
from vtssl.tasks.terms.forward import CaptionPrediction
from vtssl.threads import batched
from vtssl.network.towers.tokenizer import Tokenizer, token_keys

_NAMES_A_SIDE = re.compile(r"\b(left|right)", re.IGNORECASE)
_BY_LABELS = "{} has no captions, so its labels serve as captions."


class Captions(Task):
    term_types = {"forward": CaptionPrediction}

    def build_model(
        self, captions: Iterable[str] = (), records: Records | None = None, start: Model | None = None
    ) -> Model:
        if not self.config.writes_captions:
            return super().build_model(captions, records, start)
        start = start or (load(self.config.init) if self.config.init else None)
        for_tower, for_decoder = itertools.tee(captions)
        model = super().build_model(for_tower, records, start)
        tower, settings, earlier = model.needed_image_tower(), self.config.decoder, start and start.caption_decoder
        if earlier and not settings.name and earlier.input == settings.input:
            own = earlier.network.config
            if others := [k for k, v in settings.options.items() if v not in (None, getattr(own, k, None))]:
                log.warning(f"A run's decoder stays as it is, so these decoder.options are not applied: {others}.")
            model.caption_decoder = earlier.restarted(tower)
        else:
            model.caption_decoder = CaptionDecoder.build(tower, self.config, for_decoder)
        return model

    def example(self, model: Model) -> Batch:
        decoder = model.caption_decoder
        return super().example(model)._replace(targets={"forward": decoder.targets(["a", "a dog"])} if decoder else {})

    def select(self, records: Records, warn: Warn) -> Records:
        if not len(records.captions) and records.label_counts().any():
            warn(_BY_LABELS.format(records.source))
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
        elif self.config.data.version == 1 and _typed_keys_differ(records, tokenize):
            warn(
                "This run keeps its loss, which is now known to be wrong: it tells captions apart by their spelling, "
                "and not by their tokens as a new run does."
            )

    def stream_sampler(self, catalogue: Catalogue, warn: Warn) -> StreamSampler:
        if (sampler := self._stream(catalogue, "captions")).is_empty():
            if (sampler := self._stream(catalogue, "labels")).is_empty():
                raise self.why_unusable(catalogue)
            warn(_BY_LABELS.format(catalogue.source))
        return sampler

    def collator(self, model: Model, training: bool, caches: Caches) -> Collator:
        settings, transform = (self.config.augment, self.transform) if training else (NO_AUGMENTATION, None)
        reduced = self.config.data.reduced_decoding and is_random(settings)
        is_new = self.config.data.version > 1
        augment = Augmentation(settings, model.needed_image_tower().resize, reduced, transform, whole_pixels=is_new)
        decoder = model.caption_decoder
        # The cache of a frozen tower has its pooled features, and not its grid.
        if is_random(settings) or transform or (decoder and decoder.tap and self.config.image.frozen):
            caches = {side: cache for side, cache in caches.items() if side != "image"}
        each = self.config.data.captions_per_image if training else 1
        tokenize = model.needed_text_tower().tokenizer
        return CaptionCollator(
            augment, tokenize, self.config.seed, caches, each, is_new, decoder.targets if decoder else None
        )


class CaptionCollator(Collator):
    """Successive epochs take an image's captions in turn, `each` at a time. If it has fewer, some come twice.

    Captions count as the same if their tokens are or, without `by_tokens`, if they differ only in case and spacing.
    """

    def __init__(
        self,
        augment: Augmentation,
        tokenize: Callable[[Sequence[str]], Inputs],
        seed: int,
        caches: Caches,
        each: int = 1,
        by_tokens: bool = False,
        targets: CaptionTargets | None = None,
    ) -> None:
        self._images, self._texts = caches.get("image"), caches.get("text")
        self._augment, self._tokenize, self._seed, self._each = augment, tokenize, seed, each
        self._by_tokens, self._targets = by_tokens, targets

    def make(self, sample: Sample) -> Pair:
        image, captions, epoch = sample.image, sample.captions, sample.epoch
        first = stable_hash(self._seed, "caption", image.name) + epoch * self._each
        chosen = [captions[(first + offset) % len(captions)] for offset in range(self._each)]
        may_flip = not any(map(_NAMES_A_SIDE.search, chosen))
        x = self._images.image(image, self._augment.resize.whole) if self._images else self._augment(image, may_flip)
        # Names can repeat across shards, so an image with no digest is known by its name and its captions.
        own = sample.digest or stable_hash(image.name, *captions)
        keys = tuple(key for caption in chosen for key in (own, _typed_key(caption)))
        texts = {caption: self._texts.text(caption) if self._texts else caption for caption in set(chosen)}
        return Pair(x, [texts[caption] for caption in chosen], keys)

    def collate(self, pairs: Sequence[Pair]) -> Batch:
        x, s = [pair.x for pair in pairs], [text for pair in pairs for text in pair.s]
        keys = torch.tensor([pair.keys for pair in pairs]).view(-1, 2)
        texts = CachedRows("text", s) if self._texts else self._tokenize(s)
        captions = [entry.needs for entry in s] if self._texts else s
        targets = {"forward": self._targets(captions)} if self._targets else {}
        if self._by_tokens:
            tokens: Any = self._tokenize(captions) if self._texts else texts
            keys[:, 1] = torch.tensor(token_keys(tokens))
        if self._images:
            return Batch(CachedRows("image", x), texts, keys, targets)
        # Stacked channels-last, which is how they were decoded and how the tower takes them.
        images = torch.stack([pixels.permute(1, 2, 0) for pixels in x]).permute(0, 3, 1, 2)
        return Batch(images, texts, keys, targets)


def _typed_key(caption: str) -> int:
    return stable_hash(*caption.casefold().split())


def _typed_keys_differ(records: Records, tokenize: Tokenizer) -> bool:
    """Whether the two ways to tell captions apart disagree on some pair of them."""
    blocks = batched(records.captions, 1024)
    pairs = {pair for b in blocks for pair in zip(map(_typed_key, b), token_keys(tokenize(b)), strict=True)}
    return any(len(set(keys)) < len(pairs) for keys in zip(*pairs, strict=True))
