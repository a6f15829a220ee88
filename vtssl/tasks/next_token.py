"""The causal language model (Radford et al., 2018): X is the start of a sentence, and S its next token."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional as F
from transformers import AutoModelForCausalLM

from vtssl.tasks.batch import Batch, Collator, Pair
from vtssl.data.sampling.samplers import Sample
from vtssl.network.heads.language_model import LanguageModel
from vtssl.network.heads.predictor import IGNORED, Targets
from vtssl.network.model import Model
from vtssl.tasks.base import Caches
from vtssl.tasks.prediction import TextTask, batch_of
from vtssl.network.towers.text import TextTower
from vtssl.network.towers.tokenizer import Tokenizer, inputs


class CausalLanguageModel(LanguageModel):
    family = AutoModelForCausalLM
    suits = "a decoder that cannot see ahead, such as GPT-2"

    @staticmethod
    def can_learn(tower: TextTower) -> bool:
        return not tower.looks_ahead()

    @staticmethod
    def eligible(tokens: Any) -> Tensor:
        return F.pad(tokens["attention_mask"][:, 1:], (1, 0)).bool()

    @staticmethod
    def with_targets(tower: TextTower, tokens: Any, asked: Tensor) -> tuple[dict[str, Tensor], Targets]:
        return inputs(tokens), _shifted(tokens, asked)


class NextToken(TextTask):
    predictor_type = CausalLanguageModel

    def collator(self, model: Model, training: bool, caches: Caches) -> Collator:
        return _SentenceCollator(model.needed_text_tower().tokenizer)


class _SentenceCollator(Collator):
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def make(self, sample: Sample) -> Pair:
        return Pair(sample.captions[0], None)

    def collate(self, pairs: Sequence[Pair]) -> Batch:
        tokens = self._tokenizer([pair.x for pair in pairs])
        return batch_of(tokens, _shifted(tokens, CausalLanguageModel.eligible(tokens)))


def _shifted(tokens: Any, asked: Tensor) -> Targets:
    return {"forward": F.pad(tokens["input_ids"].where(asked, IGNORED)[:, 1:], (0, 1), value=IGNORED)}
