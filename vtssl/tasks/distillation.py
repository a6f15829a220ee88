"""Images and captions with a teacher's embeddings as targets. Those need no pairs, so unpaired examples count too."""

import random
from collections.abc import Sequence
from itertools import cycle, islice

import numpy as np
import torch

from vtssl.data.records import Records, Warn
from vtssl.data.sampling.samplers import Sample
from vtssl.data.sources.splits import Splits
from vtssl.errors import InputError
from vtssl.network.cached import CachedRows
from vtssl.network.model import Model
from vtssl.network.teacher import TARGETS
from vtssl.tasks.base import Caches
from vtssl.tasks.batch import Batch, Collator, Pair
from vtssl.tasks.captions import CaptionCollator, Captions

_MOST_FRAGMENTS, _FRAGMENTS_OF_A_TEXT, _MOST_WORDS = 6000, 4, 4


class Distillation(Captions):
    def training_records(self, splits: Splits, warn: Warn) -> Records:
        """The texts that have no image are dealt out to the images, first to those that have no caption."""
        records = splits.train
        if not (self.config.learns_unpaired and records):
            if splits.loose_texts:
                warn(f"{len(splits.loose_texts)} texts have no image, which the other terms need. They are left out.")
            return records
        records, given = splits.with_unpaired()
        if not len(records.captions) and records.label_counts().any():
            records = records.captioned_by_labels()
        own, held_out = dict.fromkeys(records.captions), splits.held_out_captions()
        loose = [text for text in dict.fromkeys(given) if text not in own and text not in held_out]
        if not (every := [*own, *loose]):
            raise InputError(
                f"{records.source} has no captions, and the text tower has to learn from some texts. Name a file with "
                "one on each line as --data.unpaired. Or, if the teacher is a run, name these images as that instead."
            )
        loose += [text for text in _fragments(every) if text not in own and text not in held_out]
        counts = records.caption_counts()
        texts = list(islice(cycle([*loose, *own]), max(len(loose), np.sum(counts == 0))))
        return records.with_more_captions(np.resize(counts.argsort(kind="stable"), len(texts)), texts)

    def example(self, model: Model) -> Batch:
        batch, blank = super().example(model), torch.zeros(2, model.head_settings.dim)
        return batch._replace(targets=batch.targets | dict.fromkeys(TARGETS.values(), blank))

    def collator(self, model: Model, training: bool, caches: Caches) -> Collator:
        student = super().collator(model, training, caches)
        assert isinstance(student, CaptionCollator)
        return _WithTargets(student, caches)


def _fragments(texts: Sequence[str]) -> list[str]:
    """A few words of a text each. People search with those, and a student that saw only captions misplaces them."""
    rng, found = random.Random(0), dict[str, None]()
    for _ in range(min(_MOST_FRAGMENTS, _FRAGMENTS_OF_A_TEXT * len(texts))):
        words = rng.choice(texts).split()
        places = rng.sample(range(len(words)), min(len(words), rng.randint(1, _MOST_WORDS)))
        found[" ".join(words[place] for place in sorted(places))] = None
    return list(found)


class _WithTargets(Collator):
    """The teacher sees each image whole, whatever augmentation the student gets."""

    def __init__(self, student: CaptionCollator, caches: Caches) -> None:
        self._student, self._images, self._texts = student, caches[TARGETS["image"]], caches[TARGETS["text"]]

    def make(self, sample: Sample) -> Pair:
        image = self._images.image(sample.image, sample.content)
        return Pair(self._student.make(sample), (image, [*map(self._texts.text, self._student.captions(sample))]))

    def collate(self, pairs: Sequence[Pair]) -> Batch:
        batch = self._student.collate([pair.x for pair in pairs])
        entries = [pair.s[0] for pair in pairs], [entry for pair in pairs for entry in pair.s[1]]
        targets = {name: CachedRows.of(name, own) for name, own in zip(TARGETS.values(), entries, strict=True)}
        return batch._replace(targets=batch.targets | targets)
