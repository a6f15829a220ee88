"""Language models: X is a sentence or two, and S is tokens that are hidden, or that come next."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch

from vtssl.data.records import Records, Warn
from vtssl.data.sampling.samplers import Sample, SentencePairSampler
from vtssl.errors import InputError
from vtssl.network.heads.language_model import CausalLanguageModel, MaskedLanguageModel, next_tokens
from vtssl.network.heads.predictor import IGNORED, Targets
from vtssl.network.model import Model
from vtssl.network.towers.tokenizer import Tokenizer, inputs
from vtssl.tasks.base import Caches
from vtssl.tasks.batch import Batch, Collator, Pair
from vtssl.tasks.prediction import PredictionTask, TextTask, batch_of, stacked

# The shares of the chosen tokens that are masked, and replaced at random. The rest stay as they are.
_MASKED, _REPLACED = 0.8, 0.1


class MaskedTokens(TextTask):
    """The masked language model (Devlin et al., 2018)."""

    def collator(self, model: Model, training: bool, caches: Caches) -> Collator:
        return MaskingCollator(model.needed_text_tower().tokenizer, self.config.objective.mask_share)


class MaskingCollator(Collator):
    """Masks each row by its own random numbers. transformers' collator would mask a batch differently if split."""

    def __init__(self, tokenizer: Tokenizer, share: float) -> None:
        self._tokenizer, self._share = tokenizer, share
        every = torch.arange(len(tokenizer.inner))
        self._ordinary = every[~torch.isin(every, torch.tensor(tokenizer.inner.all_special_ids))]

    def make(self, sample: Sample) -> Pair:
        return Pair((sample.captions, torch.rand(3, self._tokenizer.max_length)), None)

    def collate(self, pairs: Sequence[Pair]) -> Batch:
        tokens = self._tokenizer.encode(
            *zip(*(pair.x[0] for pair in pairs), strict=True),
            return_special_tokens_mask=True,
            return_token_type_ids=True,
        )
        ids = tokens["input_ids"]
        choice, fate, other = torch.stack([pair.x[1][:, : ids.shape[1]] for pair in pairs], dim=1)
        chosen = MaskedLanguageModel.eligible(tokens) & (choice < self._share)
        shown = ids.where(
            ~chosen | (fate >= _MASKED + _REPLACED), self._ordinary[(other.double() * len(self._ordinary)).long()]
        )
        shown = shown.masked_fill(chosen & (fate < _MASKED), self._tokenizer.inner.mask_token_id)
        segments = {"token_type_ids": tokens["token_type_ids"]} if len(pairs[0].x[0]) == 2 else {}
        return batch_of(inputs(tokens) | segments | {"input_ids": shown}, {"forward": ids.where(chosen, IGNORED)})


class NextToken(TextTask):
    """The causal language model (Radford et al., 2018)."""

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
