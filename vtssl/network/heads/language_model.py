"""The predictor of a language model: a head from transformers that predicts some of a text's tokens."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Self

from torch import Tensor

from vtssl.data.records import Records
from vtssl.errors import InputError
from vtssl.network.heads.language import LanguageHead
from vtssl.network.heads.predictor import Predictor, Targets, at_targets
from vtssl.settings.config import Config, is_run
from vtssl.network.towers.hub import explained
from vtssl.network.towers.text import TextTower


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
