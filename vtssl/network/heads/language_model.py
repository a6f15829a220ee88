"""The predictor of a language model: a head from transformers that predicts some of a text's tokens."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForPreTraining

from vtssl.data.records import Records
from vtssl.errors import InputError
from vtssl.network.heads.language import LanguageHead
from vtssl.network.heads.predictor import IGNORED, Predictor, Targets, at_targets
from vtssl.network.towers.hub import explained
from vtssl.network.towers.text import TextTower
from vtssl.network.towers.tokenizer import inputs
from vtssl.settings.config import Config, is_run


class LanguageModel(Predictor):
    """Predicts tokens. Its targets have the shape of the input: each is what the state in its place should predict."""

    family: ClassVar[Any]
    suits: ClassVar[str]
    """The models that can learn this task, as an error message names them."""

    def __init__(self, tower: TextTower, published: str | None = None, pretrained: Sequence[str] = ()) -> None:
        super().__init__(tower)
        self.head = LanguageHead(tower, self.family, published)
        self.pretrained = [*pretrained, *(f"head.network.{name}" for name in self.head.loaded)]

    @classmethod
    def build(cls, tower: TextTower, config: Config, records: Records | None, earlier: Predictor | None) -> Self:
        name = config.text.name
        if tower.library != "transformers" or tower.network_config.is_encoder_decoder or not cls.can_learn(tower):
            raise InputError(f"text.name is {name}, but data.pairs {config.data.pairs} needs {cls.suits}.")
        with explained("text.name", name, "vtssl cannot use the head of this architecture. Choose another."):
            built = cls(tower, name if config.text.pretrained and not is_run(name) else None)
        if isinstance(earlier, LanguageModel):
            built.load_state_dict(earlier.state_dict(), strict=False)
            built.pretrained = sorted(built.state_dict().keys() & earlier.state_dict())
        return built

    def arguments(self) -> dict[str, Any]:
        return {"pretrained": self.pretrained} if self.pretrained else {}

    @staticmethod
    @abstractmethod
    def can_learn(tower: TextTower) -> bool: ...

    @staticmethod
    @abstractmethod
    def eligible(tokens: Any) -> Tensor:
        """A mask of the tokens that may be predicted. `tokens` include the tokenizer's special_tokens_mask."""

    @staticmethod
    @abstractmethod
    def with_targets(tower: TextTower, tokens: Any, asked: Tensor) -> tuple[dict[str, Tensor], Targets]:
        """The input and the targets that make the model predict the tokens where `asked` is true."""

    def example(self, tower: TextTower) -> tuple[dict[str, Tensor], Targets]:
        tokens = tower.tokenizer.encode(["a dog", "two dogs on a beach"], return_special_tokens_mask=True)
        return self.with_targets(tower, tokens, self.eligible(tokens))

    def forward(self, tower: TextTower, x: dict[str, Tensor], s: Targets) -> dict[str, Tensor]:
        return {"forward": self.head(at_targets(tower.states(x), s["forward"]))[0]}


class MaskedLanguageModel(LanguageModel):
    family = AutoModelForMaskedLM
    suits = "an encoder with a mask token, such as BERT"

    @staticmethod
    def can_learn(tower: TextTower) -> bool:
        return tower.tokenizer.inner.mask_token_id is not None and tower.looks_ahead()

    @staticmethod
    def eligible(tokens: Any) -> Tensor:
        return tokens["special_tokens_mask"] == 0

    @staticmethod
    def with_targets(tower: TextTower, tokens: Any, asked: Tensor) -> tuple[dict[str, Tensor], Targets]:
        ids = tokens["input_ids"]
        hidden = ids.masked_fill(asked, tower.tokenizer.inner.mask_token_id)
        return inputs(tokens) | {"input_ids": hidden}, {"forward": ids.where(asked, IGNORED)}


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
        return inputs(tokens), next_tokens(tokens, asked)


def next_tokens(tokens: Any, asked: Tensor) -> Targets:
    return {"forward": F.pad(tokens["input_ids"].where(asked, IGNORED)[:, 1:], (0, 1), value=IGNORED)}
