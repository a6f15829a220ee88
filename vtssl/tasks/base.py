"""A task for one tower: L_FP, where S is a target and R is a head that gives its logits."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from vtssl.data.batching.batch import Batch, Collator, Pair
from vtssl.data.records import Records
from vtssl.settings.config import Config

IGNORED = -100

# Under the name of the term that each feeds. They stay on the host, which picks rows by them without waiting for a GPU.
Targets = dict[str, Tensor]


class Task(nn.Module, ABC):
    """It holds only the head. `Task(tower, **task.arguments())` builds it again."""

    name: ClassVar[str]
    """What a saved model calls it."""
    terms: tuple[str, ...] = ("forward",)
    passes = 1
    """The epochs that it takes to show an example in each of its forms."""

    def __init__(self, tower: Any) -> None:
        super().__init__()

    @classmethod
    def build(cls, tower: Any, config: Config, records: Records | None, earlier: "Task | None") -> Self:
        """`earlier` is the task of the run that the tower comes from."""
        return cls(tower)

    def arguments(self) -> dict[str, Any]:
        return {}

    @abstractmethod
    def collator(self, tower: Any, config: Config, training: bool) -> Collator: ...

    @abstractmethod
    def example(self, tower: Any) -> tuple[Any, Targets]:
        """X and S for two rows."""

    @abstractmethod
    def forward(self, tower: Any, x: Any, s: Targets) -> dict[str, Tensor]:
        """For each term, a row of logits for each of its targets that is `counted`."""


def counted(targets: Tensor) -> Tensor:
    """Which to predict. A row of booleans is one target."""
    return torch.ones(len(targets), dtype=torch.bool) if targets.dtype == torch.bool else targets != IGNORED


def at_targets(values: Tensor, targets: Tensor) -> Tensor:
    """The row of `values` for each target that is counted."""
    places = counted(targets).flatten().nonzero()[:, 0]
    return values.flatten(0, -2).index_select(0, places.to(values.device, non_blocking=True))


def batch_of(x: Any, s: Targets) -> Batch:
    """With no negatives, it needs no keys."""
    return Batch(x, s, torch.empty(len(s["forward"]), 0, dtype=torch.long))


def stacked(pairs: Sequence[Pair]) -> Tensor:
    return torch.stack([pair.s for pair in pairs])
