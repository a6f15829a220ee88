"""The masked language model on two sentences, with a second target: whether they stand as in their document."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch

from vtssl.data.records import Records, Warn
from vtssl.data.sampling.samplers import Sample
from vtssl.data.sampling.sentences import SentencePairSampler
from vtssl.errors import InputError
from vtssl.network.heads.predictor import Targets
from vtssl.network.model import Model
from vtssl.network.towers.tokenizer import Tokenizer
from vtssl.tasks.base import Caches
from vtssl.tasks.batch import Batch, Collator, Pair
from vtssl.tasks.masked_tokens import MaskingCollator
from vtssl.tasks.prediction import PredictionTask, stacked


class NextSentence(PredictionTask):
    """Next-sentence prediction (Devlin et al., 2018)."""

    sampler_type = SentencePairSampler
    wrong = (0, 2)
    """The wrong pair, among a sentence (0), the one after it (1), and one of another document (2)."""

    def select(self, records: Records, warn: Warn) -> Records:
        records = records.having(records.caption_counts() > 1, "second sentence", warn, "documents")
        # A single document has no other to take a wrong sentence from.
        return records.select(np.full(len(records), len(records) > 1))

    def why_unusable(self, records: Records) -> InputError:
        return InputError(f"{records.source} lacks two documents of two sentences. Set --data.pairs masked_tokens.")

    def collator(self, model: Model, training: bool, caches: Caches) -> Collator:
        return _PairCollator(model.needed_text_tower().tokenizer, self.config.objective.mask_share, self.wrong)


class SentenceOrder(NextSentence):
    """Sentence-order prediction (Lan et al., 2019)."""

    wrong = (1, 0)


class _PairCollator(MaskingCollator):
    """Masks sentence pairs, half of which are wrong. As in transformers, those have the target 1."""

    def __init__(self, tokenizer: Tokenizer, share: float, wrong: tuple[int, int]) -> None:
        super().__init__(tokenizer, share)
        self._wrong = wrong

    def make(self, sample: Sample) -> Pair:
        is_wrong = torch.randint(2, ())
        sentences = [sample.captions[index] for index in (self._wrong if is_wrong else (0, 1))]
        return super().make(sample._replace(captions=sentences))._replace(s=is_wrong)

    def collate(self, pairs: Sequence[Pair]) -> Batch:
        batch = super().collate(pairs)
        return batch._replace(s=cast(Targets, batch.s) | {"sentences": stacked(pairs)})
