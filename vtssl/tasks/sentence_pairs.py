"""The masked language model on two sentences, with a second target: whether they stand as in their document."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForPreTraining

from vtssl.tasks.batch import Batch, Collator, Pair
from vtssl.data.sampling.samplers import Sample
from vtssl.data.sampling.sentences import SentencePairSampler
from vtssl.data.records import Records, Warn
from vtssl.errors import InputError
from vtssl.network.heads.predictor import Targets, at_targets
from vtssl.network.model import Model
from vtssl.tasks.base import Caches
from vtssl.tasks.masked_tokens import MaskedLanguageModel, MaskingCollator
from vtssl.tasks.prediction import PredictionTask, stacked
from vtssl.network.towers.text import TextTower
from vtssl.network.towers.tokenizer import Tokenizer


class SentencePairModel(MaskedLanguageModel):
    family = AutoModelForPreTraining
    suits = "a BERT or an ALBERT, which have a head for pairs of sentences"
    terms = ("forward", "sentences")

    @staticmethod
    def can_learn(tower: TextTower) -> bool:
        return tower.network_config.model_type in ("bert", "albert") and MaskedLanguageModel.can_learn(tower)

    def example(self, tower: TextTower) -> tuple[dict[str, Tensor], Targets]:
        x, s = super().example(tower)
        return x, s | {"sentences": torch.arange(2)}

    def forward(self, tower: TextTower, x: dict[str, Tensor], s: Targets) -> dict[str, Tensor]:
        states, network = tower.states(x), tower.backbone
        # The network's own call of its pooler saw the packed row.
        is_bert = network.config.model_type == "bert"
        pooled = network.pooler(states) if is_bert else network.pooler_activation(network.pooler(states[:, 0]))
        return dict(zip(self.terms, self.head(at_targets(states, s["forward"]), pooled), strict=True))


class NextSentence(PredictionTask):
    """Next-sentence prediction (Devlin et al., 2018)."""

    sampler_type = SentencePairSampler
    predictor_type = SentencePairModel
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
