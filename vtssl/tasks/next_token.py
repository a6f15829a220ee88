"""The causal language model (Radford et al., 2018): X is the start of a sentence, and S its next token."""

from collections.abc import Sequence

from vtssl.data.sampling.samplers import Sample
from vtssl.network.heads.language_model import CausalLanguageModel, next_tokens
from vtssl.network.model import Model
from vtssl.network.towers.tokenizer import Tokenizer
from vtssl.tasks.base import Caches
from vtssl.tasks.batch import Batch, Collator, Pair
from vtssl.tasks.prediction import TextTask, batch_of


class NextToken(TextTask):
    def collator(self, model: Model, training: bool, caches: Caches) -> Collator:
        return _SentenceCollator(model.needed_text_tower().tokenizer)


class _SentenceCollator(Collator):
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def make(self, sample: Sample) -> Pair:
        return Pair(sample.captions[0], None)

    def collate(self, pairs: Sequence[Pair]) -> Batch:
        tokens = self._tokenizer([pair.x for pair in pairs])
        return batch_of(tokens, next_tokens(tokens, CausalLanguageModel.eligible(tokens)))
