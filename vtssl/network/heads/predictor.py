"""The head of a tower that trains alone: R in eq. 2, where the signal S is a class, a token or a set of labels."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from vtssl.data.records import Records
from vtssl.network.towers.image import ImageTower
from vtssl.registry import PREDICTORS, resolve
from vtssl.runtime.devices import send
from vtssl.settings.config import Config

IGNORED = -100

# Each term's targets, under its name. They stay on the host, which picks rows by them without waiting for a GPU.
Targets = dict[str, Tensor]
TURNS = 4


class Predictor(nn.Module, ABC):
    """Predicts targets from a tower's output. `Predictor(tower, **predictor.arguments())` builds it again."""

    name = ""
    """Its key in `registry.PREDICTORS`."""
    terms: tuple[str, ...] = ("forward",)
    pretrained: Sequence[str] = ()
    """The names of the weights that came with a pretrained tower. They train at that tower's learning rate."""

    def __init__(self, tower: Any) -> None:
        super().__init__()

    @classmethod
    def build(cls, tower: Any, config: Config, records: Records | None, earlier: "Predictor | None") -> Self:
        """The starting weights. `earlier` is the predictor of the run that the tower comes from."""
        return cls(tower)

    def arguments(self) -> dict[str, Any]:
        return {}

    def export(self, folder: Path) -> None:
        """Adds its own files to an exported tower, if it is of use outside training."""

    @abstractmethod
    def example(self, tower: Any) -> tuple[Any, Targets]:
        """X and S for two rows."""

    @abstractmethod
    def forward(self, tower: Any, x: Any, s: Targets) -> dict[str, Tensor]:
        """For each term, a row of logits for each of its targets that is `counted`."""


def predictor_of(name: str, make: Callable[[Any, Any], Predictor]) -> Callable[[Any], Predictor]:
    """For a `Description`. `make` gets the class that `name` stands for, and the tower."""

    def named(tower: Any) -> Predictor:
        (predictor := make(resolve(PREDICTORS[name]), tower)).name = name
        return predictor

    return named


def counted(targets: Tensor) -> Tensor:
    """A mask of the targets that are to be predicted. A row of booleans is one multi-label target."""
    return torch.ones(len(targets), dtype=torch.bool) if targets.dtype == torch.bool else targets != IGNORED


def at_targets(values: Tensor, targets: Tensor) -> Tensor:
    """The row of `values` for each target that is counted."""
    places = counted(targets).flatten().nonzero()[:, 0]
    return values.flatten(0, -2).index_select(0, send(places, values.device))


class RotationHead(Predictor):
    def __init__(self, tower: ImageTower) -> None:
        super().__init__(tower)
        self.linear = nn.Linear(tower.width, TURNS)

    def example(self, tower: ImageTower) -> tuple[Tensor, Targets]:
        return tower.example(), {"forward": torch.arange(2)}

    def forward(self, tower: ImageTower, x: Tensor, s: Targets) -> dict[str, Tensor]:
        # Turned after the view is made, since flipping a turned image would swap 90 and 270 degrees.
        turned = [pixels.rot90(turns, (1, 2)) for pixels, turns in zip(x, s["forward"].tolist(), strict=True)]
        return {"forward": self.linear(tower(torch.stack(turned)))}
