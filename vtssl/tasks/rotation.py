"""Rotation prediction (Gidaris et al., 2018): X is an image turned by a multiple of 90 degrees, and S says which."""

from functools import partial

import torch
from torch import Tensor, nn

from vtssl.tasks.batch import Collator
from vtssl.data.sampling.samplers import Sample
from vtssl.network.heads.predictor import Predictor, Targets
from vtssl.network.model import Model
from vtssl.seeds import stable_hash
from vtssl.tasks.base import Caches
from vtssl.tasks.prediction import ImageCollator, PredictionTask
from vtssl.network.towers.image import ImageTower

TURNS = 4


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


class Rotation(PredictionTask):
    predictor_type = RotationHead
    passes = TURNS

    def collator(self, model: Model, training: bool, caches: Caches) -> Collator:
        return ImageCollator(self, model, training, partial(_turns, self.config.seed), cache=None)


def _turns(seed: int, sample: Sample) -> Tensor:
    """The number of quarter turns. Four successive epochs show an image at all four."""
    return torch.tensor((stable_hash(seed, "turns", sample.image.name) + sample.epoch) % TURNS)
