"""The masked language model on two sentences, with a second target: whether they stand as in their document."""

from collections.abc import Sequence
from typing import ClassVar, cast

import torch
from torch import Tensor
from transformers import AutoModelForPreTraining

from vtssl.data.batching.batch import Batch, Pair
from vtssl.data.batching.samplers import Sample
from vtssl.settings.config import Config
from vtssl.tasks.base import Targets, at_targets, stacked
from vtssl.tasks.masked_tokens import MaskedTokens, MaskingCollator
from vtssl.towers.text import TextTower
from vtssl.towers.tokenizer import Tokenizer


class SentencePairs(MaskedTokens):
    family = AutoModelForPreTraining
    suits = "a BERT or an ALBERT, which have a head for pairs of sentences"
    terms = ("forward", "sentences")
    wrong: ClassVar[tuple[int, int]]
    """The wrong pair, among a sentence (0), the one after it (1), and one of another document (2)."""

    @staticmethod
    def can_learn(tower: TextTower) -> bool:
        return tower.network_config.model_type in ("bert", "albert") and MaskedTokens.can_learn(tower)

    def collator(self, tower: TextTower, config: Config, training: bool) -> MaskingCollator:
        return _PairCollator(tower.tokenizer, config.objective.mask_share, self.wrong)

    def example(self, tower: TextTower) -> tuple[dict[str, Tensor], Targets]:
        x, s = super().example(tower)
        return x, s | {"sentences": torch.arange(2)}

    def forward(self, tower: TextTower, x: dict[str, Tensor], s: Targets) -> dict[str, Tensor]:
        states, network = tower.states(x), tower.backbone
        # The network's own call of its pooler saw the packed row.
        is_bert = network.config.model_type == "bert"
        pooled = network.pooler(states) if is_bert else network.pooler_activation(network.pooler(states[:, 0]))
        return dict(zip(self.terms, self.head(at_targets(states, s["forward"]), pooled), strict=True))


class NextSentence(SentencePairs):
    """Devlin et al., 2018."""

    name = "next_sentence"
    wrong = (0, 2)


class SentenceOrder(SentencePairs):
    """Lan et al., 2019."""

    name = "sentence_order"
    wrong = (1, 0)


class _PairCollator(MaskingCollator):
    """Half of the pairs are wrong. As in transformers, those have the target 1."""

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
