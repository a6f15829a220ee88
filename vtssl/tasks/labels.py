"""Fine-tuning: S is an image's or a text's label, or its set of labels."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from vtssl.data.records import Records, Warn, class_key
from vtssl.data.sampling.samplers import IndexSampler, LabelSampler, Sample, labelled_share
from vtssl.errors import InputError
from vtssl.network.cached import CachedRows, Lookup
from vtssl.network.heads.classifier import Classifier
from vtssl.network.heads.predictor import IGNORED
from vtssl.network.model import Model
from vtssl.network.towers.tokenizer import Tokenizer
from vtssl.tasks.base import Caches
from vtssl.tasks.batch import Batch, Collator, Pair
from vtssl.tasks.prediction import ImageCollator, PredictionTask, batch_of, stacked


class ImageLabels(PredictionTask):
    sampler_type = LabelSampler
    is_pretext = False

    def select(self, records: Records, warn: Warn) -> Records:
        if not records.classes:
            raise InputError(
                f"Fine-tuning needs labels, and {records.source} has none. "
                "Give each class a folder, or name the column of labels with data.label_column."
            )
        return records.having(records.answered(records.multi_label), "label", warn, "examples")

    def sampler(self, records: Records, warn: Warn, training: bool = True) -> IndexSampler:
        """Trains on the same share of the labels as the probe, so that the two can be compared."""
        records, share = self.select(records, warn), self.config.probe.label_share
        if training and share < 1:
            records = records.select(labelled_share(records.label_matrix(records.classes), share, self.config.seed))
        return super().sampler(records, warn)

    def collator(self, model: Model, training: bool, caches: Caches) -> Collator:
        return ImageCollator(self, model, training, _targets(model.classifier), caches.get("image"))


class TextLabels(ImageLabels):
    def select(self, records: Records, warn: Warn) -> Records:
        return super().select(records.with_text(warn), warn)

    def collator(self, model: Model, training: bool, caches: Caches) -> Collator:
        return _TextCollator(model.needed_text_tower().tokenizer, _targets(model.classifier), caches.get("text"))


def _targets(head: Classifier) -> Callable[[Sample], Tensor]:
    return partial(_target, {class_key(name): index for index, name in enumerate(head.classes)}, head.exclusive)


def _target(columns: dict[str, int], exclusive: bool, sample: Sample) -> Tensor:
    # A validation set may have classes that training does not.
    known = [columns[key] for key in map(class_key, sample.labels) if key in columns]
    if exclusive:
        return torch.tensor(known[0] if len(known) == 1 else IGNORED)
    return torch.zeros(len(columns), dtype=torch.bool).index_fill(0, torch.tensor(known, dtype=torch.long), True)


class _TextCollator(Collator):
    def __init__(self, tokenizer: Tokenizer, target: Callable[[Sample], Tensor], cache: Lookup | None) -> None:
        self._tokenizer, self._target, self._cache = tokenizer, target, cache

    def make(self, sample: Sample) -> Pair:
        return Pair(" ".join(sample.captions), self._target(sample))

    def collate(self, pairs: Sequence[Pair]) -> Batch:
        texts = [pair.x for pair in pairs]
        x = CachedRows.of("text", list(map(self._cache.text, texts))) if self._cache else self._tokenizer(texts)
        return batch_of(x, {"forward": stacked(pairs)})
