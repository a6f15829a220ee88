"""Rotation (Gidaris et al., 2018): X is an image turned by a multiple of 90 degrees, and S says which."""

from functools import partial

import torch
from torch import Tensor, nn

from vtssl.data.batching.samplers import Sample
from vtssl.seeds import stable_hash
from vtssl.settings.config import Config
from vtssl.tasks.base import Targets, Task
from vtssl.tasks.images import ImageCollator
from vtssl.towers.image import ImageTower

TURNS = 4


class Rotation(Task):
    name = "rotation"
    passes = TURNS

    def __init__(self, tower: ImageTower) -> None:
        super().__init__(tower)
        self.linear = nn.Linear(tower.width, TURNS)

    def collator(self, tower: ImageTower, config: Config, training: bool) -> ImageCollator:
        return ImageCollator(tower.resize, config, training, partial(_turns, config.seed))

    def example(self, tower: ImageTower) -> tuple[Tensor, Targets]:
        return tower.example(), {"forward": torch.arange(2)}

    def forward(self, tower: ImageTower, x: Tensor, s: Targets) -> dict[str, Tensor]:
        # After the view is made, since mirroring a turned image would swap 90 and 270 degrees.
        turned = torch.stack(
            [pixels.rot90(turns, (1, 2)) for pixels, turns in zip(x, s["forward"].tolist(), strict=True)]
        )
        return {"forward": self.linear(tower(turned))}


def _turns(seed: int, sample: Sample) -> Tensor:
    """Successive epochs take an image's four turns in turn."""
    return torch.tensor((stable_hash(seed, "turns", sample.image.name) + sample.epoch) % TURNS)
