"""The masked language model (Devlin et al., 2018): X is a sentence with some tokens hidden, and S is those tokens."""

from collections.abc import Sequence

import torch

from vtssl.data.sampling.samplers import Sample
from vtssl.network.heads.language_model import MaskedLanguageModel
from vtssl.network.heads.predictor import IGNORED
from vtssl.network.model import Model
from vtssl.network.towers.tokenizer import Tokenizer, inputs
from vtssl.tasks.base import Caches
from vtssl.tasks.batch import Batch, Collator, Pair
from vtssl.tasks.prediction import TextTask, batch_of

# The shares of the chosen tokens that are masked, and replaced at random. The rest stay as they are.
_MASKED, _REPLACED = 0.8, 0.1


class MaskedTokens(TextTask):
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
