"""The grid of an image tower: what its last block gives for each place of an image, before any pooling."""

from typing import Any

import torch
from torch import Tensor, nn

from vtssl.errors import InputError
from vtssl.network.towers.image import ImageTower
from vtssl.network.towers.modes import evaluating


class GridTap:
    """Keeps the grid of the tower's latest pass. Each library returns its own kind of output, so a hook takes it."""

    _output: Any = None

    def __init__(self, tower: ImageTower) -> None:
        if not tower.blocks.modules:
            raise InputError("This image tower has no blocks to take a grid from. Set --decoder.input features.")
        last = tower.blocks.modules[-1]
        self.block = next(name for name, module in tower.backbone.named_modules() if module is last)
        """The block's name in the backbone."""
        self.channels_last = "NHWC" in str(getattr(tower.backbone, "output_fmt", ""))
        last.register_forward_hook(self._keep)
        with evaluating(tower):
            tower(tower.example())
        self.is_map = self._output.ndim == 4
        self.width = self.take().shape[2]

    def take(self) -> Tensor:
        """The grid as (images, places, width)."""
        grid, self._output = self._output, None
        return (grid if self.channels_last or not self.is_map else grid.permute(0, 2, 3, 1)).flatten(1, -2)

    @torch.compiler.disable
    def _keep(self, block: nn.Module, inputs: Any, output: Any) -> None:
        self._output = output[0] if isinstance(output, tuple) else output
