"""What the language models share: a head from transformers that predicts some of a text's tokens."""

from abc import abstractmethod
from typing import Any, ClassVar, Self

from torch import Tensor

from vtssl.data.records import Records
from vtssl.errors import InputError
from vtssl.heads.language import LanguageHead
from vtssl.settings.config import Config, is_run
from vtssl.tasks.base import Targets, Task, at_targets
from vtssl.towers.hub import explained
from vtssl.towers.text import TextTower


class LanguageModel(Task):
    """Its targets have the shape of the tokens. Each is what the state in its place should predict."""

    family: ClassVar[Any]
    suits: ClassVar[str]
    """The models that can learn it, in a user's words."""

    def __init__(self, tower: TextTower, published: str | None = None) -> None:
        super().__init__(tower)
        self.head = LanguageHead(tower, self.family, published)

    @classmethod
    def build(cls, tower: TextTower, config: Config, records: Records | None, earlier: Task | None) -> Self:
        name = config.text.name
        if tower.averages_words or tower.network_config.is_encoder_decoder or not cls.can_learn(tower):
            raise InputError(f"text.name is {name}, but data.pairs {config.data.pairs} needs {cls.suits}.")
        with explained("text.name", name, "vtssl cannot use the head of this architecture. Choose another."):
            task = cls(tower, name if config.text.pretrained and not is_run(name) else None)
        if isinstance(earlier, LanguageModel):
            task.load_state_dict(earlier.state_dict(), strict=False)
        return task

    @staticmethod
    @abstractmethod
    def can_learn(tower: TextTower) -> bool: ...

    @staticmethod
    @abstractmethod
    def eligible(tokens: Any) -> Tensor:
        """The tokens that may be asked for, among those that the tokenizer gave with their special_tokens_mask."""

    @staticmethod
    @abstractmethod
    def with_targets(tower: TextTower, tokens: Any, asked: Tensor) -> tuple[dict[str, Tensor], Targets]:
        """X and S that ask for the tokens where `asked` is true."""

    def example(self, tower: TextTower) -> tuple[dict[str, Tensor], Targets]:
        tokens = tower.tokenizer.encode(["a dog", "two dogs on a beach"], return_special_tokens_mask=True)
        return self.with_targets(tower, tokens, self.eligible(tokens))

    def forward(self, tower: TextTower, x: dict[str, Tensor], s: Targets) -> dict[str, Tensor]:
        return {"forward": self.head(at_targets(tower.states(x), s["forward"]))[0]}


def looks_ahead(tower: TextTower) -> bool:
    """Whether a token's state depends on the tokens after it."""
    tokens = tower.tokenizer(["two dogs on a beach"] * 2)
    tokens["input_ids"][1, -1] = tokens["input_ids"][1, 1]
    first, second = tower.eval().states(tokens).detach()[:, :-1]
    return not first.allclose(second, rtol=0, atol=1e-6 * first.abs().max().item())
