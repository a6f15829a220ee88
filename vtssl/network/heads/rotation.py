"""The head that tells by how many quarter turns an image was turned."""

import torch
from torch import Tensor, nn

from vtssl.network.heads.predictor import Predictor, Targets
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
