"""The image decoder R of the forward-predictive term. At 28 pixels it is the paper's: 3, 7, 14 and 28 a side."""

import itertools
from typing import Any

from torch import Tensor, nn

from vtssl.runtime.kernels.layout import image_layout


class ImageDecoder(nn.Module):
    """Transposed convolutions from features (n, width) to raw pixel values (n, channels, size, size)."""

    def __init__(self, tower: Any) -> None:
        super().__init__()
        width, channels, size = tower.width, len(tower.mean), tower.resize.size
        sides = [size]
        while sides[0] > 4:
            sides.insert(0, sides[0] // 2)
        self._start = (_channels(sides[0]), sides[0], sides[0])
        values = _channels(sides[0]) * sides[0] ** 2
        self.linear = nn.Sequential(nn.Linear(width, values, bias=False), nn.BatchNorm1d(values), nn.ReLU())
        layers: list[nn.Module] = []
        for small, large in itertools.pairwise(sides):
            even = 1 - large % 2
            layers += [
                nn.ConvTranspose2d(_channels(small), _channels(large), 3, 2, even, output_padding=even, bias=False),
                nn.BatchNorm2d(_channels(large)),
                nn.ReLU(inplace=True),
            ]
        self.convolutions = nn.Sequential(*layers, nn.Conv2d(_channels(size), channels, 3, padding=1))

    def forward(self, z: Tensor) -> Tensor:
        start = self.linear(z).unflatten(1, self._start)
        return self.convolutions(start.contiguous(memory_format=image_layout(start.device)))


def _channels(side: int) -> int:
    """The number of channels for a grid. Large grids get fewer, since 128 would cost more than the tower."""
    return max(16, min(128, 4096 // side))
