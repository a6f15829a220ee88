"""The predictor of a language model: a head from transformers that predicts some of a text's tokens."""

import copy
from abc import abstractmethod
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForPreTraining

from vtssl.console import log
from vtssl.data.records import Records
from vtssl.errors import InputError
from vtssl.network.heads.predictor import IGNORED, Predictor, Targets, at_targets
from vtssl.network.towers.hub import explained
from vtssl.network.towers.networks import load_network, quiet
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


class LanguageHead(nn.Module):
    """transformers' own head, on states that a text tower has already computed.

    A head's layers have no common name or order, so the whole model is kept, with a body that hands on what it is
    given. It then scores only the tokens that are asked for.
    """

    def __init__(self, tower: TextTower, family: Any, published: str | None = None) -> None:
        """`family` is a class such as AutoModelForMaskedLM, and `published` a model whose head to start from."""
        super().__init__()
        with quiet():
            network, self.loaded = _network(family, tower.plain_config(), published)
        setattr(network, network.base_model_prefix, tower.backbone)
        network.tie_weights()
        self.network, tokens = network.eval(), tower.example()
        with torch.no_grad():
            expected = network(**tokens)[0][tokens["attention_mask"].bool()]
            setattr(network, network.base_model_prefix, _Body())
            states = tower.states(tokens)
            found = self(states[tokens["attention_mask"].bool()], states[:, 0])[0]
        if not torch.allclose(found, expected, atol=1e-3 * expected.abs().max().item()):
            raise InputError(f"The head of {network.config.model_type} cannot be run apart. Choose another text.name.")

    def forward(self, states: Tensor, pooled: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """The logits (tokens, vocabulary) of states (tokens, width), and (texts, 2) if it judges sentence pairs."""
        output = self.network(inputs_embeds=states[None], pooled=pooled)
        return output[0][0], output.get("seq_relationship_logits", output.get("sop_logits"))

    def with_backbone(self, tower: TextTower) -> Any:
        """The whole transformers model, which shares its weights with the tower and this head."""
        whole = copy.deepcopy(self.network, {id(weight): weight for weight in self.network.parameters()})
        setattr(whole, whole.base_model_prefix, tower.backbone)
        return whole


class _Body(nn.Module):
    def forward(self, *_: Any, inputs_embeds: Tensor, pooled: Tensor | None = None, **__: Any) -> "_Output":
        return _Output(last_hidden_state=inputs_embeds, pooler_output=pooled)


class _Output(SimpleNamespace):
    def __getitem__(self, index: Any) -> Any:
        return (self.last_hidden_state, self.pooler_output)[index]

    def __getattr__(self, name: str) -> None:
        """None for attentions, caches and the like, which a head only passes on."""


def _network(family: Any, config: Any, published: str | None) -> tuple[Any, list[str]]:
    """The whole model, and the names of the head's weights that were loaded from `published`."""
    if published is None:
        return family.from_config(config, dtype=torch.float32, trust_remote_code=False), []
    network, loading = load_network(family, published, config)
    if missing := sorted(loading["missing_keys"]):
        log.warning(
            f"{published} lacks {len(missing)} weights of this head, such as {missing[0]}. They start at random."
        )
    body = f"{network.base_model_prefix}."
    return network, [name for name in network.state_dict() if name not in missing and not name.startswith(body)]
